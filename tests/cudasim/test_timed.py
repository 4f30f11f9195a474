"""The timed mode. It is chosen before torch is imported, so each test starts a process tree of its own."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import gradhooks
from gradhooks.bench.large_models import Block, LanguageModel
from tests.core.test_nonfinite import records
from tests.cudasim.support import ONLY_SIMULATED, fresh_ranks

pytestmark = ONLY_SIMULATED
RATES = {"TIMED": 1, "TFLOPS": 1, "MEMORY_GBS": 10, "LINK_GBS": 1, "LATENCY_US": 1000}


def on_two_ranks(function, **settings):
    env = os.environ | {f"CUDASIM_{name}": str(value) for name, value in settings.items()}
    command = [sys.executable, "-m", __name__, function.__name__]
    done = subprocess.run(command, env=env, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def _durations(rank, world):
    """The stream is busy while the host launches these, so only the model decides how long each takes."""
    square, flat = torch.empty(1000, 1000, device="cuda").bfloat16(), torch.empty(10**7, device="cuda")
    jobs = [lambda: square @ square, lambda: flat * 2, lambda: dist.all_reduce(flat)]
    for job in jobs:
        job()
    for _ in range(300):
        flat.neg_()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
    events[0].record()
    for job, event in zip(jobs, events[1:], strict=True):
        job()
        event.record()
    was_behind = not events[0].query()
    dist.barrier()
    torch.cuda.synchronize()
    return was_behind, list(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def test_an_op_takes_its_arithmetic_or_its_traffic_and_a_collective_its_bytes():
    found = on_two_ranks(_durations, **RATES)
    for was_behind, (product, scaling, _) in found:
        assert was_behind and (product, scaling) == pytest.approx((2, 8), abs=0.01)
    assert min(times[2] for _, times in found) == pytest.approx(41, abs=0.01)  # the later rank waits for none


def _sixteen_bit_gradients(rank, world):
    """Those that the planner takes for 16-bit values, without a penalty term and with one."""
    found = []
    for is_penalised in (False, True):
        torch.manual_seed(0)
        net = LanguageModel(4200, 64, [Block(64, 128, causal=True)], samples=2, length=8).cuda()
        net.head.weight = torch.nn.Parameter(net.head.weight.detach().clone())
        [tokens] = net.batch(torch.manual_seed(rank))
        with tempfile.TemporaryDirectory() as folder:
            model = gradhooks.DataParallel(net, config={"telemetry.dir": folder, "strategy": "single"})
            for _ in range(11):
                model.zero_grad()
                with torch.autocast("cuda", torch.bfloat16):
                    loss = model(tokens.cuda())
                if is_penalised:
                    loss = loss + sum(p.square().sum() for p in net.blocks[0].down.parameters())
                loss.backward()
                torch.cuda.synchronize()
            [profile] = records(Path(folder), rank, "profile")
        found.append(sorted(each["name"] for each in profile["parameters"] if "fits" in each))
    return found


def test_checks_on_the_device_get_the_answers_of_a_real_run():
    real = on_two_ranks(_sixteen_bit_gradients)
    assert on_two_ranks(_sixteen_bit_gradients, TIMED=1) == real
    plain, penalised = map(set, real[0])
    assert "head.weight" in plain and not {"embed.weight", "norm.weight"} & plain
    assert plain - penalised == {"blocks.0.down.weight", "blocks.0.down.bias"}


def test_the_benchmark_counts_a_clusters_bytes_and_memory():
    options = ["--cluster", "two-cards", "-w", "gpt2", "-c", "ddp,gradhooks", "--batch", "1", "--steps", "2"]
    command = [sys.executable, "-m", "gradhooks", "bench", *options, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "not a GPU" in " ".join(done.stderr.split()), done.stderr
    ddp, ours = json.loads(done.stdout)["workloads"][0]["contenders"]
    assert ours["speedup"]["best_ddp"] == ddp["median_ms"] / ours["median_ms"]
    assert ddp["sent_bytes"] == pytest.approx(4 * 123.7e6, rel=0.01)
    assert 0 < ours["sent_bytes"] <= ddp["sent_bytes"] * 1.01
    assert ours["requested_bytes"] <= ddp["requested_bytes"] + 4096  # for the answers of checks


if __name__ == "__main__":
    from tests.cudasim import test_timed  # so that ranks can find its functions

    with fresh_ranks(2) as ranks:
        print(json.dumps(ranks.run(getattr(test_timed, sys.argv[1]))))
