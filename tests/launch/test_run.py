"""`gradhooks run` on one machine: an embedded Ray cluster, and torchrun."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from gradhooks import launch
from tests.launch.jobs import GRADHOOKS, LAUNCHERS, SCRIPTS, as_in_a_terminal, until

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def described(stdout):
    found = [json.loads(line[line.index("{") :]) for line in stdout.splitlines() if '{"env"' in line]
    return sorted(found, key=lambda rank: int(rank["env"]["RANK"]))


@pytest.mark.ray
def test_ranks_find_what_torchrun_gives_them(start, work):
    script = [os.path.relpath(SCRIPTS / "describe.py", work), "--out", "x y", "-m"]
    (work / "job.toml").write_text('overlap = false\n[telemetry]\ndir = "mine"\n[codec]\nname = "fp16"')
    flags = ["--config", "job.toml", "--set", "codec.name=bf16", "--nproc-per-node=2"]
    ours = start(*GRADHOOKS, "run", *flags, *script)
    plain = start(*TORCHRUN, "--nproc-per-node=2", "--redirects=1", "--log-dir=../logs", *script).finish()
    theirs = described("".join(path.read_text() for path in work.parent.glob("logs/**/stdout.log")))

    differ = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE", "PWD"}
    agents_own = {"TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_SIGNALS_TO_HANDLE", "TEST_MARK"}
    added = {"GRADHOOKS_CONFIG", "GRADHOOKS_RUN_DIR", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"}
    assert len(theirs) == 2, plain.stderr
    for rank, expected in zip(described(ours.finish().stdout), theirs, strict=True):
        for key in ("argv", "path", "cwd", "nice", "blocked"):
            assert rank[key] == expected[key]
        changed = {name for name, _ in rank["env"].items() ^ expected["env"].items()}
        assert changed <= differ | agents_own | added | {"PYTHONFAULTHANDLER"}
        assert differ <= rank["env"].keys()
        assert rank["config"] == {"overlap": False, "telemetry": {"dir": "mine"}, "codec": {"name": "bf16"}}
        assert not os.path.exists(rank["env"]["GRADHOOKS_RUN_DIR"])  # the node's own, and gone now
    assert {"run.json", "rank-0.jsonl", "rank-1.jsonl"} <= set(os.listdir(work / "mine"))
    assert ours.processes() == []


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.slow
def test_nodes_of_one_machine_split_its_gpus(launcher, work, monkeypatch, capsys):
    """Through Python. Ray takes a node's word for its GPUs, so a listing of them is enough."""
    (work / "nvidia-smi").write_text("#!/bin/sh\nfor n in 0 1 2 3; do echo GPU $n: Test; done")
    (work / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{work}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,2")
    monkeypatch.setenv("RES_OPTIONS", "attempts:0")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.chdir(work)
    before = dict(os.environ), signal.getsignal(signal.SIGINT)

    result = launch.run(
        SCRIPTS / "describe.py", ["$$ $HOME"], launcher=launcher, cpus_per_rank=3, nproc_per_node=[2, 1]
    )

    printed = capsys.readouterr()
    assert ", on CUDA;" in printed.err.splitlines()[0]
    ranks = described(printed.out)
    names = ("GROUP_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES")
    seen = [" ".join(rank["env"][name] for name in names) for rank in ranks]
    assert seen == ["0 0 2 3 3,1", "0 1 2 3 3,1", "1 0 1 3 2"]
    assert {rank["env"]["OMP_NUM_THREADS"] for rank in ranks} == {"3"}
    assert ranks[0]["argv"][1:] == ["$$ $HOME"]
    assert (result.exit_code, result.failure, result.folder.parent) == (0, None, work / "runs")
    assert len(list(result.folder.glob("rank-*.jsonl"))) == 3
    assert (dict(os.environ), signal.getsignal(signal.SIGINT)) == before


@pytest.mark.parametrize(
    ("launcher", "delay"), [pytest.param("ray", 0.5, marks=pytest.mark.ray), ("torchrun", 0)]
)
@pytest.mark.slow
def test_the_last_lines_are_the_first_failure(launcher, delay, start):
    job = start(*GRADHOOKS, "run", "--launcher", launcher, "--nproc-per-node=2", SCRIPTS / "crash.py", delay)
    ending = job.finish(7).stderr.rpartition("gradhooks: ")[2]
    assert ending.startswith("the job failed. First failure: rank 1 on ")
    assert "KeyError: 'batch'" in ending
    assert ending.endswith("ValueError: the data ran out\n")
    assert "[rank 1] ValueError: the data ran out\n" in job.stderr
    assert job.processes() == []


@pytest.mark.slow
def test_a_frozen_rank_is_named_under_torchrun(start):
    job = start(
        *GRADHOOKS, "run", "--launcher=torchrun", "--nproc-per-node=2", SCRIPTS / "misbehave.py", "freeze"
    )
    assert re.search(r"First failure: rank 1 on \S+ was frozen", job.finish(1).stderr.splitlines()[-1])


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.slow
def test_ctrl_c_reaches_the_ranks_and_exits_with_130(launcher, start, work):
    flags = ["--launcher", launcher, "--nproc-per-node=2", "--max-restarts=3"]
    job = start(*GRADHOOKS, "run", *flags, SCRIPTS / "misbehave.py", "hang", preexec_fn=as_in_a_terminal)
    os.killpg(job.wait_for("ready", 2).process.pid, signal.SIGINT)
    assert job.finish(130).stderr.endswith("gradhooks: stopped by SIGINT\n")
    assert len(list(work.glob("interrupted-*"))) == job.stdout.count("ready") == 2
    assert job.processes() == []


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_checkpoint_of_20_s_outlasts_sigterm(launcher, start):
    job = start(*GRADHOOKS, "run", "--launcher", launcher, SCRIPTS / "misbehave.py", "save", 20)
    job.wait_for("ready").process.terminate()
    assert "[rank 0] saved" in job.finish(143).stdout and "killed" not in job.stderr


@pytest.mark.slow
def test_ranks_that_outlast_the_shutdown_timeout_are_killed_and_named(start):
    flags = ["--launcher=torchrun", "--nproc-per-node=2", "--shutdown-timeout=2"]
    job = start(*GRADHOOKS, "run", *flags, SCRIPTS / "misbehave.py", "save", 0).wait_for("ready", 2)
    job.process.terminate()
    assert "killed rank 1: still running 2 s after the signal" in job.finish(143).stderr
    assert job.stdout.count("saved") == 1
    assert "through torchrun, on CPU (no GPU found);" in job.stderr.splitlines()[0]


@pytest.mark.parametrize("launcher", [LAUNCHERS[0], pytest.param("torchrun", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_killing_the_command_leaves_nothing(launcher, start):
    job = start(*GRADHOOKS, "run", "--launcher", launcher, SCRIPTS / "misbehave.py", "hang").wait_for("ready")
    child = next(process for process in job.processes() if process.name() == "sleep")
    scratch = os.path.dirname(child.environ()["GRADHOOKS_CONFIG"])
    assert launcher != "ray" or {"raylet", "gcs_server"} <= {process.name() for process in job.processes()}
    job.process.kill()
    until(lambda: not job.processes(), timeout=30)
    assert not os.path.exists(scratch)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_flood_that_nobody_reads_blocks_no_rank_and_fills_no_memory(launcher, start, work):
    flood = [SCRIPTS / "misbehave.py", "flood"]  # 300 MB
    job = start(*GRADHOOKS, "run", "--launcher", launcher, *flood, stdout=subprocess.PIPE)
    until((work / "flooded").exists)
    assert psutil.Process(job.process.pid).memory_info().rss < 150e6
    lines = job.process.communicate()[0].splitlines()
    shown = lines.count(b"[rank 0] " + b"x" * 199)
    dropped = [int(line.split()[2][1:]) for line in lines if b"lines dropped" in line]
    assert shown + sum(dropped) == 1_500_000
    assert shown < 200_000
    assert lines[-1] == b"[rank 0] the last line"
    job.finish()
