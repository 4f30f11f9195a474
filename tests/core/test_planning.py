"""The planner's policy, with times that the test supplies."""

import random

import pytest
import torch

from gradhooks.bench.workloads import Gpt2
from gradhooks.config import StrategyConfig, load
from gradhooks.planning.choices import TableUse, choose_splits
from gradhooks.planning.compaction import Repairs, evidence, guess
from gradhooks.planning.planner import Load, Planner, Stage
from gradhooks.planning.samples import Sample
from gradhooks.planning.trial import winner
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


def test_a_tied_table_is_split_for_its_dense_part_even_if_its_rows_are_many():
    parameters = [*timed(48, 1 * MIB, 400.0), ParameterInfo("table", 147 * MIB, ready_ms=401.0)]
    chosen = choose_splits(parameters, {"table": TableUse(26 * MIB, 20.0)}, Link(0.03, 1e-6, 0.1, 8))
    assert {p.name: p.split for p in chosen.parameters}["table"] == "tied"


BOTH, FLOAT16, FLOAT32 = 0.375, 1 + 2.0**-10, 1 / 3


@pytest.mark.parametrize(
    ("largest", "dtype", "names"),
    [
        ({"weight": BOTH, "bias": FLOAT16, "norm": FLOAT16}, "bfloat16", {"weight", "idle"}),
        ({"weight": FLOAT16, "bias": FLOAT16, "norm": FLOAT32}, "float16", {"weight", "bias", "idle"}),
        ({"weight": FLOAT32, "bias": BOTH, "norm": float("nan")}, "bfloat16", {"bias"}),
    ],
)
def test_the_guess_goes_by_the_values_of_all_ranks(largest, dtype, names):
    sizes = {"weight": 1000, "bias": 10, "norm": 10, "idle": 1000}
    ranks = [evidence([(each, False)], list(sizes)) for each in ({"weight": 0.0, "bias": BOTH}, largest)]
    assert guess(ranks, sizes) == (dtype, names)


@pytest.mark.parametrize(("every", "is_refuted"), [(2, True), (3, True), (5, False), (16, False)])
def test_a_gradient_is_refuted_once_its_repairs_cost_more_than_its_hops_save(every, is_refuted):
    repairs = Repairs(ranks=8)
    repairs.expect({"weight": 1000, "other": 1000, "bias": 10})
    for step in range(300):  # the bias is always repaired, and too small to matter
        repairs.add_step(["bias", "weight"] if step % every == 0 else ["bias"])
    assert repairs.refuted == ({"weight", "bias"} if is_refuted else set())


@pytest.mark.parametrize(
    ("times", "best"),
    [
        ([[500, 90, 90], [95, 95, 95], [100, 100, 100]], 0),  # a first step that allocates memory
        ([[97, 97, 97], [95, 95, 95], [100, 100, 100]], 1),
        ([[101, 101, 101], [103, 103, 103], [100, 100, 100]], 2),
        ([[100.5, 100.6, 100.4, 100.5, 160], [100] * 5], 1),
    ],
)
def test_a_plan_is_kept_only_if_it_is_no_slower_than_each_simpler_one(times, best):
    assert winner([times, times]) == best


def test_a_plan_is_charged_for_the_forward_that_follows_it():
    planner, was_first_plan = planner_for(), True

    def step(number, is_first_plan):
        nonlocal was_first_plan
        forward_ms, was_first_plan = 20.0 if was_first_plan else 35.0, is_first_plan
        made = sample(planner, forward_ms + (80.0 if is_first_plan else 70.0))
        made.record.update(backward_start=forward_ms, backward_end=forward_ms + 40)
        return made

    plans = drive(planner, 25, step)
    assert len(set(plans)) == 2 and plans[-1] == plans[1]
