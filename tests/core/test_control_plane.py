"""Control rounds: what they give, what they cost, and faults in a job of more than eight ranks."""

import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gradhooks
from gradhooks.comm import bootstrap
from gradhooks.comm.control import ControlPlane
from gradhooks.comm.exchange import Traffic
from gradhooks.comm.waits import Waits
from gradhooks.errors import Members
from gradhooks.observe.watchdog.heartbeat import Heartbeat
from gradhooks.reducer.reports import ModuleReport, RankReport, from_bits, merge_reports, to_bits
from tests.core.oracle import SMALL_BUCKETS, batch, mlp
from tests.core.test_faults import _signal_in_backward, train
from tests.ranks import Ranks


def on_planes(world, action):
    """`action(plane, rank)` over real sockets, with a thread for each rank. Also gives each one's traffic."""
    store, everyone = dist.HashStore(), threading.Barrier(world)

    def one(rank):
        waits, traffic = Waits(), Traffic()
        members = Members(range(world))
        plane = ControlPlane(
            bootstrap.connect(store, rank, members, waits), rank, members, waits, traffic, int
        )
        result = action(plane, rank)
        everyone.wait(30)
        plane.close()
        return result, traffic

    with ThreadPoolExecutor(world) as pool:
        return list(pool.map(one, range(world)))


@pytest.mark.parametrize("world", [1, 2, 3, 5, 8, 13, 33])
def test_every_rank_hears_every_other_in_log_hops(world):
    def gather(plane, rank):
        return plane.all_gather_object("a test", {"third": rank // 3, "large": "é" * (100_000 * (rank == 1))})

    expected = [{"third": rank // 3, "large": "é" * (100_000 * (rank == 1))} for rank in range(world)]
    for result, traffic in on_planes(world, gather):
        assert result == expected and traffic.hops == (world - 1).bit_length()


def test_ranks_at_different_points_all_find_out():
    def differ(plane, rank):
        with pytest.raises(
            gradhooks.MismatchError, match="ranks 0, 1, .* and 2 more at here; rank 7 at there"
        ):
            plane.all_reduce_object("there" if rank == 7 else "here", rank, max)

    on_planes(11, differ)


def report_of(rank, absent):
    module = ModuleReport(
        to_bits(absent, 70),
        to_bits([rank], 70),
        to_bits([rank + 1], 70),
        {"3/1": rank},
        [rank],
        [],
        [0],
        [0],
        [rank % 2],
        [-1],
        None,
        [1],
        [rank % 2],
        9 - rank,
        {"4": [rank, f"weight {rank}", f"{1 << rank:x}", rank > 0]},
        {"5": [rank == 1, 4.0 + rank, rank, f"weight {rank}", f"{1 << rank:x}"]},
        to_bits([2 * rank], 70),
        [f"train.py:{rank}"],
        rank % 2,
        [rank + 1.0],
    )
    failed = [rank] if rank % 3 == 2 else []
    failure = [*failed, f"on {rank}"] if failed else []
    return RankReport(
        failed, failure, [], [False], [0], [0], [0], [], [0], [], [], {"0": module}, [str(rank)]
    )


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sets(st.integers(0, 69), min_size=30), min_size=3, max_size=8), st.randoms())
def test_reports_merge_alike_in_any_order_and_however_often(absent, rng):
    reports = [report_of(rank, numbers) for rank, numbers in enumerate(absent)]
    shuffled = rng.sample(reports * 2, 2 * len(reports))
    merged = RankReport(*reduce(merge_reports, shuffled))
    assert list(merged) == reduce(merge_reports, reports) and merged.failure == [2, "on 2"]
    assert from_bits(merged.module(0).absent) == sorted(set.intersection(*absent))
    assert from_bits(merged.module(0).unbucketed) == list(range(len(absent)))
    assert from_bits(merged.module(0).cut_off) == list(range(1, len(absent) + 1))
    assert merged.module(0).nonfinite["4"] == (0, "weight 0", f"{2 ** len(absent) - 1:x}", False)


def _traffic_of_a_step(rank, world):
    """With no parameter unused, and with all but a few of this rank's own."""
    net = nn.ParameterList(torch.ones(2) for _ in range(400))
    net.register_buffer("count", torch.zeros(3))
    config = {"strategy": "single", "transport": "collective", "watchdog.check_weights_every": 0}
    model = gradhooks.DataParallel(net, config=config)
    traffic, costs = model._replica().comm.traffic, []
    for used in (net, net, net[rank::40]):
        model.zero_grad()
        before = traffic.rounds, traffic.hops, traffic.sent_bytes
        torch.cat(list(used)).sum().backward()
        costs.append((traffic.rounds - before[0], traffic.hops - before[1], traffic.sent_bytes - before[2]))
    assert sum(value.grad is not None for value in net) == 10 * world
    return costs[1:]


def test_a_step_takes_one_round_whose_size_depends_on_neither_ranks_nor_unused_parameters(run):
    per_hop = set()
    for hops, world in enumerate([2, 4, 8, 16], 1):
        with Ranks(world) as ranks:
            for all_used, few_used in ranks.run(_traffic_of_a_step):
                assert all_used == few_used and all_used[:2] == (1, hops)
                per_hop.add(all_used[2] / hops)
    assert len(per_hop) == 1 and per_hop.pop() < 320


def _steady(rank, world, device):
    model = gradhooks.DataParallel(nn.Sequential(mlp(), nn.BatchNorm1d(8)).to(device))
    traffic = model._replica().comm.traffic
    for step in range(25):
        train(model, rank, device, 1, step)
        torch.get_device_module(device).synchronize()
    before = traffic.rounds
    with mock.patch("gradhooks.planning.planner._has_drifted", return_value=False):
        train(model, rank, device, 90)
    return traffic.rounds - before


def test_checks_and_reviews_ride_in_backwards_round_and_buffers_take_one_in_forward(run_on):
    assert run_on(2, _steady) == [2 * 90] * 2


@pytest.mark.parametrize("hosts", [{}, {"GRADHOOKS_HOST_ID": "{rank}"}])
def test_one_of_ten_ranks_is_killed(hosts):
    with Ranks(10, hosts, once=True) as ranks:
        outcomes = ranks.outcomes(_signal_in_backward, "cpu", 6, signal.SIGKILL, {"transport": "collective"})
    for outcome in outcomes[:6] + outcomes[7:]:
        assert outcome.error == "RankLostError: rank 6 was killed or crashed after step 2"


def _stall(rank, world):
    """Rank 6 is stuck. Returns the error, and when this rank collected the states."""
    config = SMALL_BUCKETS | {"transport": "collective"}
    model, collected, collect = gradhooks.DataParallel(mlp(), config=config), [], Heartbeat.collect
    train(model, rank, "cpu", 2)
    model.reconfigure(config | {"watchdog": {"warn_after": "3 s", "abort_after": "5 s"}})
    if rank == 6:
        time.sleep(600)
    Heartbeat.collect = lambda heartbeat: (collected.append(time.time()), collect(heartbeat))[1]
    with pytest.raises(gradhooks.StallError) as error:
        model(batch(rank, 0)).sum().backward()
    return str(error.value), collected


@pytest.mark.slow
def test_one_of_ten_ranks_stalls_and_one_other_collects_the_states():
    with Ranks(10, once=True) as ranks:
        outcomes = ranks.outcomes(_stall, ignore=[6])
    del outcomes[6]
    for outcome in outcomes:
        assert re.search(
            r"Missing: rank 6\. Rank 6 is alive, after step 1, at .* in _stall", outcome.value[0]
        )
        assert re.search("has waited 3 s .* Missing: rank 6", outcome.output)
    # A second takes over if a busy machine holds the first up for a second.
    assert 1 <= sum(bool(outcome.value[1]) for outcome in outcomes) <= 2


def _collector_freezes(rank, world):
    model = gradhooks.DataParallel(mlp(), config={"transport": "collective"})
    train(model, rank, "cpu", 2)
    model.reconfigure({"transport": "collective", "watchdog": {"abort_after": "6 s"}})
    if rank == 1:
        Heartbeat.collect = lambda _: os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep([1.5, 0, 1.5][rank])
    train(model, rank, "cpu", 2)


@pytest.mark.slow
def test_another_rank_takes_over_from_a_collector_that_freezes():
    with Ranks(3, once=True) as ranks:
        outcomes = ranks.outcomes(_collector_freezes, ignore=[1])
    assert all("Rank 1 does not answer" in outcomes[rank].error for rank in (0, 2))
