"""Gradients of unusual types and layouts, and gradients that the user holds on to."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradhooks
from tests.core.oracle import (
    SMALL_BUCKETS,
    WIDE,
    allowing_tcp,
    assert_gradients,
    batch,
    mean_gradients,
    mlp,
    seeded,
    train_against_oracle,
    transports,
)

TRANSPORTS = pytest.mark.parametrize(
    ("device", "transport"),
    [*(("cpu", name) for name in transports("cpu")), pytest.param("cuda", "auto", marks=pytest.mark.gpu)],
)


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.values = nn.ParameterList(
            [
                torch.randn(5, dtype=torch.float64),
                torch.randn(5, dtype=torch.float16),
                torch.randn(200, 200, dtype=torch.bfloat16),
                torch.randn(3, 2, dtype=torch.complex64),
                torch.randn(100, 100, dtype=torch.complex128),
                torch.randn(0, 4),
                torch.randn(0, dtype=torch.float16),
                torch.randn(()),
                torch.randn(4, 6).T,
                torch.randn(WIDE, WIDE).T,
                torch.randn(6, 8)[::2, 1:4],
            ]
        )

    def forward(self, factor):
        return sum((value * factor).abs().square().sum().double() for value in self.values)


def _assorted(rank, world, device, transport):
    def step(model, rank, step, device):
        model(0.5 * (1 + rank)).backward()

    train_against_oracle(rank, world, device, step, Assorted, {"transport": transport}, atol=0.02, rtol=0.02)


@TRANSPORTS
@pytest.mark.parametrize("world", [2, 3])
def test_mixed_complex_empty_and_strided_parameters(run_on, world, transport):
    run_on(world, _assorted, transport)


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Embedding(30, 8, sparse=True), nn.Embedding(30, 8, sparse=True)
        self.bag, self.never = nn.EmbeddingBag(30, 8, sparse=True), nn.Embedding(3, 8, sparse=True)
        self.plain = nn.Parameter(torch.randn(30, 8))
        self.head = nn.Linear(8, 8)

    def forward(self, ids, use_bag, tie):
        x = self.first(ids) + self.second(ids) + F.embedding(ids, self.plain, sparse=True)
        x = x + self.bag(ids[None]) if use_bag else x
        return self.head(x) @ self.second.weight.T if tie else self.head(x)


def _sparse(rank, world, device, transport):
    def step(model, rank, step, device):
        for part in range(1 + step % 2):
            ids = torch.randint(30, (3 + rank,), generator=seeded(rank, step, part)).to(device)
            model(ids, use_bag=rank == 1, tie=rank == 0 and step == 3).square().mean().backward()

    model = train_against_oracle(rank, world, device, step, Tables, {"transport": transport}, steps=6)
    model.zero_grad()
    step(model, rank, 0, device)
    net = model.module
    assert all(p.grad.is_sparse for p in (net.first.weight, net.bag.weight, net.plain))
    torch.optim.SparseAdam([net.first.weight]).step()


@TRANSPORTS
def test_sparse_gradients_stay_sparse(run_on, transport):
    run_on(3, _sparse, transport)


def _near_overflow(rank, world, device, size):
    net = nn.ParameterList([torch.zeros(size, dtype=torch.float16, device=device)])
    model = gradhooks.DataParallel(net)
    (model.module[0].float() * 60000).sum().backward()
    assert net[0].grad.sub(60000).abs().max() <= 64


@pytest.mark.parametrize("size", [4, 40000])
def test_fp16_near_overflow(run_on, size):
    run_on(3, _near_overflow, size)


def _grad_scaler(rank, world, device):
    model = gradhooks.DataParallel(mlp().to(device))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device, init_scale=4.0)
    moved = []
    for step in range(3):
        before = model.module[0].weight.clone()
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            value = model(batch(rank, step, device=device)).square().mean()
        scaler.scale(value * (float("inf") if (rank, step) == (1, 1) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(before, model.module[0].weight))
    model.check_weights()
    return moved, scaler.get_scale()


def test_an_inf_on_one_rank_makes_all_skip(run_on):
    assert run_on(2, _grad_scaler) == [([True, False, True], 2.0)] * 2


def _autocast(rank, world, device):
    def step(model, rank, step, device):
        with torch.autocast(device, torch.bfloat16):
            value = model(batch(rank, step, device=device)).square().mean()
        value.backward()

    train_against_oracle(rank, world, device, step, mlp)


def test_autocast(run_on):
    run_on(2, _autocast)


def _channels_last(rank, world, device):
    def make():
        return nn.Sequential(nn.Conv2d(3, 48, 3), nn.Conv2d(48, 48, 3)).to(memory_format=torch.channels_last)

    def step(model, rank, step, device):
        model(torch.randn(2, 3, 6, 6, generator=seeded(rank, step)).to(device)).square().mean().backward()

    model = train_against_oracle(rank, world, device, step, make, atol=1e-4, rtol=1e-3)
    step(model, rank, 0, device)
    assert all(p.grad.stride() == p.stride() for p in model.parameters())  # fused optimizers assume it


def test_channels_last(run_on):
    run_on(2, _channels_last)


KEEPERS = {
    "itself": lambda grad: grad,
    "detached": lambda grad: grad.detach(),
    "flattened": lambda grad: grad.view(-1),
    "a_slice": lambda grad: grad[:1],
    "another_tensors_grad": lambda grad: _as_grad_of_another(grad),
}


def _as_grad_of_another(grad):
    holder = torch.zeros_like(grad, requires_grad=True)
    holder.grad = grad
    return holder


def _kept(rank, world, device, transport, keeper):
    with allowing_tcp(SMALL_BUCKETS | {"transport": transport}) as config:
        model = gradhooks.DataParallel(mlp().to(device), config=config)
    kept = []
    for step in range(5):
        model.zero_grad()

        def loop(model, rank, step=step):
            model(batch(rank, step, device=device)).sum().backward()

        expected = mean_gradients(model.module, world, loop)
        loop(model, rank)
        assert_gradients(model.module, expected)
        if rank == step % 2:  # ranks need not agree on what they keep
            kept += [(KEEPERS[keeper](p.grad), p.grad.clone()) for p in model.parameters()]
        for held, original in kept:
            values = (held.grad if held.requires_grad else held).flatten()
            assert torch.equal(values, original.flatten()[: len(values)])


@TRANSPORTS
@pytest.mark.parametrize("keeper", KEEPERS)
def test_gradients_kept_past_zero_grad_are_not_overwritten(run_on, transport, keeper):
    run_on(2, _kept, transport, keeper)


def _rebound(rank, world, device):
    def step(model, rank, step, device):
        model(batch(rank, step, device=device)).sum().backward()

    def clip_through_data(net, step):
        for parameter in net.parameters():
            if parameter.grad is not None:
                parameter.grad.detach_()
                parameter.grad.data = parameter.grad.data + 1

    train_against_oracle(rank, world, device, step, mlp, steps=6, change=clip_through_data)


def test_a_gradient_whose_data_was_replaced(run_on):
    run_on(2, _rebound)
