"""Codecs chosen by config, under DataParallel."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import gradhooks
from tests.codecs.support import NAMES, error, same_bits
from tests.core.oracle import allowing_tcp


def build(device):
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv2d(4, 32, 3), nn.Tanh(), nn.Flatten(), nn.Linear(128, 24), nn.Tanh(), nn.Linear(24, 1)
    )
    net.unused = nn.Parameter(torch.ones(40, 40))
    return net.to(device, memory_format=torch.channels_last)


def loss(model, rank, step, device):
    x = torch.randn(16, 4, 4, 4, generator=torch.Generator().manual_seed(10 * step + rank)).to(device)
    return nn.functional.mse_loss(model(x).flatten(), 4 * x.mean((1, 2, 3)))


def config(name, transport="auto", strategy="size"):
    return {"transport": transport, "codec": name, "strategy": {"name": strategy, "bucket_size": "8 KiB"}}


def train(model, rank, steps, device):
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for step in steps:
        optimizer.zero_grad()
        loss(model, rank, step, device).backward()
        optimizer.step()


def weights(net):
    return {name: parameter.detach().cpu().clone() for name, parameter in net.named_parameters()}


def moved(net):
    start = weights(build("cpu"))
    return {name: weight - start[name] for name, weight in weights(net).items()}


def with_a_new_plan(rank, world, device, name, transport):
    with allowing_tcp(config(name, transport)) as settings:
        model = gradhooks.DataParallel(build(device), config=settings)
        train(model, rank, range(15), device)
        model.reconfigure(config(name, settings["transport"], "per_parameter"))
        train(model, rank, range(15, 30), device)
    assert model.module.unused.grad is None
    return moved(model.module)


@pytest.fixture(scope="module")
def exact():
    net = build("cpu")
    optimizer = torch.optim.SGD(net.parameters(), 0.02)
    for step in range(30):
        optimizer.zero_grad()
        (sum(loss(net, rank, step, "cpu") for rank in range(3)) / 3).backward()
        optimizer.step()
    return moved(net)


@pytest.mark.parametrize("transport", ["auto", "tcp", "collective"])
@pytest.mark.parametrize("name", NAMES)
def test_training_stays_near_the_exact_run_with_equal_replicas(run_on, exact, name, transport):
    first, *others = run_on(3, with_a_new_plan, name, transport)
    assert all(same_bits(first, other) for other in others)
    assert 1e-5 < error(first, exact) < (0.2 if name == "powersgd" else 0.01)


def resume(rank, world, device, name, folder):
    model = gradhooks.DataParallel(build(device), config=config(name))
    train(model, rank, range(3), device)
    saved = copy.deepcopy(model.state_dict()), model.codec_state_dict()
    model.plan.save(plan := folder / f"plan-{rank}.json")  # the buckets decide where int8's blocks fall
    train(model, rank, range(3, 6), device)
    resumed = gradhooks.DataParallel(build(device), config={"codec": name, "strategy.plan": plan})
    resumed.load_state_dict(saved[0])
    resumed.load_codec_state_dict(saved[1])
    train(resumed, rank, range(3, 6), device)
    return weights(model), weights(resumed)


@pytest.mark.parametrize("name", ["int8", "powersgd"])
def test_a_resumed_job_ends_with_the_same_weights(run_on, name, tmp_path):
    for undisturbed, resumed in run_on(2, resume, name, tmp_path):
        assert same_bits(resumed, undisturbed)


def scaled(rank, world, device, name):
    model = gradhooks.DataParallel(build(device), config=config(name))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.02), torch.amp.GradScaler(device, init_scale=64)
    scales = []
    for step in range(4):
        optimizer.zero_grad()
        overflow = torch.inf * model.module[3].weight[0, 0] if (rank, step) == (1, 1) else 0
        scaler.scale(loss(model, rank, step, device) + overflow).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales


@pytest.mark.parametrize("name", NAMES)
def test_all_ranks_skip_just_the_step_that_overflowed_on_one(run_on, name):
    assert run_on(2, scaled, name) == [[64, 32, 32, 32]] * 2


def with_the_manuals_plugin(rank, world, device, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return with_a_new_plan(rank, world, device, "manuals_codec:Float8", "auto")


def test_the_manuals_plugin_trains(run_on, exact, tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "codecs.md").read_text()
    (tmp_path / "manuals_codec.py").write_text(manual.split("```python")[-1].partition("```")[0])
    first, *others = run_on(3, with_the_manuals_plugin, tmp_path)
    assert all(same_bits(first, other) for other in others)
    assert 1e-3 < error(first, exact) < 0.1
