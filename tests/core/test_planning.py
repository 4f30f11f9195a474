"""The planner's policy, with times that the test supplies."""

import random

import pytest
import torch

from gradhooks.bench.workloads import Gpt2
from gradhooks.config import StrategyConfig, load
from gradhooks.planning.choices import TableUse, choose_splits
from gradhooks.planning.planner import Load, Planner, Stage
from gradhooks.planning.samples import Sample
from gradhooks.strategies import Link, ParameterInfo, make_plan

MIB = 1 << 20
LAYERS = [ParameterInfo(f"layer{index}", MIB) for index in range(40)]


class Alone:
    def all_gather_object(self, topic, value):
        return [value]

    def from_rank_0(self, topic, compute):
        return compute()


def sample(planner, step_ms, compute_ms=40.0, exposed_ms=0.0, **more):
    record = {
        "end": step_ms,
        "exposed_ms": exposed_ms,
        "backward_start": 0.0,
        "backward_end": compute_ms,
        "buckets": [{"started": 0.0, "finished": 30.0}],
    }
    ready = {p.name: compute_ms * (1 + n) / len(planner.parameters) for n, p in enumerate(planner.parameters)}
    return Sample(record, ready, latency_ms=0.05, host_ms=0.02, **more)


def drive(planner, steps, make_sample, lag=0):
    """The plan of each step. A sample reaches the planner `lag` steps late, as a device's does."""
    plans, unread = [], []
    for step in range(steps):
        plans.append(planner.plan)
        load = planner.load_for_review()
        unread.append((planner.sink(), make_sample(step, planner.plan is plans[min(step, 1)])))
        while len(unread) > lag:
            sink, ready = unread.pop(0)
            sink.append(ready)
        planner.advance({}, [], [], load and Load(*load))
    return plans


def planner_for(parameters=LAYERS, tables=()):
    return Planner(Alone(), 2, load({}), parameters, tables)


@pytest.mark.parametrize("lag", [0, 12])
@pytest.mark.parametrize(("new_ms", "kept"), [(90.0, True), (110.0, False)])
def test_the_whole_step_decides_a_trial(new_ms, kept, lag):
    planner, rng = planner_for(), random.Random(0)

    def step(number, is_first_plan):
        # The new plan always waits less after backward, and the machine slows by more than they differ.
        own = (100.0 if is_first_plan else new_ms) + rng.gauss(0, 1)
        return sample(planner, own + 3 * number, exposed_ms=10.0 if is_first_plan else 1.0)

    plans = drive(planner, 50, step, lag)
    assert planner.stage is Stage.SETTLED and len(set(plans)) == 2 and (plans[-1] != plans[1]) == kept


@pytest.mark.parametrize("later_compute_ms", [40.0, 120.0])
def test_a_plan_that_lost_is_tried_again_only_if_timings_drift(later_compute_ms):
    planner = planner_for()

    def step(number, is_first_plan):
        return sample(planner, 100.0 if is_first_plan else 110.0, later_compute_ms if number > 50 else 40.0)

    plans = drive(planner, 130, step)
    assert set(plans[21:100]) == {plans[1]} and (len(set(plans[100:])) > 1) == (later_compute_ms > 40)


def test_a_backward_that_the_new_plan_has_slowed_is_no_drift():
    planner = planner_for()
    drive(planner, 103, lambda _, is_first_plan: sample(planner, 100.0, 40.0 if is_first_plan else 70.0))
    assert planner.stage is Stage.SETTLED


def test_no_bucket_reaches_across_a_table_that_was_split_out_of_the_middle():
    order = [*LAYERS[:20], ParameterInfo("table", 400 * MIB), *LAYERS[20:]]
    planner = planner_for(order, ["table"])
    places = {parameter.name: place for place, parameter in enumerate(order)}
    plan = drive(planner, 25, lambda *_: sample(planner, 100.0, 1.0, row_bytes={"table": 1000}))[-1]
    assert plan.buckets[-1].split == "rows"
    for bucket in plan.buckets:
        assert places[bucket.names[-1]] - places[bucket.names[0]] == len(bucket.names) - 1


def timed(count, nbytes, backward_ms):
    return [ParameterInfo(f"p{n}", nbytes, ready_ms=backward_ms * (n + 1) / count) for n in range(count)]


def test_host_time_makes_buckets_fewer():
    parameters = timed(1000, 8 << 10, 60.0)
    links = [Link(0.1, 4.2e-6, host_ms) for host_ms in (0.0, 0.3, 3.0, 100.0)]
    counts = [len(make_plan(StrategyConfig(), parameters, link).buckets) for link in links]
    assert counts == sorted(set(counts), reverse=True) and counts[-1] == 1


def test_the_largest_bucket_grows_with_the_ranks():
    def largest(ranks):
        plan = make_plan(StrategyConfig(), timed(400, 16 * MIB, 100.0), Link(5.0, 1e-9, 0.2, ranks))
        return max(bucket.nbytes for bucket in plan.buckets) // MIB

    assert [largest(ranks) for ranks in (2, 128, 256, 512)] == [512, 512, 1024, 2048]


@pytest.mark.parametrize(
    ("gigabytes_per_second", "ranks", "split"), [(2, 8, "tied"), (300, 8, None), (2, 64, None)]
)
def test_gpt2s_table_is_split_only_where_the_link_makes_that_faster(gigabytes_per_second, ranks, split):
    parameters = [*timed(48, 7 * MIB, 400.0), ParameterInfo("table", 147 * MIB, ready_ms=401.0)]
    link = Link(0.03, 1e-6 / gigabytes_per_second, 0.1, ranks)
    chosen = choose_splits(parameters, {"table": TableUse(12 * MIB, 20.0)}, link, walk_ms=1.0)
    assert {p.name: p.split for p in chosen.parameters}["table"] == split


def test_gpt2_small_starts_with_as_few_buckets_as_ddp():
    with torch.device("meta"):
        parameters = [ParameterInfo(name, p.nbytes) for name, p in Gpt2().named_parameters()]
    assert len(parameters) == 148 and len(make_plan(StrategyConfig(), parameters[::-1]).buckets) == 14
