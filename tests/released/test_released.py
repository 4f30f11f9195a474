"""A program written against each release, and the files that it stored, work today."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/program.py"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def output_of(*command, cwd):
    env = os.environ | {"RES_OPTIONS": "attempts:0", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, "-m", *command], cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@each_release
def test_the_program_runs(release, tmp_path):
    launcher = "torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [*launcher.split(), "--local-addr", "127.0.0.1", "program.py"]
    assert output_of(*command, cwd=shutil.copytree(release, tmp_path / "copy")).count("program ok") == 2


@each_release
def test_the_run_folder_gives_a_report(release, tmp_path):
    folder = shutil.copytree(release / "run", tmp_path / "run")
    report = json.loads(output_of("gradhooks", "report", folder, "--json", cwd=tmp_path))
    assert report["ranks"] == 2 and report["step_ms"] > 0 and report["buckets"]
