"""What the loop can see is never undone, cut loose or left behind."""

import copy

import pytest
import torch
from torch import nn

import gradhooks
from tests.core.oracle import SMALL_BUCKETS, assert_gradients, batch, mean_gradients, mlp, no_sync


def _flat_gradients(rank, world, device, accumulate):
    net = mlp().to(device)
    flat = torch.zeros(sum(p.numel() for p in net.parameters()), device=device)
    for parameter, part in zip(
        net.parameters(), flat.split([p.numel() for p in net.parameters()]), strict=True
    ):
        parameter.grad = part.view_as(parameter)
    del part
    model = gradhooks.DataParallel(net, config=SMALL_BUCKETS)
    for step in range(4):

        def loop(model, rank, step=step):
            with no_sync(model):
                for part in range(accumulate):
                    model(batch(rank, step, device=device, part=1 + part)).sum().backward()
            model(batch(rank, step, device=device)).sum().backward()

        flat.zero_()
        expected = mean_gradients(net, world, loop)
        loop(model, rank)
        assert_gradients(net, expected)
        torch.testing.assert_close(flat, torch.cat([mean.view(-1) for mean in expected]))


@pytest.mark.parametrize("accumulate", [0, 2])
def test_gradients_in_the_users_flat_buffer_get_the_mean(run_on, accumulate):
    run_on(2, _flat_gradients, accumulate)


def _held(rank, world, device, take):
    net = nn.Linear(1, 1).to(device)
    model, x = gradhooks.DataParallel(net), torch.tensor([1.0 + 2 * rank], device=device)
    with model.no_sync():
        model(x).backward()
    held, seen = take(net.weight.grad), []
    for _ in range(3):
        model(x).backward()
        seen.append(held.item())
    del held
    model(x).backward()
    storages = {parameter.grad.untyped_storage().data_ptr() for parameter in net.parameters()}
    return seen, net.weight.grad.item(), len(storages)


def _itself(grad):
    return grad


@pytest.mark.parametrize("take", [_itself, torch.detach])
def test_a_held_gradient_goes_on_accumulating_and_moves_in_once_it_is_let_go(run_on, take):
    assert run_on(2, _held, take) == [([4, 6, 8], 10, 1)] * 2


def _placed_and_failing(rank, world, device):
    net = mlp().to(device)
    placed = net[4].bias.grad = torch.zeros(8, device=device)
    model = gradhooks.DataParallel(net, config=SMALL_BUCKETS)
    with net[0].weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        model(batch(rank, 0, device=device)).sum().backward()
    output = model(batch(rank, 0, device=device))
    model.zero_grad(set_to_none=False)
    output.sum().backward()
    return net[4].bias.grad is placed, placed.tolist()


def test_a_placed_gradient_outlives_a_backward_that_raises(run_on):
    assert run_on(2, _placed_and_failing) == [(True, [4] * 8)] * 2


def _after_join(rank, world, device, set_to_none):
    net = nn.Linear(1, 1, bias=False).to(device)
    model, firsts = gradhooks.DataParallel(net), []
    for _ in range(3):
        with model.join():
            for step in range(2 + 2 * rank):
                model(torch.ones(1, device=device)).backward()
                firsts += [net.weight.grad.item()] * (step == 0)
                model.zero_grad(set_to_none)
        assert (net.weight.grad is None) == set_to_none
    return firsts


@pytest.mark.parametrize("set_to_none", [True, False])
def test_join_leaves_the_gradients_as_the_loop_left_them(run_on, set_to_none):
    assert run_on(2, _after_join, set_to_none) == [[1, 1, 1]] * 2


class Scaled(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.weight, self.use = nn.Parameter(torch.ones(1)), use
        self.register_buffer("scale", torch.ones(1))

    def forward(self, x):
        self.scale = x.clone()
        return self.weight * self.use(self.scale)


def _saved_buffer(rank, world, device, use):
    model, x = gradhooks.DataParallel(Scaled(use).to(device)), torch.tensor([1.0 + 2 * rank], device=device)
    seen = []
    for _ in range(3):
        model.zero_grad()
        (model(x) + model(x) + model(x)).backward()
        seen.append(model.module.weight.grad.item())
    return seen


@pytest.mark.parametrize("use", [_itself, torch.squeeze, torch.detach])
def test_a_later_forward_does_not_rewrite_a_buffer_that_a_graph_has_saved(run_on, use):
    assert run_on(2, _saved_buffer, use) == [[6, 6, 6]] * 2


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False).eval()

    def forward(self, x, teacher=False):
        return (self.teacher if teacher else self.student)(x)


def _teacher(rank, world, device):
    net = Pair().to(device)
    model, bank, seen = gradhooks.DataParallel(net), torch.zeros(4, 8, device=device), []
    for step in range(4):
        x = batch(rank, step, device=device)
        keys = model(x, teacher=True)
        seen.append(net.teacher[1].running_mean[0].item())
        (model(x) @ torch.cat([keys, bank]).T).logsumexp(1).mean().backward()
        net.teacher[1].running_mean.data.add_(1)
        bank = keys
    return seen


def test_a_frozen_teachers_outputs_can_be_kept_and_its_buffers_updated(run_on):
    assert run_on(2, _teacher) == [[0, 1, 2, 3]] * 2
