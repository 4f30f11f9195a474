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
    net = nn.Sequential(mlp(), nn.BatchNorm1d(8)).to(device, torch.float64)
    theirs = DistributedDataParallel(copy.deepcopy(net))
    ours = gradhooks.DataParallel(net, config=SMALL_BUCKETS)
    for model in (theirs, ours):
        job(model, rank, device, *args)
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))
    ours.check_weights()


def _epoch(model, optimizer, rank, device, steps, accumulate=False):
    for step in range(steps):
        optimizer.zero_grad()
        if accumulate:
            with no_sync(model):
                model(batch(rank, step, device=device, part=1).double()).pow(3).mean().backward()
        model(batch(rank, step, device=device).double()).pow(3).mean().backward()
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


def _zero(rank, world, device, lengths):
    model = gradhooks.DataParallel(mlp().to(device, torch.float64))
    plain = copy.deepcopy(model.module)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    with Join([model, optimizer], enable=len(set(lengths)) > 1):
        _epoch(model, optimizer, rank, device, lengths[rank])
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9)
    for step in range(max(lengths)):
        optimizer.zero_grad()
        inputs = [batch(r, step, device=device).double() for r in range(world) if step < lengths[r]]
        (sum(plain(x).pow(3).mean() for x in inputs) / world).backward()
        optimizer.step()
    torch.testing.assert_close(list(model.parameters()), list(plain.parameters()))


@pytest.mark.parametrize("lengths", [(4, 4), (2, 5)])
def test_zero_redundancy_optimizer(run_on, lengths):
    run_on(2, _zero, lengths)


def _throw(rank, world):
    model = gradhooks.DataParallel(mlp().double())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with pytest.raises(RuntimeError, match="exhausted"), model.join(throw_on_early_termination=True):
        _epoch(model, optimizer, rank, "cpu", 2 + rank)
    _epoch(model, optimizer, rank, "cpu", 2)
    model.check_weights()


def test_throw_on_early_termination(run):
    run(2, _throw)


def _two_wrappers(rank, world):
    first, second = gradhooks.DataParallel(mlp().double()), gradhooks.DataParallel(mlp().double())
    both = nn.Sequential(first, second)
    before = second.module[0].weight.clone()
    with Join([first, second]):
        _epoch(both, torch.optim.SGD(both.parameters(), 0.1), rank, "cpu", 4 * rank)
    first.check_weights()
    second.check_weights()
    assert not torch.equal(before, second.module[0].weight)


def test_join_with_two_wrappers(run):
    run(2, _two_wrappers)
