import os
import re
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from gradhooks import GradhooksError, register_reduce_hook
from gradhooks._torch.cuda import spin
from gradhooks.cli import app
from gradhooks.selftest import checks, runner
from gradhooks.selftest.devices import gpu_settings
from gradhooks.selftest.trial import Trial
from tests.ranks import Ranks


@pytest.mark.slow
def test_the_command_passes_with_neither_ray_nor_pytest(tmp_path, device):
    for package in ("ray", "pytest"):
        (tmp_path / f"{package}.py").write_text("raise ImportError")
    (work := tmp_path / "work").mkdir()
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "gradhooks", "selftest", "--device", device]
    done = subprocess.run(
        command, cwd=work, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    passed = re.findall(r"\] ok +(.+)", done.stdout)
    assert passed == [*checks.CHECKS, *(checks.CUDA_CHECKS if device == "cuda" else ())]
    assert f"torch {torch.__version__}" in done.stdout
    if device == "cpu":
        assert "skip  no host synchronisation in a step: needs CUDA" in done.stdout
        assert [float(speed) > 0 for speed in re.findall(r"([\d.]+) GB/s", done.stdout)] == [True, True]
    assert not list(work.iterdir())


def spoil(parameter):
    parameter.grad.mul_(1.01)


def spoiled_on_rank_1(device):
    trial = Trial(device)
    if trial.rank == 1:
        register_reduce_hook(trial.net.head.bias, spoil)
    return trial.judge(trial.run(trial.wrap()))


def run_with_faults(rank, world):
    runner.bandwidth.measure = lambda device: []
    checks.SlowCodec.reduce = lambda self, payload, transport: None  # what a missing wait would show
    chosen = {
        "spoiled": spoiled_on_rank_1,
        "race": checks.slow_reduction,
        "elsewhere": lambda device: "only here" if rank == 1 else None,
        "fine": checks.torch_all_reduce,
    }
    return runner.run_all(torch.device("cpu"), chosen)


def test_wrong_gradients_fail_and_are_named():
    with Ranks(2) as ranks:
        first, second = ranks.outcomes(run_with_faults)
    assert first.value == second.value == ["spoiled", "race", "elsewhere"], first.traceback
    assert "FAIL  spoiled\n      ranks 0, 1: step 0: head.bias is off by" in first.output
    assert "FAIL  elsewhere\n      rank 1: only here" in first.output
    assert "1 passed, 3 failed, 0 skipped" in first.output


def test_ranks_pose_as_hosts_only_when_they_outnumber_gpus():
    environ = {"RANK": "2", "LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": "3", "WORLD_SIZE": "3"}
    assert gpu_settings(environ, gpus=3) == {}
    shared = gpu_settings(environ, gpus=2)
    assert (shared["LOCAL_RANK"], shared["NCCL_SOCKET_IFNAME"]) == ("0", "lo")
    assert shared["NCCL_HOSTID"] != gpu_settings(environ | {"RANK": "0"}, gpus=2)["NCCL_HOSTID"]
    assert "NCCL_SOCKET_IFNAME" not in gpu_settings(environ | {"WORLD_SIZE": "6"}, gpus=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--nproc-per-node 1", "at least 2 ranks"),
        ("--nproc-per-node 0", "1 or more"),
        ("--nnodes 2", "needs the --address"),
        ("--device tpu", "one of auto, cpu, cuda"),
        ("--device cuda", "no GPU"),
        ("--env NCCL_DEBUG", "NAME=VALUE"),
    ],
)
def test_bad_flags(arguments, message):
    result = CliRunner().invoke(app, ["selftest", *arguments.split()], env={"CUDA_VISIBLE_DEVICES": ""})
    assert isinstance(result.exception, GradhooksError)
    assert message in str(result.exception)


def test_spin_reaches_torchs_kernel(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_sleep", (cycles := []).append, raising=False)
    spin(7)
    assert cycles == [7]
