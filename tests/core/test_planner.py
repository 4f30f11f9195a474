"""Measuring and planning on real ranks. Where a decision rests on times, the test supplies them."""

import gc
import sys

import psutil
import pytest
import torch
from torch import nn

import gradhooks
from gradhooks.strategies import Link, Strategy
from tests.core.oracle import Net, batch, capture_steps, descend, launched_early, mlp
from tests.core.test_embedding_split import Language, measuring, tokens


def train(model, rank, steps, *args):
    for step in range(steps):
        model.zero_grad()
        model(batch(rank, step), *args).square().mean().backward()
        descend(model)


def _observed_order(rank, world):
    model = gradhooks.DataParallel(Net(), config={"strategy": {"name": "layer", "depth": 2}})
    records = capture_steps(model)
    train(model, rank, 3, (3, 1, 0, 2))
    for bucket in records[-1]["buckets"]:
        assert (
            bucket["ready"]
            <= bucket["launched"]
            <= bucket["started"]
            <= bucket["finished"]
            <= records[-1]["end"]
        )
    assert launched_early(records[-1]) >= 4
    assert records[-1]["buckets"][-1]["last"].startswith("blocks.3.")
    return [bucket.names[0].split(".")[1] for bucket in model.plan.buckets if bucket.names != ("scale",)]


def test_buckets_follow_the_observed_order_and_start_before_backward_ends(run):
    assert run(2, _observed_order) == [["2", "0", "1", "3"]] * 2


def _no_overlap(rank, world):
    model = gradhooks.DataParallel(mlp(), config={"overlap": False, "strategy": {"name": "layer"}})
    records = capture_steps(model)
    train(model, rank, 2)
    return len(records[-1]["buckets"]), launched_early(records[-1])


def test_overlap_off(run):
    assert run(2, _no_overlap) == [(3, 0)] * 2


def _trial(rank, world):
    """Returns the number of buckets after each step."""
    model = gradhooks.DataParallel(mlp(), config={"strategy": {"bucket_size": "2 KiB"}})
    records, counts = capture_steps(model), []
    with measuring(Link(1e6, 1e-9)):  # one bucket is best
        for _ in range(24):
            train(model, rank, 1)
            counts.append(len(model.plan.buckets))
    model.check_weights()
    return counts, [record["plan"] for record in records]


def test_all_ranks_switch_plans_at_the_same_steps_and_each_plan_keeps_its_number(run):
    first, second = run(2, _trial)
    counts, numbers = first
    assert first == second and counts[8] > 1 and set(counts[19:]) == {1}
    assert [number - numbers[9] for number in numbers[9:22]] == [0, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 1, 1]


class Measured(Strategy):
    def buckets(self, parameters, link):
        if link is None:
            return [[parameter.name] for parameter in parameters]
        assert link.latency_ms > 0 and link.ms_per_byte > 0 and link.host_ms > 0 and link.ranks == 2
        assert [p.ready_ms for p in parameters] == sorted(p.ready_ms for p in parameters)
        return [[parameter.name for parameter in parameters]]


def _plugin(rank, world):
    model = gradhooks.DataParallel(mlp(), config={"strategy": {"name": f"{__name__}:Measured"}})
    train(model, rank, 10)
    measured = len(model.plan.buckets)
    model.reconfigure({"strategy": {"name": "layer"}, "transport": "collective"})
    train(model, rank, 2)
    model.check_weights()
    return measured, len(model.plan.buckets)


def test_a_plugin_gets_measurements_and_the_config_can_be_replaced(run):
    assert run(2, _plugin) == [(1, 3)] * 2


def _pinned(rank, world, path):
    def job(config):
        torch.manual_seed(0)
        model = gradhooks.DataParallel(Language(), config=config | {"transport": "collective"})
        for step in range(22):
            model.zero_grad()
            model(tokens(rank, step)).square().mean().backward()
            descend(model)
        return model

    tuned = job({"strategy": {"bucket_size": "8 KiB"}})
    tuned.plan.save(path)
    first, second = job({"strategy": {"plan": path}}), job({"strategy": {"plan": path}})
    assert first.plan == tuned.plan and first._replica().log.plan_number == 0
    assert all(map(torch.equal, first.parameters(), second.parameters()))


def test_a_pinned_plan_repeats_bit_for_bit(run, tmp_path):
    run(3, _pinned, str(tmp_path / "plan.json"))


def _long_run(rank, world):
    model = gradhooks.DataParallel(nn.Linear(8, 8))
    sizes = []
    for steps in (500, 1500):  # the first fills every bounded history
        train(model, rank, steps)
        gc.collect()
        sizes.append((sys.getallocatedblocks(), psutil.Process().memory_info().rss))
    return [after - before for before, after in zip(*sizes, strict=True)]


@pytest.mark.slow
def test_memory_is_flat_over_2000_steps(run):
    for blocks, nbytes in run(2, _long_run):
        assert blocks < 750 and nbytes < 1 << 20  # less than one object for every two steps
