"""Where a NaN was born: the first step, rank and parameter whose own gradient was not finite."""

import json
import math

import pytest
import torch
from torch import nn

import gradhooks
from gradhooks.telemetry import flush_all


class Net(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.table = nn.Embedding(500, 8, sparse=sparse)
        self.first, self.middle, self.last = nn.Linear(8, 33), nn.Linear(33, 7), nn.Linear(7, 1)

    def forward(self, ids, factor=1.0):
        return self.last(self.middle(self.first(self.table(ids) * factor)))


def records(folder, rank, kind):
    flush_all()
    lines = (folder / f"rank-{rank}.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if record["kind"] == kind]


def wrap(device, folder, net=None, **config):
    torch.manual_seed(0)
    net = (net or Net()).to(device)
    model = gradhooks.DataParallel(net, config={"telemetry": {"dir": str(folder)}, **config})
    return model, torch.optim.SGD(model.parameters(), lr=1e-5), torch.arange(4, device=device)


def spoil(parameter, value):
    def hook(grad):
        if grad.is_sparse:
            return grad * value
        grad = grad.clone()
        grad.view(-1)[-1:].fill_(value)
        return grad

    return parameter.register_hook(hook)


def one_bad_gradient(rank, world, device, folder, name, value, at, steps, dtype, sparse):
    model, optimizer, ids = wrap(device, folder, Net(sparse).to(dtype))
    for step in range(steps):
        handle = spoil(model.module.get_parameter(name), value) if (rank, step) == (1, at) else None
        optimizer.zero_grad()
        model(ids).sum().backward()
        optimizer.step()
        if handle:
            handle.remove()
    found = records(folder, rank, "nonfinite")
    assert model.stats()["nonfinite"] >= len(found)
    del model  # a device's last answers are read when training is over
    return records(folder, rank, "nonfinite"), records(folder, rank, "event")


@pytest.mark.parametrize(
    ("name", "value", "dtype", "sparse"),
    [
        ("middle.bias", math.nan, torch.float32, False),
        ("first.weight", -math.inf, torch.bfloat16, False),
        ("table.weight", math.inf, torch.float32, False),
        ("table.weight", math.nan, torch.float32, True),
    ],
)
def test_the_first_step_rank_and_parameter_are_named_once(run_on, tmp_path, name, value, dtype, sparse):
    results = run_on(2, one_bad_gradient, tmp_path, name, value, 3, 8, dtype, sparse)
    for found, _ in results:
        assert [(r["step"], r["ranks"], r["parameter"], r["overflow"]) for r in found] == [
            (3, [1], name, False)
        ]
    [warning] = [event for _, events in results for event in events]
    assert "at step 3 on rank 1" in warning["message"] and name in warning["message"]


def test_a_nan_in_the_last_step_is_not_lost(run_on, tmp_path):
    arguments = "last.weight", math.nan, 39, 40, torch.float32, False
    [found] = run_on(2, one_bad_gradient, tmp_path, *arguments)[1][0]
    assert (found["step"], found["ranks"], found["parameter"]) == (39, [1], "last.weight")


def large_but_finite(rank, world, device, folder):
    model, _, ids = wrap(device, folder)
    for parameter in model.parameters():
        parameter.register_hook(lambda grad: torch.full_like(grad, 1e38))
    for _ in range(3):
        model.zero_grad()
        model(ids).sum().backward()
    return model.stats()["nonfinite"], records(folder, rank, "nonfinite")


def test_gradients_whose_total_would_overflow_are_still_finite(run_on, tmp_path):
    assert run_on(2, large_but_finite, tmp_path) == [(0, [])] * 2


def scaled(rank, world, device, folder, nan_from):
    model, optimizer, ids = wrap(device, folder, watchdog={"on_nonfinite": "error"})
    scaler, skipped = torch.amp.GradScaler(device, init_scale=2.0**20, backoff_factor=0.125), 0
    for step in range(30):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = model(ids, math.nan if rank == 1 and step >= nan_from else 1.0).float().sum()
        before = scaler.get_scale()
        try:
            scaler.scale(loss).backward()
        except gradhooks.NonFiniteError as error:
            return str(error)
        scaler.step(optimizer)
        scaler.update()
        skipped += scaler.get_scale() < before
    stats = model.stats()
    assert stats["overflows"] == skipped > 0 and stats["nonfinite"] == 0
    return records(folder, rank, "event")


def test_overflows_that_a_scaler_skips_are_counted_and_are_no_fault(run_on, tmp_path):
    assert run_on(2, scaled, tmp_path, math.inf) == [[], []]


def test_a_nan_that_no_scale_cures_is_a_fault_from_its_first_step(run_on, tmp_path):
    assert all("at step 10 on rank 1" in message for message in run_on(2, scaled, tmp_path, 10))


def strict(rank, world, device, folder, policy):
    model, optimizer, ids = wrap(device, folder, watchdog={"on_nonfinite": policy})
    for step in range(8):
        optimizer.zero_grad()
        try:
            model(ids, math.nan if (rank, step) == (1, 2) else 1.0).sum().backward()
        except gradhooks.NonFiniteError as error:
            return step, str(error)
        optimizer.step()
    return model.stats()["nonfinite"], records(folder, rank, "event")


def test_a_config_key_makes_it_an_error_on_every_rank(run_on, device, tmp_path):
    [(step, message)] = set(run_on(2, strict, tmp_path, "error"))
    assert "at step 2 on rank 1" in message and (step == 2 or device == "cuda")


def test_the_check_can_be_turned_off(run_on, tmp_path):
    assert run_on(2, strict, tmp_path, "ignore") == [(0, [])] * 2


def _beside_a_scaler(rank, world, device, at, order):
    config = {"watchdog": {"on_nonfinite": "error"}}
    scaled, plain = (gradhooks.DataParallel(nn.Linear(2, 1).to(device), config=config) for _ in range(2))
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (scaled, plain)]
    scaler, x = torch.amp.GradScaler(device), torch.ones(2, device=device)
    with pytest.raises(gradhooks.NonFiniteError, match=f"step {at} on rank 1"):
        for step in range(at + 20):
            scaled.zero_grad(), plain.zero_grad()
            scaler.scale(scaled(x).sum() * (math.inf if step < 2 else 1)).backward()
            if order == "steps first":
                scaler.step(optimizers[0])
            (plain(x).sum() * (math.nan if (step, rank) == (at, 1) else 1)).backward()
            if order != "steps first":
                scaler.step(optimizers[0])
            scaler.update(), optimizers[1].step()
            torch.get_device_module(device).synchronize()


@pytest.mark.parametrize(("at", "order"), [(0, "steps first"), (0, "steps last"), (3, "steps last")])
def test_a_scaler_excuses_only_the_gradients_that_it_scaled(run_on, at, order):
    run_on(2, _beside_a_scaler, at, order)


def _passed_on_by_hand(rank, world, device):
    model = gradhooks.DataParallel(nn.Linear(2, 1).to(device), config={"watchdog": {"on_nonfinite": "error"}})
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device)
    for step in range(12):
        model.zero_grad()
        output = model(torch.ones(2, device=device))
        cached = output.detach().requires_grad_()
        scaler.scale(cached.sum() * (math.inf if step in (0, 3) else 1)).backward()
        output.backward(cached.grad)
        scaler.step(optimizer), scaler.update()
        torch.get_device_module(device).synchronize()
    return model.stats()["nonfinite"], bool(model.module.weight.isfinite().all())


def test_a_scaled_gradient_that_the_script_passes_on_by_hand_is_still_excused(run_on):
    assert run_on(2, _passed_on_by_hand) == [(0, True)] * 2
