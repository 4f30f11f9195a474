"""Faults that must raise on every rank, name their cause, and never hang."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradhooks
from tests.core.oracle import SMALL_BUCKETS, Net, assert_gradients, batch, mean_gradients, mlp
from tests.ranks import Ranks, gpu_env


@pytest.fixture
def doomed(device):
    """Like `run_on`, on ranks of their own that exit afterwards. Returns each rank's `Outcome`."""

    def doomed(world, function, *args, **kwargs):
        with Ranks(world, gpu_env(world) if device == "cuda" else {}, once=True) as ranks:
            return ranks.outcomes(function, device, *args, **kwargs)

    return doomed


def train(model, rank, device, steps, start=0):
    for step in range(start, start + steps):
        model.zero_grad()
        model(batch(rank, step, device=device)).sum().backward()


def assert_next_step_is_right(model, rank, world, device):
    model.zero_grad()
    expected = mean_gradients(model.module, world, lambda net, r: train(net, r, device, 1))
    train(model, rank, device, 1)
    assert_gradients(model.module, expected)


DIFFERENCES = {
    "shape": (
        lambda net: net.__setitem__(4, nn.Linear(136, 9)),
        r"'4.weight' is float32 \(8, 136\).* on ranks 0, 2, but float32 \(9, 136\).* on rank 1",
    ),
    "depth": (
        lambda net: net.append(nn.Linear(8, 8)),
        "'5.weight' is absent on ranks 0, 2, but .* on rank 1",
    ),
    "frozen": (
        lambda net: net[2].bias.requires_grad_(False),
        "'2.bias' is .*trainable on ranks 0, 2, but .*frozen on rank 1",
    ),
    "dtype": (lambda net: net[0].double(), "'0.weight' is float32.* but float64"),
    "buffer": (
        lambda net: net.register_buffer("extra", torch.ones(1)),
        "buffer 'extra' is absent on ranks 0, 2",
    ),
}


def _differ_at_wrap(rank, world, device, name):
    net = mlp()
    if rank == 1:
        DIFFERENCES[name][0](net)
    with pytest.raises(gradhooks.MismatchError, match=DIFFERENCES[name][1]):
        gradhooks.DataParallel(net.to(device))


@pytest.mark.parametrize("name", DIFFERENCES)
def test_models_that_differ(run_on, name):
    run_on(3, _differ_at_wrap, name)


def _differ_later(rank, world, device, name):
    model = gradhooks.DataParallel(mlp().to(device), config=SMALL_BUCKETS)
    train(model, rank, device, 2)
    if rank == 1:
        DIFFERENCES[name][0](model.module)
        model.to(device)
    with pytest.raises(gradhooks.MismatchError, match=DIFFERENCES[name][1].replace(".*", ".*?")):
        train(model, rank, device, 1)


@pytest.mark.parametrize("name", ["shape", "depth", "frozen"])
def test_a_model_changed_on_one_rank(run_on, name):
    run_on(3, _differ_later, name)


def _configs(rank, world):
    with pytest.raises(
        gradhooks.MismatchError, match="strategy.name is 'single' on rank 0, but 'layer' on rank 1"
    ):
        gradhooks.DataParallel(mlp(), config={"strategy": {"name": ["single", "layer"][rank]}})
    with pytest.raises(gradhooks.ConfigError, match="overlap"):
        gradhooks.DataParallel(mlp(), config={"overlapp": True} if rank else {})
    with pytest.raises(gradhooks.ConfigError, match="no pattern matches"):
        gradhooks.DataParallel(mlp(), config={"strategy": {"name": "groups", "groups": [["head.*"]]}})
    assert_next_step_is_right(gradhooks.DataParallel(mlp()), rank, world, "cpu")


def test_configs_that_differ_or_are_bad_on_one_rank(run):
    run(2, _configs)


def _fail_backward(rank, world, device, failing, config):
    model = gradhooks.DataParallel(Net().to(device), config=config)

    def out_of_memory(grad):
        raise torch.OutOfMemoryError("no room")

    for place in (3, 0, 2, 1):

        def path(net, x, place=place):
            for index, block in enumerate(net.blocks):
                x = block(x)
                if rank in failing and index == (place + rank) % 4:
                    x.register_hook(out_of_memory)
            return x * 2

        kind, text = (
            (torch.OutOfMemoryError, "no room") if rank in failing else (gradhooks.BackwardError, "on rank 1")
        )
        with pytest.raises(kind, match=text):
            model(batch(rank, 0, device=device), path).sum().backward()
        assert_next_step_is_right(model, rank, world, device)


@pytest.mark.parametrize("transport", ["auto", "collective"])
@pytest.mark.parametrize("failing", [(1,), (0, 1, 2)])
def test_a_backward_that_raises_is_named_and_survivable(run_on, failing, transport):
    run_on(3, _fail_backward, failing, SMALL_BUCKETS | {"transport": transport})


def _fail_on_another_thread(rank, world):
    model = gradhooks.DataParallel(mlp(), config=SMALL_BUCKETS)
    with model.module[0].weight.register_hook(lambda _: 1 / 0), ThreadPoolExecutor() as pool:
        error = pool.submit(model(batch(rank, 0)).sum().backward).exception()
    assert isinstance(error, ZeroDivisionError)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert_next_step_is_right(model, rank, world, "cpu")


def test_a_failure_wound_up_on_another_thread_writes_no_gradient(run):
    run(2, _fail_on_another_thread)


def _step_alone(rank, world, device, at):
    model = gradhooks.DataParallel(mlp().to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    with pytest.raises(gradhooks.DriftError, match="on rank 1.*never touched the model"):
        for step in range(5):
            optimizer.zero_grad(set_to_none=False)
            value = model(batch(rank, step, device=device)).sum()
            (torch.zeros((), requires_grad=True) if (rank, step) == (1, at) else value).backward()
            optimizer.step()


@pytest.mark.parametrize("at", [1, 2])
def test_a_step_on_a_loss_that_never_touched_the_model(run_on, at):
    run_on(2, _step_alone, at)


def _drift(rank, world, device):
    model = gradhooks.DataParallel(mlp().to(device), config={"watchdog": {"check_weights_every": 4}})
    train(model, rank, device, 9)
    if rank == 2:
        model.module[2].weight.data[5, 7] += 1e-6
    with pytest.raises(gradhooks.DriftError, match="'2.weight' on rank 2"):
        model.check_weights()
    with pytest.raises(gradhooks.DriftError, match="step 11: '2.weight' on rank 2"):
        train(model, rank, device, 50)


def test_the_periodic_check_finds_different_weights(run_on):
    run_on(3, _drift)


def _skip_a_step(rank, world):
    model = gradhooks.DataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    train(model, rank, "cpu", 1)
    if rank == 0:
        optimizer.step()
    with pytest.raises(gradhooks.DriftError, match="weights differ"):
        train(model, rank, "cpu", 1)


def test_an_optimizer_step_skipped_on_one_rank(run):
    run(2, _skip_a_step)


def _run_out(rank, world, device, short, then):
    model = gradhooks.DataParallel(mlp().to(device))
    train(model, rank, device, 3 if rank == short else 5)
    if then == "barrier":
        dist.barrier()


@pytest.mark.parametrize("short", [0, 1])
def test_a_rank_that_runs_out_of_batches_and_exits(doomed, short):
    for rank, outcome in enumerate(doomed(3, _run_out, short, "exit")):
        if rank != short:
            assert f"UnevenInputsError: rank {short} exited after step 2" in outcome.error
            assert "model.join()" in outcome.error


def test_a_rank_that_runs_out_of_batches_and_waits_in_a_barrier(doomed, device):
    outcomes = doomed(2, _run_out, 1, "barrier", ignore=[1] if device == "cuda" else [])
    for outcome in outcomes if device == "cpu" else outcomes[:1]:
        said = f"{outcome.error} {outcome.output}"  # a host that is blocked in CUDA prints it, and exits
        assert outcome.error and "UnevenInputsError: rank 1 waits in torch.distributed.barrier at" in said
        assert "test_faults.py" in said and "model.join()" in said


def _slow_message(rank, world):
    model, message = gradhooks.DataParallel(mlp()), torch.zeros(1)
    train(model, rank, "cpu", 1)
    if rank == 2:
        time.sleep(3.5)
        dist.send(message + 7, 1)
    elif rank == 1:
        dist.recv(message, 2)
    assert_next_step_is_right(model, rank, world, "cpu")
    return message.item()


def test_a_rank_that_waits_for_a_slow_peers_message_ends_no_job(run):
    assert run(3, _slow_message) == [0, 7, 0]


def _in_a_subgroup(rank, world, device):
    group = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
    if rank < 2:
        time.sleep(600)
    with pytest.raises(gradhooks.MismatchError, match=r"on rank 2, but .* on rank 3"):
        gradhooks.DataParallel(nn.Linear(8, rank).to(device), process_group=group)
    model = gradhooks.DataParallel(mlp().to(device), process_group=group)
    model.module[0].bias.data += rank
    with pytest.raises(gradhooks.DriftError, match="on rank 3 is not what it is on rank 2"):
        model.check_weights()
    if rank == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    train(model, rank, device, 1)


def test_errors_in_a_subgroup_name_global_ranks(doomed):
    outcome = doomed(4, _in_a_subgroup, ignore=[0, 1])[2]
    assert "RankLostError: rank 3 was killed" in f"{outcome.error} {outcome.output}"


def _signal_in_backward(rank, world, device, victim, number, config):
    model = gradhooks.DataParallel(mlp().to(device), config=SMALL_BUCKETS | config)
    train(model, rank, device, 3)
    if rank == victim:
        act = (lambda _: os.kill(os.getpid(), number)) if number else (lambda _: time.sleep(600))
        model.module[2].weight.register_hook(act)
    train(model, rank, device, 3)
    if device == "cuda":
        torch.cuda.synchronize()


@pytest.mark.parametrize(("victim", "transport"), [(0, "auto"), (1, "auto"), (2, "collective")])
def test_a_killed_rank_is_named(doomed, victim, transport):
    outcomes = doomed(3, _signal_in_backward, victim, signal.SIGKILL, {"transport": transport}, timeout=40)
    for outcome in outcomes[:victim] + outcomes[victim + 1 :]:
        assert f"rank {victim} was killed or crashed after step 2" in outcome.error + outcome.output


def test_a_killed_rank_on_another_host_is_named():
    with Ranks(3, {"GRADHOOKS_HOST_ID": "{rank}"}, once=True) as ranks:
        outcomes = ranks.outcomes(_signal_in_backward, "cpu", 1, signal.SIGKILL, {}, timeout=40)
    assert all("RankLostError: rank 1 was killed" in outcomes[rank].error for rank in (0, 2))


CRASH = """
import sys, torch, torch.distributed as dist, gradhooks
rank, store = int(sys.argv[1]), dist.FileStore(sys.argv[2], 2)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
model = gradhooks.DataParallel(torch.nn.Linear(2, 1))
for step in range(4):
    if (rank, step) == (1, 2):
        raise ValueError("bad batch")
    model(torch.ones(2)).backward()
"""


def test_a_rank_that_crashes_is_quoted(tmp_path):
    def start(rank):
        command = [sys.executable, "-c", CRASH, str(rank), tmp_path / "store"]
        return subprocess.run(command, capture_output=True, text=True, timeout=90)

    with ThreadPoolExecutor(2) as pool:
        peer, _ = pool.map(start, range(2))
    assert "RankLostError: rank 1 failed after step 1 with ValueError: bad batch" in peer.stderr


@pytest.mark.parametrize(("victim", "number"), [(1, signal.SIGSTOP), (0, signal.SIGSTOP), (1, None)])
@pytest.mark.slow
def test_a_frozen_or_stuck_rank_is_named_and_the_job_ends(doomed, tmp_path, victim, number):
    config = {
        "watchdog": {"warn_after": "1 s", "abort_after": "5 s"},
        "telemetry": {"dir": str(tmp_path / "run")},
    }
    outcomes = doomed(2, _signal_in_backward, victim, number, config, ignore=[victim] if number else [])
    peer = outcomes[1 - victim]
    assert "StallError" in peer.error or peer.exit_code == 1
    warning, abort = [line for line in peer.output.splitlines() if line.startswith("gradhooks: rank")]
    for line in (warning, abort):
        assert f"Missing: rank {victim}" in line and "after step 2" in line
        assert re.search(r"for bucket \d \(\d\.(weight|bias)", line)
        assert ("frozen" if number else "test_faults.py") in line
    if not number:
        assert outcomes[victim].exit_code == 1
    records = [
        json.loads(line) for line in (tmp_path / f"run/rank-{1 - victim}.jsonl").read_text().splitlines()
    ]
    assert [r["level"] for r in records if r["kind"] == "event"] == ["warning", "error"]
    assert sum(record["kind"] == "step" for record in records) == 3


def _long_pause(rank, world, device):
    model = gradhooks.DataParallel(
        mlp().to(device), config={"watchdog": {"warn_after": 1.5, "abort_after": 2}}
    )
    train(model, rank, device, 2)
    time.sleep(3)
    dist.barrier()
    train(model, rank, device, 2)


def test_a_long_pause_on_all_ranks_is_no_stall(doomed):
    for outcome in doomed(2, _long_pause):
        assert outcome.error is None and "has waited" not in outcome.output


def _never_wraps(rank, world, device):
    if rank == 1:
        time.sleep(600)
    gradhooks.DataParallel(mlp().to(device), config={"watchdog": {"warn_after": "1 s", "abort_after": "3 s"}})


def test_a_rank_that_never_wraps_its_model(doomed):
    outcome = doomed(2, _never_wraps, ignore=[1])[0]
    assert re.match("StallError: .* Rank 1 never reached gradhooks.DataParallel", outcome.error)


def _frozen_before_wrapping(rank, world, device):
    if rank == 0:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(1)
    gradhooks.DataParallel(mlp().to(device), config={"watchdog": {"warn_after": "1 s", "abort_after": "3 s"}})


def test_a_store_that_froze_before_the_first_wrapper(doomed):
    outcome = doomed(2, _frozen_before_wrapping, ignore=[0], timeout=30)[1]
    assert re.match("StallError: .* Rank 0 holds the store, and does not answer", outcome.error)


def _out_of_step(rank, world, device):
    model = gradhooks.DataParallel(mlp().to(device))
    model.check_weights() if rank else train(model, rank, device, 1)


def test_ranks_that_make_different_calls(doomed):
    for outcome in doomed(2, _out_of_step):
        assert "rank 0 at the end of backward; rank 1 at checking weights" in outcome.error


def _limits_of_several_wrappers(rank, world):
    def wrap(**watchdog):
        return gradhooks.DataParallel(mlp(), config={"watchdog": watchdog})

    def limits():
        config = first._gradhooks.group_reducer._watchdog._config
        return config.warn_after, config.abort_after

    first, seen = wrap(abort_after=200), []
    later = [wrap(), wrap(warn_after=20)]
    seen.append(limits())
    later.append(wrap(abort_after=300))
    seen.append(limits())
    later.clear()
    train(first, rank, "cpu", 1)
    return [*seen, limits()]


def test_a_later_wrapper_drops_no_limit_in_silence():
    with Ranks(2) as ranks:
        outcome = ranks.outcomes(_limits_of_several_wrappers)[0]
    assert (outcome.value or outcome.traceback) == [(20, 200), (20, 300), (60, 200)]
    assert outcome.output.count("share a watchdog") == 1 and "abort_after is 5 min" in outcome.output
