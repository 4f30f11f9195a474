"""DataParallel as a DistributedDataParallel: start-up, buffers, copies, arguments and communication hooks."""

import copy
import io
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import gradhooks
from tests.core.oracle import SMALL_BUCKETS, assert_gradients, batch, descend, mean_gradients, mlp


def normed(seed, device="cpu"):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
    net.register_buffer("mask", torch.rand(3, 5).T > 0.5)
    net[2].weight = net[0].weight
    return net.to(device)


def _like_ddp(rank, world, device, options):
    theirs = DistributedDataParallel(normed(rank, device), **options)
    ours = gradhooks.DataParallel(normed(rank, device), **options)
    assert isinstance(ours, DistributedDataParallel)
    for step in range(6):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
        for model in (ours, theirs):
            model.zero_grad()
            if step == 2:
                model.module[1].running_mean.fill_(rank + 1)
            if step == 3:
                with model.no_sync():
                    model(batch(rank, 9, device=device)).pow(3).mean().backward()
            model(batch(rank, step, device=device)).pow(3).mean().backward()
            descend(model)
    with torch.no_grad():
        outputs = [model.eval()(batch(0, 0, device=device)) for model in (ours, theirs)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    "options", [{}, {"broadcast_buffers": False}, {"bucket_cap_mb": 1, "find_unused_parameters": True}]
)
def test_parameters_buffers_and_keys_follow_ddp(run_on, options):
    run_on(2, _like_ddp, options)


def _lone_forward(rank, world, loner, barrier):
    model = gradhooks.DataParallel(normed(rank))

    def loop(model, rank):
        model(batch(rank, 0)).pow(3).mean().backward()

    for _ in range(1 if barrier else 3):
        for _ in range(3 if rank == loner else 0):
            x = batch(0, 0).requires_grad_()
            torch.autograd.grad(model(x).sum(), x)
        if barrier:
            dist.barrier()
        model.zero_grad()
        expected = mean_gradients(model.module, world, loop)
        loop(model, rank)
        assert_gradients(model.module, expected)


@pytest.mark.parametrize(("loner", "barrier"), [(0, False), (1, False), (1, True)])
def test_a_forward_on_one_rank_of_a_model_with_buffers(run, loner, barrier):
    run(2, _lone_forward, loner, barrier)


def _checkpoint_after_backward(rank, world):
    model = gradhooks.DataParallel(normed(rank))
    saved = copy.deepcopy(model.state_dict())
    model(batch(rank, 0)).sum().backward()
    model.load_state_dict(saved)
    with torch.no_grad():
        model.eval()(batch(0, 0))
    torch.testing.assert_close(model.state_dict(), saved)


def test_loaded_buffers_are_not_replaced_by_older_ones(run):
    run(2, _checkpoint_after_backward)


def _pickle(rank, world):
    model = gradhooks.DataParallel(mlp(), config={"strategy": {"name": "layer"}})
    model(batch(rank, 0)).sum().backward()
    file = io.BytesIO()
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    expected = mean_gradients(loaded.module, world, lambda net, r: net(batch(r, 1)).sum().backward())
    loaded(batch(rank, 1)).sum().backward()
    assert_gradients(loaded.module, expected)
    assert loaded.plan == model.plan and loaded.config == model.config


def test_a_pickled_wrapper_trains(run):
    run(2, _pickle)


def _ignored(rank, world):
    torch.manual_seed(rank)
    net = mlp()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["4.bias"])
    (gradhooks.DataParallel(net)(batch(0, 0)).sum() * (rank + 1)).backward()
    return net[4].bias.tolist(), net[4].bias.grad.tolist()


def test_ignored_parameters_stay_local(run):
    first, second = run(2, _ignored)
    assert first[0] != second[0] and (first[1], second[1]) == ([4.0] * 8, [8.0] * 8)


def _refusals(rank, world):
    cases = {
        "already wrapped": lambda: gradhooks.DataParallel(gradhooks.DataParallel(mlp())),
        "no parameter that requires": lambda: gradhooks.DataParallel(mlp().requires_grad_(False)),
        "uninitialized": lambda: gradhooks.DataParallel(nn.LazyLinear(3)),
        "torch.autocast": lambda: gradhooks.DataParallel(mlp(), mixed_precision=object()),
        "device_ids": lambda: gradhooks.DataParallel(mlp(), device_ids=[0]),
        "CPU and CUDA": lambda: gradhooks.DataParallel(mlp().to("meta")),
    }
    for text, case in cases.items():
        with pytest.raises((gradhooks.GradhooksError, ValueError), match=text):
            case()
    with pytest.warns(UserWarning, match="overlap = false"):
        gradhooks.DataParallel(nn.SyncBatchNorm(3))


def test_what_cannot_be_wrapped_is_refused(run):
    run(2, _refusals)


def _comm_hook(rank, world, device, name):
    state = powerSGD_hook.PowerSGDState(None, 136, start_powerSGD_iter=2, min_compression_rate=0)
    state, hook, tolerance = {
        "allreduce": (None, default_hooks.allreduce_hook, 1e-5),
        "fp16": (None, default_hooks.fp16_compress_hook, 1e-2),
        "powersgd": (state, powerSGD_hook.powerSGD_hook, None),
    }[name]
    model = gradhooks.DataParallel(mlp().to(device), config=SMALL_BUCKETS)
    model.register_comm_hook(state, hook)
    with pytest.raises(gradhooks.HookError, match="once"):
        model.register_comm_hook(state, hook)
    for step in range(12):

        def loop(model, rank, step=step):
            model(batch(rank, step, device=device)).square().mean().backward()

        model.zero_grad()
        expected = mean_gradients(model.module, world, loop)
        loop(model, rank)
        assert_gradients(model.module, expected, atol=tolerance or 0.05, rtol=tolerance or 0.05)
        descend(model)
    model.check_weights()
    assert name != "powersgd" or (state.iter == 12 and state.total_numel_after_compression > 0)


@pytest.mark.parametrize("name", ["allreduce", "fp16", "powersgd"])
def test_ddps_communication_hooks(run_on, name):
    run_on(2, _comm_hook, name)


def test_one_rank_with_no_launcher_and_no_ray():
    script = """
import sys
sys.modules["ray"] = sys.modules["pydantic"] = None
import torch, gradhooks
device = gradhooks.init()
model = gradhooks.DataParallel(torch.nn.Linear(2, 1).to(device))
model(torch.ones(3, 2, device=device)).sum().backward()
print(model.module.weight.grad.tolist())
"""
    env = {key: value for key, value in os.environ.items() if key not in ("RANK", "WORLD_SIZE")}
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=env)
    assert (result.returncode, result.stdout.splitlines()[-1:]) == (0, ["[[3.0, 3.0]]"]), result.stderr
