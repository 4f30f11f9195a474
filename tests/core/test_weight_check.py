"""The weight check sees every real difference, and ends no job whose replicas agree."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import gradhooks
from gradhooks.comm.checksum import checksums
from tests.core.oracle import batch, mlp, seeded
from tests.ranks import Ranks, gpu_env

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
    with mock.patch("gradhooks.replica.drift.report") as report:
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


def _skip_a_step(rank, world, device, layout):
    net = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))).to(device)
    if layout == "frozen ends":
        net[0].requires_grad_(False), net[2].requires_grad_(False)
    model = gradhooks.DataParallel(net)
    parts = [net] if layout == "frozen ends" else [net[:2], net[2]]
    optimizers = [torch.optim.SGD(part.parameters(), 0.01) for part in parts]
    with pytest.raises(gradhooks.DriftError, match="skipped a step"):
        for step in range(40):
            model.zero_grad()
            model(batch(rank, step, device=device)).square().mean().backward()
            for optimizer in optimizers[:-1] if (step, rank) == (30, 1) else optimizers:
                optimizer.step()
    return step


@pytest.mark.parametrize("layout", ["frozen ends", "two optimizers"])
def test_a_skipped_step_is_found_at_once_wherever_its_parameters_lie(run_on, layout):
    assert run_on(2, _skip_a_step, layout) == [31, 31]


def _rates_differ(rank, world, device):
    model = gradhooks.DataParallel(mlp().to(device))
    with pytest.raises(gradhooks.DriftError, match="at step 0"):
        _train(model, rank, device, 30, torch.optim.SGD(model.parameters(), 0.01 * (1 + rank)))


def test_drift_from_the_first_step_is_found_in_the_first_steps(run_on):
    run_on(2, _rates_differ)


def _end_a_job(rank, world, device, what):
    from torch.distributed import destroy_process_group

    model = gradhooks.DataParallel(mlp().to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    _train(model, rank, device, 20, optimizer)
    if rank == 1 and what.startswith("an edit"):
        model.module[2].bias.detach().add_(0.01)
    _train(model, rank, device, 1, optimizer)
    if what == "steps on local gradients":
        with model.no_sync():
            _train(model, rank, device, 1, optimizer)
    if rank == 0 and what == "rank 0 loads a checkpoint":
        model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})
    for parameter in model.parameters() if rank == 0 and what == "rank 0 copies an average in" else ():
        parameter.data.mul_(0.9)
    if what.endswith("deleted"):
        del model, optimizer
    with mock.patch("gradhooks.replica.final_check._PEERS_SECONDS", 60):  # however busy the machine is
        destroy_process_group()


@pytest.mark.parametrize(
    ("what", "differs"),
    [
        ("an edit", True),
        ("an edit, and the model is deleted", True),
        ("steps on local gradients", True),
        ("nothing", False),
        ("rank 0 loads a checkpoint", False),
        ("rank 0 copies an average in", False),
    ],
)
def test_the_weights_are_compared_when_the_job_ends(device, what, differs):
    # The ranks stay after the call, since rank 0 holds the store from which its peer reads the verdict.
    with Ranks(2, gpu_env(2) if device == "cuda" else {}) as ranks:
        errors = [outcome.error for outcome in ranks.outcomes(_end_a_job, device, what)]
    if differs:
        assert all("DriftError: the replicas' weights differ at the end" in error for error in errors)
    else:
        assert errors == [None, None]


EXITING = """
import sys, torch, torch.distributed as dist, gradhooks
rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{sys.argv[2]}/store", rank=rank, world_size=2)
model = gradhooks.DataParallel(torch.nn.Linear(2, 1, bias=False))
for _ in range(5):
    [gradient] = torch.autograd.grad(model(torch.ones(2) + rank), [model.module.weight])
    model.module.weight.detach().sub_(gradient)
unclosed = open(f"{sys.argv[2]}/{rank}.txt", "w")
unclosed.write("kept")
"""


def test_a_job_that_just_exits_with_different_replicas_fails_and_loses_no_output(tmp_path):
    command = [sys.executable, "-c", EXITING]
    ranks = [subprocess.Popen([*command, rank, tmp_path], stderr=subprocess.PIPE, text=True) for rank in "01"]
    ends = [("DriftError" in rank.communicate(timeout=90)[1], rank.returncode) for rank in ranks]
    assert (True, 1) in ends  # a rank that ends seconds before its peer has nothing to compare with
    assert [(tmp_path / f"{rank}.txt").read_text() for rank in range(2)] == ["kept"] * 2
