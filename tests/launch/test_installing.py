"""What depends on how gradhooks was installed: install.sh, `uv run`, and the version of Ray."""

import os
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from gradhooks.launch.embedded import QUIET
from tests.launch.jobs import GRADHOOKS, SCRIPTS

ROOT = Path(__file__).parents[2]


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.skipif(not find_spec("uv"), reason="needs uv")
def test_under_uv_run_a_script_ends_with_torchruns_weights(start, work):
    from uv import find_uv_bin

    (work / "pyproject.toml").write_text('[project]\nname = "mine"\nversion = "1"\n')
    (work / ".venv").symlink_to(sys.prefix)  # this environment stands for the project's
    uv = [find_uv_bin(), "run", "--offline", "--no-sync", "--no-cache", "gradhooks", "run"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    weights = {}
    for name, launcher in (("uv", uv), ("torchrun", torchrun)):
        (folder := work / name).mkdir()
        start(*launcher, "--nproc-per-node=2", SCRIPTS / "same_weights.py", folder).finish()
        weights[name] = [torch.load(folder / f"{rank}.pt")[1] for rank in range(2)]
    assert weights["uv"] == weights["torchrun"]


ASK_FOR_NODES = (
    "import sys, ray; print(len(ray._raylet.GcsClient(address=sys.argv[1]).get_all_node_info(20)))"
)


@pytest.mark.ray
@pytest.mark.slow
def test_the_embedded_cluster_answers_only_to_its_token(start, work):
    job = start(*GRADHOOKS, "run", SCRIPTS / "misbehave.py", "hang").wait_for("ready")
    raylet = next(process for process in job.processes() if process.name() == "raylet")
    address = next(word for word in raylet.cmdline() if word.startswith("--gcs-address=")).partition("=")[2]
    assert address.startswith("127.0.0.1:")

    def ask(**env):
        return start(sys.executable, "-c", ASK_FOR_NODES, address, env=QUIET | {"HOME": work} | env)

    for env in ({"RAY_AUTH_MODE": "disabled"}, {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0" * 64}):
        assert "AuthenticationError" in ask(**env).finish(1).stderr
    assert (
        ask(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=raylet.environ()["RAY_AUTH_TOKEN"]).finish().stdout == "1\n"
    )


# Stands for Python with a pip that installs nothing, and refuses the commands that match $REFUSED.
PYTHON = """#!/bin/sh
case "$1 $2" in
"-m venv") mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
"-m pip")
    shift 5
    echo "$*" >>pip.log
    echo "WARNING: pip's chatter" >&2
    ! echo "$*" | grep -Eq "$REFUSED" ;;
*) exec "$REAL_PYTHON" "$@" ;;
esac
"""
TORCH = """
import os, types
__version__ = "2.99.0+cu130"
cuda = types.SimpleNamespace(get_device_name=lambda: "Test GPU")
class ones:
    def __init__(self, size, device):
        assert device == "cuda"
    def __add__(self, other):
        return self
    def item(self):
        if "GPU_ERROR" in os.environ:
            raise RuntimeError(os.environ["GPU_ERROR"])
"""


@pytest.fixture
def install(work):
    """Runs a copy of install.sh among stubs. The result's `installed` holds what pip was asked to install."""

    def install(*words, gpu=False, refused="^show torch", **env):
        shutil.copy(ROOT / "install.sh", work)
        (work / "torch.py").write_text(TORCH)
        (log := work / "pip.log").write_text("")
        stubs = {"python3": PYTHON, "nvidia-smi": f"#!/bin/sh\nexit {int(not gpu)}", "uname": "echo Linux"}
        for name, text in stubs.items():
            (work / name).write_text(text)
            (work / name).chmod(0o755)
        env |= {"PATH": f"{work}:{os.defpath}", "REAL_PYTHON": sys.executable, "REFUSED": refused}
        done = subprocess.run([work / "install.sh", *words], env=env, capture_output=True, text=True)
        calls = [line.partition(" ") for line in log.read_text().splitlines()]
        done.installed = [rest for command, _, rest in calls if command == "install"]
        return done

    return install


def test_with_no_gpu_a_newer_pip_installs_the_cpu_build_in_silence(install):
    done = install("test,lint", refused=r"^show torch|\+cpu$")
    assert (done.returncode, done.stderr, len(done.stdout.splitlines())) == (0, "", 2)
    assert done.installed == [
        "pip>=25",
        "torch==2.13.0+cpu",
        "torch==2.13.0+cpu --index-url https://download.pytorch.org/whl/cpu",
        "--editable .[test,lint]",
    ]


def test_an_installed_torch_is_kept(install):
    done = install(refused="^$", TORCH="2.16.0")
    assert done.installed == ["pip>=25", "--editable ."] and "Keeping the torch" in done.stdout


def test_a_python_that_is_old_or_absent_is_refused_before_anything_is_made(install, work):
    (work / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 10, 13)")
    for env in ({"PYTHONPATH": str(work)}, {"PYTHON": "python2.1"}):
        done = install(**env)
        assert done.returncode == 1 and done.stderr.startswith("gradhooks needs Python 3.11 or later")
        assert not (work / ".venv").exists()


def test_a_python_that_has_no_ray_gets_a_torch_built_for_it_and_is_told_of_torchrun(install, work):
    (work / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 15, 1)")
    done = install(refused="^show", PYTHONPATH=str(work))
    assert (done.returncode, done.installed) == (0, ["pip>=25", "torch==2.16.0+cpu", "--editable ."])
    assert done.stdout.endswith("gradhooks run --launcher torchrun\n")


def test_each_floor_is_the_one_that_is_tested():
    """.ci/floors installs the oldest releases that the extra `test-frameworks` allows."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    tested = {wanted.name: wanted.specifier for wanted in map(Requirement, extras["test-frameworks"])}
    assert set(tested) == {"ray", "accelerate", "transformers", "lightning", "tensorboardX"}
    for wanted in map(Requirement, chain(project["dependencies"], *extras.values())):
        assert wanted.specifier == tested.get(wanted.name, wanted.specifier), wanted


def test_a_step_that_fails_shows_its_output(install):
    done = install(refused="editable")
    assert done.returncode == 1
    assert done.stderr == "WARNING: pip's chatter\n\nThis failed: pip install --editable .\n"


def test_on_a_gpu_host_torch_is_tried(install):
    done = install(gpu=True, GPU_ERROR="The NVIDIA driver on your system is too old")
    assert (done.returncode, done.installed[1]) == (1, "torch")
    assert "torch 2.99.0+cu130 says: The NVIDIA driver" in done.stderr and "TORCH_INDEX=" in done.stderr
    assert install(gpu=True, GPU_ERROR="No CUDA GPUs are available", CUDA_VISIBLE_DEVICES="").returncode == 0

    done = install(gpu=True, TORCH="2.12.0", TORCH_INDEX="file:///builds")
    assert (done.returncode, done.installed[1]) == (0, "torch==2.12.0 --index-url file:///builds")
    assert done.stdout.endswith("torch 2.99.0+cu130 runs on Test GPU.\n")
