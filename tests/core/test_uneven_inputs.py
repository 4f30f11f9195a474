"""`model.join()`, torch's `Join`, and ZeroRedundancyOptimizer, beside DDP."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import gradhooks
from tests.core.oracle import SMALL_BUCKETS, batch, mlp, no_sync


def _beside_ddp(rank, world, device, job, *args):
    torch.manual_seed(0)
    net = nn.Sequential(mlp(), nn.BatchNorm1d(8)).to(device)
    theirs = DistributedDataParallel(copy.deepcopy(net))
    ours = gradhooks.DataParallel(net, config=SMALL_BUCKETS)
    for model in (theirs, ours):
        job(model, rank, device, *args)
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()), atol=1e-5, rtol=1e-4)
    ours.check_weights()


def _epoch(model, optimizer, rank, device, steps, accumulate=False):
    for step in range(steps):
        optimizer.zero_grad()
        if accumulate:
            with no_sync(model):
                model(batch(rank, step, device=device, part=1)).pow(3).mean().backward()
        model(batch(rank, step, device=device)).pow(3).mean().backward()
        optimizer.step()


def _join(model, rank, device, divide, accumulate):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for lengths in ([2, 5, 3], [12, 0, 12]):
        with model.join(divide_by_initial_world_size=divide):
            _epoch(model, optimizer, rank, device, lengths[rank], accumulate)
    _epoch(model, optimizer, rank, device, 2)


@pytest.mark.parametrize(("divide", "accumulate"), [(True, False), (False, False), (True, True)])
def test_join_ends_with_ddps_weights(run_on, divide, accumulate):
    run_on(3, _beside_ddp, _join, divide, accumulate)


def _zero(model, rank, device, uneven):
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01, momentum=0.9)
    with Join([model, optimizer], enable=uneven):
        _epoch(model, optimizer, rank, device, 3 + 2 * rank * uneven)


@pytest.mark.parametrize("uneven", [False, True])
def test_zero_redundancy_optimizer(run_on, uneven):
    run_on(2, _beside_ddp, _zero, uneven)


def _throw(rank, world):
    model = gradhooks.DataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with pytest.raises(RuntimeError, match="exhausted"), model.join(throw_on_early_termination=True):
        _epoch(model, optimizer, rank, "cpu", 2 + rank)
    _epoch(model, optimizer, rank, "cpu", 2)
    model.check_weights()


def test_throw_on_early_termination(run):
    run(2, _throw)


def _two_wrappers(rank, world):
    first, second = gradhooks.DataParallel(mlp()), gradhooks.DataParallel(mlp())
    both = nn.Sequential(first, second)
    before = second.module[0].weight.clone()
    with Join([first, second]):
        _epoch(both, torch.optim.SGD(both.parameters(), 0.1), rank, "cpu", 4 * rank)
    first.check_weights()
    second.check_weights()
    assert not torch.equal(before, second.module[0].weight)


def test_join_with_two_wrappers(run):
    run(2, _two_wrappers)
