"""What the compact hop and the NaN check put on a device's streams, and when."""

import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradhooks
from gradhooks.buckets import narrowing
from gradhooks.observe import own_norms
from tests.core.compact import always_compact
from tests.core.oracle import SMALL_BUCKETS, batch
from tests.core.test_nonfinite import records
from tests.cuda.test_graphs import _with_buffers
from tests.cuda.test_nccl import only_simulated, simulator
from tests.cuda.test_streams import _race

pytestmark = pytest.mark.gpu
LAYERS = {"strategy": "layer"}


def stack(width, depth):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(depth))).cuda()


def step(model, rank, width):
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(batch(rank, 0, width, "cuda")).float().square().sum()
    loss.backward()


def _calls(rank, world):
    with always_compact():
        model = gradhooks.DataParallel(stack(48, 1), config=LAYERS)
        step(model, rank, 48)
        simulator().clear_collectives()
        step(model, rank, 48)
    return [(each.call, each.bytes) for each in simulator().collectives()]


@only_simulated
def test_two_ranks_swap_16_bit_values_and_more_ranks_scatter_them(run_nccl):
    assert run_nccl(2, _calls) == [[("AllGather", 48 * 48 * 2)]] * 2
    for calls in run_nccl(3, _calls):  # in which each rank has a third of the values
        assert calls == [("AlltoAll", 48 * 16 * 2), ("AllGather", 48 * 16 * 4)]


def _captured(rank, world):
    with always_compact():
        _with_buffers(rank, world, SMALL_BUCKETS, 3)
    return {each.call for each in simulator().collectives() if each.captured}


@only_simulated
def test_a_captured_step_all_reduces_its_compact_buckets(run_nccl):
    for calls in run_nccl(2, _captured):
        assert "AllReduce" in calls and "AllGather" not in calls


def _delayed(rank, world, delayed):
    with always_compact():
        _race(rank, world, delayed)


@pytest.mark.parametrize("delayed", ["compute", "side", "another_producer"])
def test_a_delayed_stream_does_not_change_the_mean(run_nccl, delayed):
    run_nccl(2, _delayed, delayed)


def _order(rank, world, is_compact):
    """How many collectives had been launched when each bucket's check began."""
    module, name = (narrowing, "foreach_max") if is_compact else (own_norms, "foreach_norm")
    check, launched = getattr(module, name), []

    def noting(*arguments, **options):
        launched.append(len(simulator().collectives()))
        return check(*arguments, **options)

    with always_compact() if is_compact else nullcontext():
        model = gradhooks.DataParallel(stack(256, 3), config=LAYERS)
        step(model, rank, 256)
        simulator().clear_collectives()
        with mock.patch.object(module, name, noting):
            step(model, rank, 256)
    return launched


@only_simulated
@pytest.mark.parametrize("is_compact", [False, True])
def test_each_bucket_is_checked_once_and_only_after_it_has_left(run_nccl, is_compact):
    assert run_nccl(2, _order, is_compact) == [[1, 2, 3]] * 2


def _nan_in_a_large_gradient(rank, world, folder, set_to_none):
    net = nn.Sequential(*(nn.Linear(512, 512) for _ in range(3))).cuda()
    model = gradhooks.DataParallel(net, config={"strategy": "single", "telemetry.dir": str(folder)})
    for number in range(4):
        if (rank, number) == (1, 3):
            for parameter in (net[1].bias, net[0].weight):
                parameter.register_hook(lambda grad: grad / 0)
        model.zero_grad(set_to_none)
        model(batch(rank, 0, 512, "cuda")).sum().backward()
    del model
    return [(each["step"], each["ranks"], each["parameter"]) for each in records(folder, rank, "nonfinite")]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_only_the_rank_that_had_a_nan_finds_it_among_large_gradients(run_nccl, tmp_path, set_to_none):
    assert run_nccl(2, _nan_in_a_large_gradient, tmp_path, set_to_none) == [[], [(3, [1], "1.bias")]]


def _peaks(rank, world):
    """The activations are tiny here, so the peak comes as backward ends, when DDP has all gradients twice."""

    def peak(wrap):
        torch.cuda.synchronize()
        idle = torch.cuda.memory_allocated()
        model = wrap(copy.deepcopy(net))
        for _ in range(3):
            torch.cuda.reset_peak_memory_stats()
            step(model, rank, 256)
        return torch.cuda.max_memory_allocated() - idle

    net = stack(256, 12)
    with always_compact():
        return peak(lambda net: gradhooks.DataParallel(net, config=LAYERS)), peak(DistributedDataParallel)


def test_keeping_the_gradients_until_their_check_takes_less_memory_than_ddp(run_nccl):
    for ours, theirs in run_nccl(2, _peaks):
        assert ours < theirs
