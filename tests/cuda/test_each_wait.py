"""Each wait between streams, and each `record_stream`, is needed: without it the simulator finds a race."""

import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import gradhooks
from tests.core.oracle import assert_gradients, batch, mean_gradients
from tests.cudasim.support import ONLY_SIMULATED, fresh_ranks

pytestmark = ONLY_SIMULATED
PACKAGE = Path(gradhooks.__file__).parent
METHODS = {"wait_stream": torch.cuda.Stream, "wait_event": torch.cuda.Stream, "record_stream": torch.Tensor}


class Late(torch.autograd.Function):
    """Its backward takes memory on its own stream, which may be that of a gradient just freed."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        [torch.zeros(8, 8, device="cuda") for _ in range(8)]
        return grad.clone()


class Branches(nn.Module):
    """In backward, a bucket is filled on the caller's stream with gradients that another has written."""

    def __init__(self):
        super().__init__()
        self.early, self.main, self.branch = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, other):
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            early = Late.apply(self.early(x))
        main = self.main(x)
        with torch.cuda.stream(other):
            branch = self.branch(early)
        torch.cuda.current_stream().wait_stream(other)
        return main + branch


def _watch(method, calls, dropped):
    original = getattr(METHODS[method], method)

    def unless_dropped(*args):
        caller = sys._getframe(1)
        call = method, caller.f_code.co_filename, caller.f_lineno
        if Path(call[1]).is_relative_to(PACKAGE):
            calls.add(call)
        if call != dropped:
            original(*args)

    return mock.patch.object(METHODS[method], method, unless_dropped)


def _calls_made(rank, world, dropped=None):
    """Train without the call at one place. Returns each place from which gradhooks made one."""
    calls = set()
    with ExitStack() as stack:
        for method in METHODS:
            stack.enter_context(_watch(method, calls, dropped))
        _train(rank, world)
    return calls


def _train(rank, world):
    config = {"strategy": {"name": "groups", "groups": [["main", "branch"]]}}
    model, other = gradhooks.DataParallel(Branches().cuda(), config=config), torch.cuda.Stream()
    for step in range(3):
        inputs = [batch(r, step, device="cuda") for r in range(world)]

        def loop(model, rank, inputs=inputs):
            model(inputs[rank], other).square().sum().backward()

        model.zero_grad()
        expected = mean_gradients(model.module, world, loop)
        torch.cuda.synchronize()
        loop(model, rank)
        assert_gradients(model.module, expected)


def test_with_every_wait_there_is_no_race(run_nccl):
    run_nccl(2, _train)


def test_without_any_one_there_is():
    with fresh_ranks(1) as ranks:
        (calls,) = ranks.run(_calls_made)
    assert {method for method, _, _ in calls} == set(METHODS)
    for call in sorted(calls):
        with fresh_ranks(1) as ranks:
            assert "cudasim: race" in ranks.outcomes(_calls_made, call)[0].output, call


def _wraps_on_a_side_stream(rank, world):
    net = nn.Linear(8, 8).cuda()
    nn.init.constant_(net.weight, rank)
    with torch.cuda.stream(torch.cuda.Stream()):  # as Lightning does
        model = gradhooks.DataParallel(net)
    model(torch.ones(8, device="cuda")).sum().backward()
    assert not net.weight.any() and net.weight.grad.eq(1).all()


def test_a_model_that_is_wrapped_on_a_side_stream_trains_on_the_default_one():
    with fresh_ranks(2, CUDASIM_LAG_MS="60000") as ranks:
        ranks.run(_wraps_on_a_side_stream)


def _reads_a_peers_state(rank, world, drops):
    model = gradhooks.DataParallel(nn.Linear(8, 8).cuda(), config={"optimizer": {"shard": True}})
    optimizer, original = torch.optim.Adam(model.parameters()), torch.cuda.Stream.wait_event

    def unless_dropped(*args):
        if not (drops and sys._getframe(1).f_code.co_filename.endswith("publication.py")):
            original(*args)

    with mock.patch.object(torch.cuda.Stream, "wait_event", unless_dropped):
        model(torch.ones(8, device="cuda")).sum().backward()
        optimizer.step()
        try:
            if rank == 0:
                optimizer.state_dict()
        finally:
            model._replica().comm.control.all_gather_object("the end", 0)


@pytest.mark.parametrize("drops", [False, True])
def test_a_peer_reads_the_optimizers_state_only_after_the_step(drops):
    with fresh_ranks(2, CUDASIM_LAG_MS="60000") as ranks:  # or the host would soon see that the step is done
        outcomes = ranks.outcomes(_reads_a_peers_state, drops)
    assert any("cudasim: race" in outcome.output for outcome in outcomes) == drops
    assert drops or not any(outcome.error for outcome in outcomes)


def _frees_a_parcel(rank, world, drops):
    net = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(4))).cuda()
    model = gradhooks.DataParallel(net, config={"optimizer": {"shard": True}, "strategy": "per_parameter"})
    with mock.patch.object(torch.Tensor, "record_stream", lambda *_: None) if drops else ExitStack():
        model(torch.ones(8, device="cuda")).sum().backward()
    torch.cuda.synchronize()


@pytest.mark.parametrize("drops", [False, True])
def test_a_parcels_memory_is_reused_only_after_its_transfer(drops):
    with fresh_ranks(2, CUDASIM_LAG_MS="60000") as ranks:
        assert ("cudasim: race" in ranks.outcomes(_frees_a_parcel, drops)[0].output) == drops
