"""`optimizer.master_weights` and `reduce_dtype`: float32 where 16 bits would lose the update or the sum."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import gradhooks
from tests.optim.support import assert_same, state_bytes


class Linear(nn.Module):
    """Its gradient is its input, exactly."""

    def __init__(self, device, dtype=torch.bfloat16):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(30, 4, dtype=dtype, device=device))
        self.bias = nn.Parameter(torch.ones(30, 4, device=device))

    def forward(self, x):
        return (self.weight * x.to(self.weight.dtype)).sum() + (self.bias * x).sum()


def inputs(step, rank, device):
    values = torch.randn(30, 4, generator=torch.Generator().manual_seed(10 * step + rank))
    return (values.bfloat16().float() + 0).to(device)


def make(parameters, **options):
    return torch.optim.AdamW(parameters, lr=1e-4, **options)


def train(model, optimizer, oracle, steps, rank, world, device):
    """The oracle is a float32 model and its optimizer, given the exact mean."""
    for step in steps:
        optimizer.zero_grad()
        model(inputs(step, rank, device)).backward()
        optimizer.step()
        for parameter in oracle[0].parameters():
            parameter.grad = sum(inputs(step, each, device) for each in range(world)) / world
        oracle[1].step()


def masters(rank, world, device, keys, folder):
    config = {"optimizer": {"master_weights": True, **keys}, "reduce_dtype": "float32"}
    net, wide = Linear(device), Linear(device, torch.float32)
    model = gradhooks.DataParallel(net, config=config)
    optimizer, oracle = make(net.parameters(), fused=True), (wide, make(wide.parameters()))

    def check():
        state = copy.deepcopy(optimizer.state_dict()["state"])
        assert_same(state[0].pop("master_weight"), wide.weight.detach(), 1e-6)
        assert_same(state, oracle[1].state_dict()["state"], 1e-5)
        assert_same(net.weight.float(), wide.weight, 2**-8)
        model.check_weights()

    train(model, optimizer, oracle, range(5), rank, world, device)
    check()
    assert state_bytes(optimizer) <= 120 * (12 + 8) * (1.1 / world if keys else 1)

    saved, optimizer = optimizer.state_dict(), make(net.parameters())
    optimizer.load_state_dict(copy.deepcopy(saved))
    make(Linear(device).parameters()).load_state_dict(saved)
    dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder)
    optimizer = make(net.parameters())
    optimizer.zero_grad()
    state = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, state["optimizer"])
    train(model, optimizer, oracle, range(5, 8), rank, world, device)
    check()

    for each in (net, wide):  # as pruning does, and with no trace in the version counter
        each.weight.data[::2] = 0
    train(model, optimizer, oracle, range(8, 10), rank, world, device)
    check()


@pytest.mark.parametrize(
    ("world", "keys"), [(2, {}), (2, {"shard": True}), (3, {"shard": True, "overlap": True})], ids=str
)
def test_masters_follow_a_float32_run_through_checkpoints_and_edits(run_on, tmp_path, world, keys):
    run_on(world, masters, keys, tmp_path)


def small_updates(rank, world, device, config):
    model = gradhooks.DataParallel(Linear(device), config=config)
    optimizer = torch.optim.SGD(model.parameters(), lr=2**-11)
    for _ in range(32):
        optimizer.zero_grad()
        model(torch.ones(30, 4, device=device)).backward()
        optimizer.step()
    return model.module.weight.float().unique().tolist()


def test_updates_below_half_a_unit_add_up_only_with_masters(run_on):
    assert run_on(2, small_updates, {}) == [[1]] * 2
    assert (
        run_on(2, small_updates, {"optimizer": {"master_weights": True, "shard": True}}) == [[1 - 2**-6]] * 2
    )


def accumulates(rank, world, device, dtype, shard):
    net = Linear(device, dtype)
    model = gradhooks.DataParallel(net, config={"reduce_dtype": "fp32", "optimizer": {"shard": shard}})
    optimizer, values = torch.optim.Adam(net.parameters(), lr=0.25), [4096.0] + [0.25 * (rank + 1)] * 8
    for _ in range(3):
        optimizer.zero_grad()
        for number, value in enumerate(values):
            with model.no_sync() if number < 6 else nullcontext():
                model(torch.full((30, 4), value, device=device)).backward()
        optimizer.step()
        assert net.weight.grad.dtype == torch.float32
        assert_same(net.weight.grad, torch.full((30, 4), 4096.0 + world + 1), 1e-6)
    if dtype == torch.bfloat16:
        assert_same(net.weight.float(), torch.full((30, 4), 0.25), 0.02)
    assert optimizer.state_dict()["state"][0]["exp_avg"].dtype == dtype
    del model
    assert net.weight.grad.dtype == dtype
    net.double()(torch.ones(30, 4, device=device)).backward()
    assert net.weight.grad.dtype == torch.float64


@pytest.mark.parametrize(
    ("dtype", "shard"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, False)]
)
def test_gradients_are_accumulated_and_summed_in_float32_for_any_optimizer(run_on, dtype, shard):
    run_on(3, accumulates, dtype, shard)


def closure(rank, world, device):
    torch.manual_seed(0)
    net = nn.Linear(4, 1, bias=False).to(device, torch.bfloat16)
    model = gradhooks.DataParallel(net, config={"reduce_dtype": "float32"})
    optimizer, seen = torch.optim.LBFGS(net.parameters(), max_iter=3), []

    def evaluate():
        optimizer.zero_grad()
        loss = (model(torch.eye(4, device=device, dtype=torch.bfloat16)) - 1).square().mean()
        loss.backward()
        seen.append(net.weight.grad.dtype)
        return loss.detach()

    optimizer.step(evaluate)
    assert set(seen) == {torch.float32} and len(seen) > 1
    assert_same(net.weight.float(), torch.ones(1, 4), 0.05)


def test_an_optimizer_that_runs_backward_itself(run_on):
    run_on(2, closure)


def scaled(rank, world, device):
    config = {"optimizer": {"master_weights": True, "shard": True}, "reduce_dtype": "float32"}
    model = gradhooks.DataParallel(Linear(device, torch.float16), config=config)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.125), torch.amp.GradScaler(device, 2.0**16)
    for _ in range(3):  # the first overflows
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(30, 4, device=device))).backward()
        scaler.step(optimizer)
        scaler.update()
    return model.module.weight.unique().tolist()


def test_float16_weights_train_under_a_grad_scaler(run_on):
    assert run_on(2, scaled) == [[0.75]] * 2
