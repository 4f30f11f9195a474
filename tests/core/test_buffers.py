"""Each forward gets rank 0's buffers, as under DDP, and a rank may still run one alone."""

import time
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradhooks


class Scaled(nn.Module):
    """Its forward notes the buffer's value, and then changes that in a way of this rank's own."""

    def __init__(self, rank):
        super().__init__()
        self.weight, self.rank, self.seen = nn.Parameter(torch.ones(())), rank, []
        self.register_buffer("value", torch.zeros(()))
        self.register_buffer("mask", torch.ones(3, dtype=torch.bool))

    def forward(self, x=None):
        self.seen.append((self.value.item(), self.mask.sum().item()))
        self.value.add_(1 + 100 * self.rank)
        return self.weight * 2


def _on(ranks, change):
    return lambda net, rank: change(net, rank) if rank in ranks else None


EDITS = {
    "none": lambda net, rank: None,
    "on all ranks": _on((0, 1), lambda net, rank: net.value.fill_(10 + rank)),
    "on rank 0": _on((0,), lambda net, rank: net.mask[:1].zero_()),
    "on rank 1": _on((1,), lambda net, rank: net.value.fill_(-5)),
    "replaced on rank 0": _on((0,), lambda net, rank: setattr(net, "value", net.value + 10)),
    "through .data on rank 0": _on((0,), lambda net, rank: net.value.data.add_(10)),
    "through .data on rank 1": _on((1,), lambda net, rank: net.mask.data.zero_()),
    "resized on all ranks": _on(
        (0, 1), lambda net, rank: setattr(net, "mask", net.mask.new_ones(5) ^ bool(rank))
    ),
}


def _seen(wrap, rank, device, edit, at, forward):
    net = Scaled(rank).to(device)
    model = wrap(net)
    with model.join() if forward == "in join" else nullcontext():
        for step in range(4):
            if step == at:
                EDITS[edit](net, rank)
            if step == at and forward == "evaluation":
                with torch.no_grad():
                    model(0), model(0)
                break
            model(0).backward()
    return net.seen


def _beside_ddp(rank, world, device, forward):
    for edit in EDITS:
        for at in (0, 2):
            ours, ddps = (
                _seen(wrap, rank, device, edit, at, forward)
                for wrap in (gradhooks.DataParallel, DistributedDataParallel)
            )
            assert ours == ddps, (edit, at, ours, ddps)


@pytest.mark.parametrize("forward", ["training", "evaluation"])
def test_every_forward_sees_what_it_would_under_ddp(run_on, forward):
    run_on(2, _beside_ddp, forward)


def _in_join(rank, world, device):
    """DDP takes the highest rank's buffers there, so the oracle is its loop outside `join`."""
    for edit in EDITS:
        ours = _seen(gradhooks.DataParallel, rank, device, edit, 2, "in join")
        assert ours == _seen(DistributedDataParallel, rank, device, edit, 2, "training"), edit


def test_a_forward_inside_join_sees_rank_0s_edits_too(run_on):
    run_on(2, _in_join)


def _slow_edit(rank, world, device):
    net = Scaled(rank).to(device)
    net.register_buffer("table", torch.zeros(3 << 20, device=device))
    model = gradhooks.DataParallel(net)
    dist.all_reduce(torch.zeros(1, device=device))
    time.sleep(1 - rank)  # this stall leaves a state of rank 0's in the store, which is old by the evaluation
    model().backward()
    if rank == 0:
        time.sleep(1)
        net.table.data.fill_(2)
    with torch.no_grad():
        model()
    return net.table.mean().item()


def test_an_evaluation_waits_for_rank_0s_large_and_slow_edit(run_on):
    assert run_on(2, _slow_edit) == [2, 2]


def _evaluate_alone(rank, world, device, who, meanwhile, folder):
    net = Scaled(rank).to(device)
    model = gradhooks.DataParallel(net)
    model().backward()
    own = net.value.item()
    if rank == who:
        with torch.no_grad():
            model()
        (folder / "done").touch()
    while meanwhile == "polls a file" and not (folder / "done").exists():
        time.sleep(0.01)
    if meanwhile == "is in a collective":
        dist.all_reduce(torch.zeros(1, device=device))
    model().backward()
    return own, [value for value, _ in net.seen]


@pytest.mark.parametrize(
    ("who", "meanwhile", "seen"),
    [
        (0, "polls a file", [[0, 1, 2], [0, 2]]),
        (1, "is in a collective", [[0, 1], [0, 1, 1]]),
        (1, "trains on", [[0, 1], [0, 1, 1]]),
    ],
)
def test_a_rank_evaluates_alone_with_rank_0s_buffers(run_on, tmp_path, who, meanwhile, seen):
    assert run_on(2, _evaluate_alone, who, meanwhile, tmp_path) == [(1, seen[0]), (101, seen[1])]
