import os
import random
import time
import warnings

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradhooks import fx

X = torch.arange(4)
PATIENT = 60  # seconds, so that a loaded machine gives the same answers


class Shuffled(nn.Module):
    """Declares its layers in another order than it uses them."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 4, bias=False)
        self.second = nn.Linear(4, 4)
        self.scale = nn.Parameter(torch.ones(4))
        self.first = nn.Linear(4, 4)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.embed = nn.Embedding(4, 4)
        self.embed.weight = self.head.weight

    def forward(self, x, extra=None):
        assert extra is None
        return self.head(self.second(self.frozen(self.first(self.embed(x))) * self.scale))


def measured_order(net):
    order = []
    for name, parameter in net.named_parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda _, name=name: order.append(name))
    net(X).sum().backward()
    return order


@pytest.mark.parametrize(
    "prepare",
    [
        lambda net: net,
        lambda net: torch.compile(net, backend="eager"),
        lambda net: torch.export.export(net, (X,)).module(),
    ],
    ids=["plain", "compiled", "exported"],
)
def test_the_prediction_is_the_order_that_backward_takes(prepare):
    net = prepare(Shuffled())
    assert fx.predict_order(net, PATIENT) == measured_order(net)


class Does(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.late, self.early, self.action = nn.Linear(4, 4), nn.Linear(4, 4), action

    def forward(self, x):
        self.action(self, x)
        return self.late(self.early(x))


ORDER = ["late.bias", "late.weight", "early.bias", "early.weight"]


def branch(net, x):
    if x.sum() > 0:
        return


def test_unused_parameters_come_last():
    net = Does(lambda net, x: net.idle(x))
    net.idle = nn.Linear(4, 4, bias=False)
    assert fx.predict_order(net, PATIENT) == [*ORDER, "idle.weight"]


def test_an_untraceable_submodule_is_one_op():
    net = Does(lambda net, x: None)
    net.early = Does(branch)
    order = fx.predict_order(net, PATIENT)
    assert order[:2] == ORDER[:2]
    assert sorted(order[2:]) == sorted(f"early.{name}" for name in ORDER)


def test_tracing_leaves_no_trace(capfd, recwarn, tmp_path):
    calls = []
    with open(tmp_path / "log", "w") as log:

        def meddle(net, x):
            net.cache = x
            net.count += 1
            calls.append(torch.rand(1).item() + random.random())
            print("noise", flush=True)
            print("noise", file=log, flush=True)
            warnings.warn("noise", stacklevel=1)

        net = Does(meddle)
        net.register_buffer("count", torch.zeros(1).share_memory_())
        states, attributes = (torch.get_rng_state(), random.getstate()), set(vars(net))
        assert fx.predict_order(net, PATIENT) == ORDER
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    assert (set(vars(net)), net.count.item(), calls) == (attributes, 0, [])
    assert (*capfd.readouterr(), (tmp_path / "log").read_text(), len(recwarn)) == ("", "", "", 0)


def test_tracing_writes_no_file(tmp_path):
    (path := tmp_path / "kept").write_text("before")
    assert fx.predict_order(Does(lambda net, x: path.write_text("after")), PATIENT) is None
    assert path.read_text() == "before"


@pytest.mark.parametrize("action", [branch, lambda net, x: os._exit(1), lambda net, x: time.sleep(1000)])
def test_a_forward_that_branches_dies_or_hangs_gives_none(action, capfd):
    children = set(psutil.Process().children())
    assert fx.predict_order(Does(action), seconds=0.3) is None
    assert set(psutil.Process().children()) <= children
    assert capfd.readouterr() == ("", "")


def predict_on_one_rank(rank, world):
    net = Does(lambda net, x: dist.all_reduce(torch.ones(1)))
    order = fx.predict_order(net, seconds=1000) if rank == 0 else None
    dist.all_reduce(total := torch.tensor([10.0]))
    return order, total.item()


def test_a_collective_in_forward_reaches_no_peer(run):
    assert run(2, predict_on_one_rank) == [(None, 20), (None, 20)]
