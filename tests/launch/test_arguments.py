"""Bad arguments are refused, by name, before anything starts."""

import os
import subprocess
import sys

import pytest

from gradhooks.cli import main


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.py", "the script missing.py does not exist"),
        (".", "the script . is not a file"),
        ("-m a/b.py", "not the name of a module"),
        ("--launcher slurm train.py", "--launcher must be one of ray, torchrun"),
        ("--device tpu train.py", "--device must be one of"),
        ("--device cuda train.py", "needs a GPU for each rank"),
        ("--nproc-per-node 0 train.py", "1 or more"),
        ("--nproc-per-node two train.py", "must be a number"),
        ("--nproc-per-node 100000 train.py", "at most 512"),
        ("--nproc-per-node 2,1 --nnodes 3 train.py", "lists 2 nodes, but --nnodes is 3"),
        ("--nnodes 0 train.py", "--nnodes must be from 1"),
        ("--nnodes 500 train.py", "at most 32 nodes run on one machine"),
        ("--max-restarts -1 train.py", "0 or more"),
        ("--nproc-per-node gpu train.py", "needs a GPU on each node"),
        ("--cpus-per-rank 0 train.py", "--cpus-per-rank must be 1 or more"),
        ("--shutdown-timeout -1 train.py", "--shutdown-timeout must be"),
        ("--wait nan train.py", "--wait must be"),
        ("--address localhost train.py", "must be HOST:PORT"),
        ("--address localhost:99999 train.py", "must be HOST:PORT"),
        ("--address http://localhost:8265 train.py", "ray job submit"),
        ("--env NOT_SET_ANYWHERE train.py", "no such variable"),
        ("--env =1 train.py", "cannot set"),
        ("--working-dir empty train.py", "is not inside --working-dir"),
        ("--out train.py/run train.py", "cannot make the run folder"),
        ("--config missing.toml train.py", "missing.toml"),
        ("--config bad.toml train.py", "bucket_size"),
        ("--set strategy.name=sise train.py", '"size"'),
        ("--set strategy.name=nowhere:Mine train.py", 'needs a module "nowhere"'),
    ],
)
def test_refused(arguments, message, work, monkeypatch, capsys):
    (work / "train.py").write_text("open('started', 'w')")
    (work / "bad.toml").write_text("[strategy]\nbucketsise = '4 MiB'")
    (work / "empty").mkdir()
    monkeypatch.chdir(work)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(sys, "argv", ["gradhooks", "run", "--launcher=torchrun", *arguments.split()])
    with pytest.raises(SystemExit) as exit:
        main()
    assert exit.value.code == 2
    assert message in capsys.readouterr().err
    assert sorted(os.listdir(work)) == ["bad.toml", "empty", "train.py"]


def test_the_caller_imports_neither_ray_nor_torch():
    code = "import sys, gradhooks.cli, gradhooks.launch; print({'ray', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
