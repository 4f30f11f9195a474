"""Streams that run late, and a step that never waits for the device."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import gradhooks
from tests.core.oracle import SMALL_BUCKETS, Net, assert_gradients, batch, capture_steps, mean_gradients, mlp
from tests.core.test_embedding_split import Language, split_from_the_start, tokens
from tests.ranks import Ranks, gpu_env

pytestmark = pytest.mark.gpu
CYCLES = 50_000_000


class Delay(torch.autograd.Function):
    """Holds up the stream that its backward runs on."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        torch.cuda._sleep(CYCLES)
        return grad.clone()


def _race(rank, world, delayed):
    model = gradhooks.DataParallel(Net().cuda(), config={"strategy": {"name": "single"}})
    side, branch = model._replica().comm.streams[0]._side, torch.cuda.Stream()

    def path(net, x):
        main = net.blocks[0](x)
        branch.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(branch):
            other = net.blocks[2](x)
            other = Delay.apply(other) if delayed == "another_producer" else other
        torch.cuda.current_stream().wait_stream(branch)
        return other + (Delay.apply(main) if delayed == "compute" else main)

    for step in range(4):

        def loop(model, rank, step=step):
            model(batch(rank, step, device="cuda"), path).square().sum().backward()

        model.zero_grad()
        expected = mean_gradients(model.module, world, loop)
        torch.cuda.synchronize()
        if delayed == "side":
            with torch.cuda.stream(side):
                torch.cuda._sleep(20 * CYCLES)
        loop(model, rank)
        for parameter in model.parameters():  # read at once, on the caller's stream
            parameter.grad = None if parameter.grad is None else parameter.grad.clone()
        assert_gradients(model.module, expected)


@pytest.mark.parametrize("delayed", ["compute", "side", "another_producer"])
def test_a_delayed_stream_does_not_change_the_sum(run_nccl, delayed):
    run_nccl(2, _race, delayed)


def _no_host_sync(rank, world, kind):
    net, inputs = nn.Sequential(mlp(), nn.BatchNorm1d(8)), batch(rank, 0, device="cuda")
    if kind == "embedding":
        net, inputs = Language(), tokens(rank, 0).cuda()
    config = {
        "watchdog": {"check_weights_every": 5},
        "codec": {"name": "int8" if kind == "codec" else "none"},
    }
    with (
        split_from_the_start(net, "tied", **config) if kind == "embedding" else nullcontext(config) as config
    ):
        model = gradhooks.DataParallel(net.cuda(), config=config)
    model(inputs).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(30):
        model.zero_grad()
        model(inputs).sum().backward()
    torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    return model.stats()["steps"]


@pytest.mark.parametrize("kind", ["buffers", "embedding", "codec"])
def test_a_step_never_synchronises_the_host(run_nccl, kind):
    assert run_nccl(2, _no_host_sync, kind) == [31, 31]


def _overlap(rank, world):
    model = gradhooks.DataParallel(Net().cuda(), config=SMALL_BUCKETS)
    records = capture_steps(model)
    for step in range(3):
        x = batch(rank, step, device="cuda")
        model(x, lambda net, x: net.blocks[2](Delay.apply(net.blocks[0](x)))).sum().backward()
    torch.cuda.synchronize()
    model.stats()
    return records[-1]["buckets"][0]["started"] < records[-1]["backward_end"]


def test_the_side_stream_starts_before_backward_ends(run_nccl):
    assert run_nccl(2, _overlap) == [True, True]


def _stuck_device(rank, world):
    model = gradhooks.DataParallel(
        mlp().cuda(), config={"watchdog": {"warn_after": "2 s", "abort_after": "6 s"}}
    )
    x = batch(rank, 0, device="cuda")
    for step in range(3):
        if (rank, step) == (1, 2):
            torch.cuda._sleep(2000 * CYCLES)
        model(x).sum().backward()
    torch.cuda.synchronize()


@pytest.mark.not_simulated("the host cannot run ahead of a busy stream")
def test_a_stuck_device_is_named_while_the_host_runs_ahead():
    with Ranks(2, gpu_env(2), once=True) as ranks:
        outcome = ranks.outcomes(_stuck_device, ignore=[1])[0]
    assert outcome.exit_code == 1 and "Missing: rank 1" in outcome.output


def _deleted_on_another_stream(rank, world):
    model = gradhooks.DataParallel(mlp().cuda())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(3):
        model(batch(rank, step, device="cuda")).sum().backward()
        optimizer.step()
    wrapper = weakref.ref(model)
    with torch.cuda.stream(torch.cuda.Stream()):
        del model, optimizer
        gc.collect()
    return wrapper() is None and torch.ones(8, device="cuda").sum().item()


def test_a_wrapper_that_is_collected_on_another_stream_reads_its_weights_with_no_race(run_nccl):
    assert run_nccl(2, _deleted_on_another_stream) == [8, 8]
