"""The weight check sees every real difference, and ends no job whose replicas agree."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import gradhooks
from gradhooks.health.checksum import checksums
from tests.core.oracle import batch, mlp, seeded

OFTEN = {"watchdog": {"check_weights_every": 3}}
CHANGES = {
    "doubled": lambda w: w * 2,
    "negated": lambda w: -w,
    "rows reversed": lambda w: w.flip(0),
    "columns rolled": lambda w: w.roll(1, 1),
    "transposed": lambda w: w.T.contiguous(),
    "one NaN": lambda w: w.index_fill(0, torch.tensor([3], device=w.device), torch.nan),
}


def _changed(rank, world, device, dtype):
    net = nn.Linear(64, 64).to(device, dtype)
    model = gradhooks.DataParallel(net)
    first = net.weight.detach().clone()
    for change in CHANGES.values():
        net.weight.data.copy_(change(first) if rank == 0 else first)
        with pytest.raises(gradhooks.DriftError, match="'weight' on rank 0 is not what it is on rank 1"):
            model.check_weights()
    net.weight.data.copy_(CHANGES["one NaN"](first))
    model.check_weights()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_any_change_of_sign_scale_or_order_is_found(run_on, dtype):
    run_on(3, _changed, dtype)


def test_a_checksum_depends_on_the_place_of_each_value_in_a_large_weight():
    weight = torch.randint(2, (2, 2048 * 2048), generator=seeded(0)) * 2.0 - 1
    others = [weight, -weight, weight.flip(0), weight.flip(1), weight.roll(2048, 1), weight.roll(1)]
    assert len({checksums({"w": each})[1].item() for each in others}) == len(others)


def _train(model, rank, device, steps, optimizer):
    for step in range(steps):
        optimizer.zero_grad()
        model(batch(rank, step, device=device)).square().mean().backward()
        optimizer.step()
        torch.get_device_module(device).synchronize()


def _rounding(rank, world, device):
    model = gradhooks.DataParallel(mlp().to(device), config=OFTEN)
    weight = model.module[2].weight.data
    if rank:
        weight.copy_(weight.nextafter(weight + 1))
    with mock.patch("gradhooks.health.drift.report") as report:
        _train(model, rank, device, 30, torch.optim.SGD(model.parameters(), 0.01))
        warnings = [call.args[1] for call in report.call_args_list]
        model.check_weights()
        assert report.call_count == len(warnings)
    return warnings


def test_a_difference_of_rounding_size_warns_once(run_on):
    [warning], others = run_on(2, _rounding)
    assert "by rounding" in warning and "'2.weight' on rank 1" in warning and not others


def _sharpness_aware(rank, world, device, drifts):
    model = gradhooks.DataParallel(mlp().to(device), config=OFTEN)
    optimizer, weight = torch.optim.SGD(model.parameters(), 0.01), model.module[2].weight
    for step in range(30):
        with model.no_sync():
            model(batch(rank, step, device=device)).square().mean().backward()
        before = weight.detach().clone()
        weight.data.add_(0.05 * weight.grad / weight.grad.norm())
        optimizer.zero_grad()
        try:
            model(batch(rank, step, device=device)).square().mean().backward()
        except gradhooks.DriftError:
            return "drift"
        if not drifts:
            weight.data.copy_(before)
        optimizer.step()
        optimizer.zero_grad()
        torch.get_device_module(device).synchronize()


def test_the_check_looks_after_the_optimizers_step(run_on):
    assert run_on(2, _sharpness_aware, False) == [None, None]
    assert run_on(2, _sharpness_aware, True) == ["drift", "drift"]


def _sharpness_aware_in_parts(rank, world, device):
    model = gradhooks.DataParallel(mlp().to(device), config=OFTEN)
    optimizer, weight = torch.optim.SGD(model.parameters(), 0.01), model.module[4].bias
    _train(model, rank, device, 1, optimizer)
    for step in range(4):
        model(batch(rank, step, device=device)).square().mean().backward()
        before = weight.detach().clone()
        for part in range(6):
            weight.detach().add_(0.01 * rank)
            model(batch(rank, step, device=device, part=part)).square().mean().backward()
            torch.get_device_module(device).synchronize()
        weight.detach().copy_(before)
        optimizer.step()
    model.check_weights()


def test_weights_may_differ_for_several_backwards_between_two_steps(run_on):
    run_on(2, _sharpness_aware_in_parts)


def _idle_steps(rank, world, device):
    model = gradhooks.DataParallel(mlp().to(device))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    if rank == 0:
        get_optimizer_state_dict(model.module, torch.optim.Adam(model.parameters()))
    _train(model, rank, device, 2, optimizer)
    optimizer.zero_grad()
    if rank == 0:
        optimizer.step()
        optimizer.step()
    _train(model, rank, device, 2, optimizer)
    model.check_weights()


def test_a_step_that_changes_no_weight_is_no_drift(run_on):
    run_on(2, _idle_steps)
