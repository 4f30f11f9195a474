"""The launcher's parts, on real processes and files but with no cluster."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from gradhooks.launch import Job, LaunchError, output, shipping
from gradhooks.launch.blame import LostNode, first_failure
from gradhooks.launch.collector import Collector, Tail
from gradhooks.launch.guard import Guard
from gradhooks.launch.prepare import prepare
from gradhooks.launch.rank import Rank
from tests.launch.jobs import until


@contextmanager
def ranks_in(tmp_path):
    guard = Guard()

    def rank(code, number=0, wait=True):
        (script := tmp_path / f"{number}.py").write_text(f"import os, sys, time, signal\n{code}")
        env = {"RANK": str(number), "TORCHELASTIC_ERROR_FILE": str(tmp_path / f"{number}.json")}
        command = [sys.executable, "-uX", "faulthandler", Path(output.__file__).with_name("entry.py")]
        command += ["plain", script]
        started = Rank(number, guard, "host", command, env, tmp_path)
        if wait:
            until(lambda: started.exit)
        return started

    yield rank
    guard.close()


@pytest.fixture
def rank(tmp_path):
    with ranks_in(tmp_path) as rank:
        yield rank


def stdout(rank):
    return b"".join(lines.data for taken in iter(rank.take_lines, []) for lines in taken if not lines.stderr)


@pytest.mark.parametrize(
    ("writes", "expected"),
    [
        ([b"a", b"b\nc", b"\n\nno end"], b"ab\nc\n\nno end\n"),
        ([b"dos\r\n", b"\r10%", b"\r100%\n"], b"dos\n100%\n"),
        ([b"\xff\xfe\n"], b"\xff\xfe\n"),
    ],
)
def test_output_comes_in_whole_lines(rank, writes, expected):
    assert stdout(rank(f"for part in {writes}: os.write(1, part); time.sleep(0.01)")) == expected


def test_a_line_with_no_end_is_cut_and_not_lost(rank):
    lines = stdout(rank("sys.stdout.write('x' * 5_000_000)")).splitlines()
    assert sum(map(len, lines)) == 5_000_000
    assert max(map(len, lines)) < 2 * output.LINE_BYTES


def test_a_child_that_keeps_the_pipes_open_does_not_hide_the_exit(rank):
    assert rank("os.system('sleep 600 &'); sys.exit(3)").exit.code == 3


def test_the_guard_kills_children_that_left_the_group():
    guard = Guard()
    code = "import subprocess as s; p = s.Popen(['setsid', 'sleep', '600']); print(p.pid); p.wait()"
    parent = guard.start([sys.executable, "-uSc", code], stdout=subprocess.PIPE)
    child = psutil.Process(int(parent.stdout.readline()))
    until(lambda: os.getsid(child.pid) == child.pid)
    guard.close()
    parent.communicate()
    with suppress(psutil.NoSuchProcess):
        assert child.status() == psutil.STATUS_ZOMBIE


FOLLOW_ON = "import gradhooks, torch\nraise gradhooks.RankLostError('rank 1 is gone')"


@pytest.fixture(scope="module")
def follower(tmp_path_factory):
    """The exit of a rank that raised a follow-on error."""
    with ranks_in(tmp_path_factory.mktemp("follower")) as rank:
        return rank(FOLLOW_ON, 0).exit


@pytest.mark.parametrize(
    ("code", "exit_code", "ending"),
    [
        ("raise ValueError('bad batch')", 1, "ValueError: bad batch"),
        ("print('RankLostError: handled', file=sys.stderr); sys.exit(4)", 4, "exited with code 4"),
        ("print('no data', file=sys.stderr); sys.exit(5)", 5, "exited with code 5:\nno data"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "SIGKILL (the kernel sends this when memory runs out)"),
        ("import resource as r; r.setrlimit(r.RLIMIT_CORE, (0, 0)); signal.raise_signal(11)", 139, "line 2"),
    ],
)
def test_the_cause_wins_over_a_follow_on_error_that_came_sooner(rank, follower, code, exit_code, ending):
    failure = first_failure([follower, rank(code, 1).exit, rank("1 / 0", 2).exit])
    assert (failure.rank, failure.exit_code) == (1, exit_code)
    assert ending in str(failure)


def test_ranks_that_the_launcher_stopped_are_not_blamed_unless_frozen(rank, follower):
    peer = follower
    healthy, frozen = rank("time.sleep(600)", 1, False), rank("signal.raise_signal(signal.SIGSTOP)", 2, False)
    until(frozen.frozen_for)
    for each in (healthy, frozen):
        each.stop(signal.SIGTERM, 0, 600)
    until(lambda: healthy.exit and frozen.exit)
    assert first_failure([healthy.exit]) is None
    assert first_failure([healthy.exit, peer]).rank == 0
    assert "rank 2 on host was frozen" in str(first_failure([peer, healthy.exit, frozen.exit]))
    assert str(first_failure([peer], [LostNode("a node was lost", peer.time + 20)])) == "a node was lost"


def test_a_script_runs_as_under_python(rank, tmp_path):
    code = (
        "import atexit, pickle\nclass Mine: pass\natexit.register(lambda: print(len(pickle.dumps(Mine)) > 0))"
    )
    ended = rank(f"{code}\nprint(__name__, __file__, sys.path[0], sys.argv); 1 / 0")
    script = str(tmp_path / "0.py")
    assert stdout(ended).decode() == f"__main__ {script} {tmp_path} {[script]}\nTrue\n"
    assert ended.exit.stderr.startswith(f'Traceback (most recent call last):\n  File "{script}"')


def test_telemetry_travels_in_whole_lines_and_a_full_disk_warns_once(tmp_path, work):
    tail, warnings = Tail(work), []
    collector = Collector(tmp_path, warnings.append)
    for part, expected in (("one\ntw", "one\n"), ("o", "one\n"), ("\n", "one\ntwo\n")):
        with open(work / "rank-0.jsonl", "a") as file:
            file.write(part)
        collector.add(tail.read())
        assert (tmp_path / "rank-0.jsonl").read_text() == expected
    (tmp_path / "rank-1.jsonl").symlink_to("/dev/full")
    for _ in range(2):
        collector.add({"rank-1.jsonl": b"lost\n"})
    assert len(warnings) == 1 and "No space left" in warnings[0]


@pytest.fixture
def project(work, monkeypatch):
    names = ["src/train.py", "src/lib/net.py", "src/env/pyvenv.cfg", "src/runs/a/run.json", "data/a.txt"]
    for name in names:
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text(json.dumps(name))
    (work / "src/lib/loop").symlink_to(work / "src")
    (work / "src/linked.txt").symlink_to(work / "data/a.txt")
    monkeypatch.chdir(work)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    return work


@pytest.mark.parametrize(
    ("cwd", "script", "options", "extra"),
    [
        (".", "src/train.py", {}, []),
        ("src/lib", "../train.py", {}, []),
        ("data", "../src/train.py", {}, []),
        (".", "src/train.py", {"working_dir": "."}, ["a.txt"]),
    ],
)
def test_a_shipped_folder_holds_the_sources(project, monkeypatch, cwd, script, options, extra):
    monkeypatch.chdir(project / cwd)
    parcel = shipping.pack(prepare(Job(script, launcher="torchrun", **options)))
    there = shipping.unpack(parcel, project.parent / "node")
    assert (there / parcel.script).read_text() == '"src/train.py"'
    files = [path.name for path in (project.parent / "node").rglob("*") if path.is_file()]
    assert sorted(files) == [*extra, "linked.txt", "net.py", "train.py"]


def test_an_edit_beside_the_script_changes_the_fingerprint_and_a_log_does_not(project):
    launch = prepare(Job("src/train.py", launcher="torchrun"))
    before = shipping.fingerprint(launch)
    (project / "src/nohup.out").write_text("step 1")
    assert shipping.fingerprint(launch) == before
    os.utime(project / "src/lib/net.py", (0, 0))
    assert shipping.fingerprint(launch) != before


def test_a_folder_too_large_to_ship_names_its_largest_file(project):
    with open(project / "src/weights.bin", "wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(LaunchError, match=r"weights\.bin alone has 1024 MiB"):
        shipping.pack(prepare(Job("src/train.py", launcher="torchrun")))


def test_the_run_folder_is_out_else_the_configs_and_never_an_old_one(project):
    def folder(**options):
        return str(prepare(Job("src/train.py", launcher="torchrun", **options)).folder.relative_to(project))

    settings = ["telemetry.dir=named"]
    assert folder(out="chosen", settings=settings) == "chosen"
    assert [folder(settings=settings), folder(settings=settings)] == ["named", "named-2"]
    assert folder().startswith("runs/")


@pytest.mark.parametrize(
    ("options", "gpus", "cpus", "layout"),
    [
        ({"nproc_per_node": "gpu", "nnodes": 2}, 4, 64, (4, 4)),
        ({"nproc_per_node": "auto"}, 2, 64, (2,)),
        ({"nproc_per_node": "auto", "device": "cpu", "cpus_per_rank": 5}, 2, 16, (3,)),
        ({"nproc_per_node": "auto", "cpus_per_rank": 4}, 0, 2, (1,)),
        ({"nproc_per_node": 3}, 8, 64, (3,)),
    ],
)
def test_gpu_and_auto_fit_the_node(options, gpus, cpus, layout):
    assert Job("job", module=True, **options).fitted(gpus, cpus).layout == layout
