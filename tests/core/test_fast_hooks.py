"""In a steady pass most hooks run no Python. Whatever breaks the routine, the mean still comes."""

import gc
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradhooks
from gradhooks.reducer.launch_queue import LaunchQueue
from gradhooks.reducer.readiness import Readiness
from tests.core.oracle import Net, assert_gradients, batch, mean_gradients, no_sync

CONFIG = {"strategy": {"name": "groups", "groups": [["blocks.2", "blocks.3"], ["blocks.0", "blocks.1"]]}}
STEADY = 10  # steps, the last of which is past the profile


@contextmanager
def counting_full_hooks():
    calls, arrive = [], Readiness._arrive

    def counted(self, number, parameter):
        calls.append(number)
        arrive(self, number, parameter)

    with mock.patch.object(Readiness, "_arrive", counted):
        yield calls


def usual(model, x):
    model(x).square().sum().backward()


def check(model, rank, world, device, loop):
    model.zero_grad()
    inputs = [batch(r, 0, device=device) for r in range(world)]
    expected = mean_gradients(model.module, world, lambda plain, r: loop(plain, inputs[r]))
    loop(model, inputs[rank])
    assert_gradients(model.module, expected)


def steady(rank, world, device, loop=usual):
    model = gradhooks.DataParallel(Net().to(device), config=CONFIG)
    for _ in range(STEADY):
        model.zero_grad()
        loop(model, batch(rank, 0, device=device))
    return model


def _in_parts(model, x):
    def path(net, x):
        x = checkpoint(net.blocks[3], net.blocks[3](net.blocks[0](x)), use_reentrant=True)
        return net.blocks[2](net.blocks[1](x))

    model(x, path).sum().backward()


def _accumulated(model, x):
    with no_sync(model):
        usual(model, 2 * x)
    usual(model, x)


def _one_parameter(model, x):
    (getattr(model, "module", model).blocks[2][4].bias * x[0]).sum().backward()


CHANGES = [
    lambda model, x: model(x, (3, 2, 1, 0)).sum().backward(),
    lambda model, x: model(x, (1, 2)).sum().backward(),
    _in_parts,
    _accumulated,
    _one_parameter,
]


def _change_of_routine(rank, world, device):
    for change in CHANGES:
        with counting_full_hooks() as calls:
            model = steady(rank, world, device)
            calls.clear()
            check(model, rank, world, device, usual)
            batches = sum(len(bucket.batches) for bucket in model._replica().reducer.queue)
            assert len(calls) <= batches < 16  # of the 16 parameters that are used
            for loop in (change, change, change, change, usual, usual):
                check(model, rank, world, device, loop)


def test_a_change_of_routine_gives_the_mean(run_on):
    run_on(2, _change_of_routine)


def _overlap(rank, world, device):
    sent = []

    def path(net, x):
        x = net.blocks[1](net.blocks[0](x))
        x.register_hook(lambda _: sent.append(launch.call_count))
        return net.blocks[3](net.blocks[2](x))

    def loop(model, x):
        launch.reset_mock()
        model(x, path).sum().backward()

    with mock.patch.object(
        LaunchQueue, "start_grad_sync", autospec=True, side_effect=LaunchQueue.start_grad_sync
    ) as launch:
        model = steady(rank, world, device, loop)
        for _ in range(3):
            loop(model, batch(rank, 0, device=device))
    return sent[STEADY - 2 :]


def test_a_bucket_leaves_as_early_as_with_full_hooks(run_on):
    for sent in run_on(2, _overlap):
        assert len(set(sent)) == 1 and sent[0] > 0


def _new_nodes_on_another_stream(rank, world):
    other = torch.cuda.Stream()

    def path(net, x):
        x = net.blocks[2](net.blocks[1](net.blocks[0](x)))
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            bias = net.blocks[3].bias * 2
        torch.cuda.current_stream().wait_stream(other)
        return x @ net.blocks[3].weight + bias

    for cast in (False, True):
        model = steady(rank, world, "cuda")
        if cast:
            model.module.blocks[3].double().float()
        torch.cuda.synchronize()
        for _ in range(4):
            check(model, rank, world, "cuda", lambda model, x: model(x, path).sum().backward())
            torch.cuda.synchronize()


@pytest.mark.gpu
def test_a_gradient_that_moves_to_another_stream_is_waited_for(run_nccl):
    run_nccl(2, _new_nodes_on_another_stream)


def _deleted(rank, world):
    gc.disable()
    try:
        model = steady(rank, world, "cpu")
        parameter = weakref.ref(model.module.scale)
        del model
        return parameter() is None
    finally:
        gc.enable()


def test_the_hooks_keep_no_parameter_alive(run):
    assert run(2, _deleted) == [True, True]
