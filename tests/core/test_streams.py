"""The CUDA path, run on CPU against stand-ins that defer work. Removing any one wait must break it."""

import ast
import copy
import inspect
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

import gradhooks
from gradhooks.session.control import Control
from gradhooks.session.routes import Routes
from gradhooks.transport import stream_lane
from gradhooks.transport.lane import Route
from tests.core.fake_cuda import Device, QueuedTransport
from tests.core.oracle import WIDE, batch, capture_steps, descend, mean_gradients
from tests.ranks import Ranks

STEPS = 12  # past the profiled steps and a new plan


class Branches(nn.Module):
    """Like autograd on CUDA, it runs one branch's backward on that branch's own stream."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2000, WIDE)
        self.first, self.left, self.right = nn.Linear(8, WIDE), nn.Linear(WIDE, WIDE), nn.Linear(WIDE, 4)
        self.shared, self.unused = nn.Linear(WIDE, WIDE), nn.Linear(2, 2)

    def forward(self, x, ids, cuda=None, other=None):
        main = self.shared(self.first(x) + self.table(ids)).tanh() @ self.table.weight.T
        hidden = torch.cat([x] * (WIDE // 8), 1)
        branch = self.right(self.left(hidden).tanh())
        if cuda is not None and branch.requires_grad:

            def enter(_):
                other.wait_stream(cuda.default)
                cuda.set_stream(other)

            branch.register_hook(enter)
            main.register_hook(lambda _: cuda.set_stream(cuda.default))
        return main, branch


def _loss(model, x, ids, *streams):
    main, branch = model(x, ids, *streams)
    return main.square().mean() + branch.square().mean()


def _train(rank, world, seed, dropped, strategy):
    """Whether training ends with the oracle's weights, if the wait on line `dropped` does nothing."""

    def ignore_wait(stream):
        frame = sys._getframe(2)
        while frame.f_code.co_name.startswith("wait_"):
            frame = frame.f_back
        return (frame.f_code.co_filename, frame.f_lineno) == (stream_lane.__file__, dropped)

    cuda = Device(seed, ignore_wait)
    other, recorded = cuda.Stream(), []

    def open_route(routes, device, name):
        transport = QueuedTransport(routes._gloo(f"{name}-{seed}", range(world)), cuda)
        return Route(stream_lane.StreamLane(device, cuda), [transport])

    def on_the_host(method):
        def call(*args, **kwargs):
            with _disable_current_modes():
                return method(*args, **kwargs)

        return call

    torch.manual_seed(0)
    net = Branches()
    oracle = copy.deepcopy(net)
    data = [[(batch(r, step), torch.arange(4) + r + step) for step in range(STEPS)] for r in range(world)]
    for step in range(STEPS):
        means = mean_gradients(
            oracle, world, lambda plain, r, step=step: _loss(plain, *data[r][step]).backward()
        )
        for parameter, mean in zip(oracle.parameters(), means, strict=True):
            parameter.grad = mean
        descend(oracle)
        oracle.zero_grad()
    with (
        mock.patch.object(Routes, "_open", open_route),
        mock.patch.object(Control, "_enter", on_the_host(Control._enter)),
        mock.patch.object(Control, "_finish", on_the_host(Control._finish)),
        mock.patch.object(
            torch.Tensor, "record_stream", lambda _, stream: recorded.append(stream), create=True
        ),
    ):
        config = {"transport": "collective", "strategy": strategy}
        group = torch.distributed.new_group()
        model = gradhooks.DataParallel(net, process_group=group, init_sync=False, config=config)
        records = capture_steps(model)
        for steps in (range(6), range(6, 8), range(8, STEPS)):  # the host runs this far ahead
            with cuda:
                for step in steps:
                    net.zero_grad(set_to_none=step % 3 > 0)
                    _loss(model, *data[rank][step], cuda, other).backward()
                    descend(net)
            cuda.synchronize()
        model.stats()
    assert cuda.host_reads == 0 and len(records) == STEPS
    assert cuda.default in recorded  # a gradient from the other stream was kept from reuse
    pairs = zip(net.parameters(), oracle.parameters(), strict=True)
    return all(torch.allclose(ours, theirs, atol=1e-5) for ours, theirs in pairs)


def _waits():
    calls = [
        node for node in ast.walk(ast.parse(inspect.getsource(stream_lane))) if isinstance(node, ast.Call)
    ]
    return [call.lineno for call in calls if getattr(call.func, "attr", "").startswith("wait_")]


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as ranks:
        yield ranks


@pytest.mark.parametrize("strategy", [{"name": "auto"}, {"name": "single"}, {"name": "per_parameter"}])
def test_any_order_that_the_waits_allow_gives_the_mean(ranks, strategy):
    for seed in range(2):
        assert ranks.run(_train, seed, None, strategy) == [True, True]


@pytest.mark.parametrize("line", _waits())
def test_each_wait_is_needed(ranks, line):
    assert not all(all(ranks.run(_train, seed, line, {"name": "single"})) for seed in range(6))


def test_every_wait_is_in_the_stream_lane():
    package = Path(gradhooks.__file__).parent
    cores = [
        path
        for part in ("reducer", "session", "parallel", "transport")
        for path in (package / part).glob("*.py")
    ]
    waiting = [
        path.name
        for path in [*cores, *package.glob("*.py")]
        if ".wait_stream(" in path.read_text() or ".wait_event(" in path.read_text()
    ]
    assert waiting == ["stream_lane.py"] and len(_waits()) == 3
