"""Each forward gets rank 0's buffers, for one round and one broadcast a step."""

from unittest import mock

import pytest
import torch
from torch import nn

import gradhooks
from gradhooks.comm.stream import Channel


class Scaled(nn.Module):
    """Its forward notes the buffer's value, and then changes that in a way of this rank's own."""

    def __init__(self, rank):
        super().__init__()
        self.weight, self.rank, self.seen = nn.Parameter(torch.ones(())), rank, []
        self.register_buffer("value", torch.zeros(()))

    def forward(self):
        self.seen.append(self.value.item())
        self.value.add_(1 + 100 * self.rank)
        return self.weight * 2


def _train(rank, world, device, edit, steps=6):
    """What each forward saw, and the rounds and broadcasts of the last step."""
    net = Scaled(rank).to(device)
    model = gradhooks.DataParallel(net, config={"strategy": "single"})
    traffic = model._replica().comm.traffic
    for step in range(steps):
        edit(net, rank, step)
        with mock.patch.object(Channel, "submit", autospec=True, side_effect=Channel.submit) as submit:
            rounds = traffic.rounds
            model().backward()
        torch.get_device_module(device).synchronize()
    return net.seen, traffic.rounds - rounds, sum("buffers" in call.args[2] for call in submit.call_args_list)


def untouched(net, rank, step):
    pass


def on_all_ranks_once(net, rank, step):
    if step == 3:
        net.value.fill_(10 + rank)


def on_rank_0_before_the_first_step(net, rank, step):
    if (rank, step) == (0, 0):
        net.value.fill_(10)


def on_rank_0_always(net, rank, step):
    if rank == 0:
        net.value = net.value + 10


def on_rank_1_once(net, rank, step):
    if (rank, step) == (1, 3):
        net.value.fill_(-5)


@pytest.mark.parametrize(
    ("edit", "seen", "rounds"),
    [
        (untouched, [0, 1, 2, 3, 4, 5], 1),
        (on_all_ranks_once, [0, 1, 2, 10, 11, 12], 1),
        (on_rank_0_before_the_first_step, [10, 11, 12, 13, 14, 15], 1),
        (on_rank_0_always, [10, 21, 32, 43, 54, 65], 2),
    ],
)
def test_every_forward_sees_what_it_would_under_ddp(run_on, edit, seen, rounds):
    assert run_on(2, _train, edit) == [(seen, rounds, rounds)] * 2


def on_rank_0_later(net, rank, step):
    if rank == 0 and step >= 3:
        net.value.add_(10)


def _warned(rank, world, device, edit):
    with mock.patch("gradhooks.reducer.buffers.report") as report:
        return _train(rank, world, device, edit)[0], report.call_count


def test_a_change_on_rank_0_alone_is_late_once_and_says_so(run_on):
    assert run_on(2, _warned, on_rank_0_later) == [([0, 1, 2, 13, 24, 35], 1), ([0, 1, 2, 3, 24, 35], 0)]


def test_a_change_on_another_rank_alone_lasts_one_forward(run_on):
    assert run_on(2, _warned, on_rank_1_once) == [([0, 1, 2, 3, 4, 5], 0), ([0, 1, 2, -5, 4, 5], 0)]


def through_data(net, rank, step):
    if step >= 2:
        net.value.data.fill_(10 * step + rank)


def test_a_change_through_data_is_never_undone(run_on):
    (roots, warnings), (others, _) = run_on(2, _warned, through_data)
    assert (roots, warnings) == ([0, 1, 20, 30, 40, 50], 1)
    assert others[:3] == [0, 1, 21] and others[4:] == [40, 50]


def _evaluate(rank, world, device):
    model = gradhooks.DataParallel(Scaled(rank).to(device))
    model().backward()
    own = model.module.value.item()
    with torch.no_grad():
        model()
    return own, model.module.seen[-1]


def test_a_rank_keeps_its_own_values_until_its_next_forward(run_on):
    assert run_on(2, _evaluate) == [(1, 1), (101, 1)]
