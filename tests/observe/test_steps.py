"""A step has one number: that of the optimizer's step."""

import json
import math
import time
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from gradhooks.report.summary import summarize
from gradhooks.telemetry import folder as run_folder
from tests.observe.support import observed, records

PASSES, STEPS = 2, 7


def final_steps(folder, rank=0):
    """A line replaces the earlier lines from its number on."""
    steps = []
    for each in records(folder, rank, "step"):
        steps = [*(s for s in steps if s["step"] < each["step"]), each]
    return steps


def _accumulates(rank, world, device, folder, kind, no_sync):
    with observed(nn.Linear(4, 4), kind, device, folder) as model:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(STEPS):
            for number in range(PASSES):
                time.sleep(0.005)
                factor = math.nan if (rank, step, number) == (1, 5, 1) else 1.0
                with model.no_sync() if no_sync and number < PASSES - 1 else nullcontext():
                    (model(torch.ones(4, device=device)).sum() * factor).backward()
            if step != 3:  # as when a GradScaler skips a step
                optimizer.step()
            optimizer.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()
        return model.stats()["steps"] if kind == "gradhooks" else STEPS


@pytest.mark.parametrize("no_sync", [False, True])
@pytest.mark.parametrize("kind", ["gradhooks", "ddp"])
def test_accumulated_passes_are_one_step(run_on, tmp_path, kind, no_sync):
    assert run_on(2, _accumulates, tmp_path, kind, no_sync) == [STEPS] * 2
    steps = final_steps(tmp_path)
    assert [each["step"] for each in steps] == list(range(STEPS))
    for each in steps[1:]:
        assert each["input_ms"] > 5 * PASSES - 1 and each["end"] > each["input_ms"] + each["optimizer_ms"]
        assert each.get("extra_reductions") == (None if no_sync else PASSES - 1)
        assert no_sync or each["reduction_ms"][1] > 0
    assert records(tmp_path, 1, "nonfinite")[0]["step"] == 5
    data = summarize(tmp_path).to_json()
    assert (data["steps"], data["nonfinite"]["step"], data["nonfinite"]["ranks"]) == (STEPS, 5, [1])


def _adversaries(rank, world, folder):
    with observed(nn.Linear(4, 4), "ddp", "cpu", folder) as generator:
        critic = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
        optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (critic, generator)]
        for _ in range(STEPS):
            for optimizer in optimizers:
                optimizer.zero_grad()
                critic(generator(torch.ones(4))).sum().backward()
                optimizer.step()


def test_a_round_of_two_optimizers_is_one_step_of_a_watched_job(run, tmp_path):
    run(2, _adversaries, tmp_path)
    assert [each.get("passes", 1) for each in final_steps(tmp_path)] == [1, *[2] * (STEPS - 1), 1]
    assert not any("extra_reductions" in each for each in final_steps(tmp_path))


def _one_rank_joins(rank, world, folder):
    with observed(nn.Linear(4, 4), "gradhooks", "cpu", folder) as model:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            with model.join():
                for _ in range(2 + 2 * rank):
                    for _ in range(2):
                        model(torch.ones(4)).sum().backward()
                    optimizer.step()
                    optimizer.zero_grad()


def test_a_rank_that_has_joined_keeps_its_peers_count(run, tmp_path):
    run(2, _one_rank_joins, tmp_path)
    for rank in range(2):
        assert [each["step"] for each in final_steps(tmp_path, rank)] == list(range(8))


def test_the_count_goes_on_after_a_restart(tmp_path):
    def attempt(run_id, steps, **fields):
        yield {"kind": "start", "run_id": run_id}
        yield {"kind": "model", "model": 0, **fields}
        for step in range(steps):
            yield {"kind": "step", "model": 0, "step": step, "end": 1}
            yield {"kind": "step", "model": 1, "step": step // 2, "end": 1}

    made = attempt("a", 10), attempt("b", 0), attempt("c", 5), attempt("d", 2, first_step=40), attempt("e", 3)
    lines = (json.dumps(record, separators=(",", ":")) + "\n" for each in made for record in each)
    (tmp_path / "rank-0.jsonl").write_text("".join(lines))
    assert [run_folder.steps_before(tmp_path, run_id, 0) for run_id in "abcde"] == [0, 10, 10, 15, 42]
    assert run_folder.steps_before(tmp_path, "b", 1) == 5


def _evaluates(rank, world, device, folder, kind, batches):
    with observed(net := nn.Linear(4, 4), kind, device, folder) as model:
        x = torch.ones(4, device=device)
        for step in range(4):
            model(x).sum().backward()
            with torch.inference_mode(), net.register_forward_hook(lambda *_: time.sleep(0.03 / batches)):
                for _ in range(batches * (step == 1)):
                    net(x)  # which bypasses the wrapper, as Trainer's evaluation does
            time.sleep(0.02)


@pytest.mark.parametrize("batches", [3, 300])
@pytest.mark.parametrize("kind", ["gradhooks", "ddp"])
def test_passes_without_gradients_are_timed_apart_from_input(run_on, tmp_path, kind, batches):
    run_on(2, _evaluates, tmp_path, kind, batches)
    steps = records(tmp_path, 0, "step")
    assert [each["step"] for each in steps if "no_grad_ms" in each] == [2]
    assert steps[2]["no_grad_ms"] > 29 and steps[2]["input_ms"] > 19
    assert steps[2]["no_grad_ms"] + steps[2]["input_ms"] == pytest.approx(steps[2]["forward_start"], abs=1)
