import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gradhooks.config import TelemetryConfig
from gradhooks.errors import GradhooksError
from gradhooks.telemetry import Recorder, folder


@pytest.fixture
def start(monkeypatch):
    """Open a recorder as a rank under torchrun would, and return the folder that it chose."""
    monkeypatch.delenv("GRADHOOKS_RUN_DIR", raising=False)

    def start(path, run_id, rank=0, agent="", restarts=0):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        monkeypatch.setenv(
            "TORCHELASTIC_ERROR_FILE", agent and f"/{agent}/attempt_{restarts}/{rank}/error.json"
        )
        recorder = Recorder(TelemetryConfig(dir=str(path)), rank=rank, world=2, run_id=run_id, clock_offset=0)
        recorder.emit({"kind": "note"})
        recorder.flush()
        return recorder.folder

    return start


def starts(path, rank):
    records = map(json.loads, folder.rank_file(path, rank).read_text().splitlines())
    return [(r["run_id"], r["attempt"]) for r in records if r["kind"] == "start"]


def test_create_takes_a_sibling_and_leaves_the_first_run_alone(tmp_path):
    first = folder.create(tmp_path / "deep" / "run")
    manifest = (first / "run.json").read_bytes()
    assert [folder.create(first).name for _ in range(2)] == ["run-2", "run-3"]
    assert (first / "run.json").read_bytes() == manifest


def test_rank_files_alone_are_a_run_but_other_files_are_not(tmp_path):
    for name, file in (("a", "rank-3.jsonl"), ("b", "checkpoint.pt")):
        (tmp_path / name).mkdir()
        (tmp_path / name / file).touch()
    assert [folder.create(tmp_path / name).name for name in "ab"] == ["a-2", "b"]


def test_create_names_the_cause(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(GradhooksError, match=r"cannot make the run folder .*file"):
        folder.create(tmp_path / "file")


def test_racing_jobs_each_get_one_folder(tmp_path):
    with ThreadPoolExecutor(12) as pool:
        chosen = list(pool.map(lambda n: folder.join(tmp_path / "run", f"job{n % 3}", n // 3), range(12)))
    assert all(chosen[n] == chosen[n % 3] for n in range(12))
    assert {path.name for path in chosen} == {"run", "run-2", "run-3"}


def test_a_restart_returns_to_its_own_folder_on_every_node(tmp_path, start):
    path = tmp_path / "run"
    assert start(path, "old", agent="old") == path
    ours = start(path, "first", rank=0, agent="node0")
    assert start(path, "first", rank=1, agent="node1") == ours == tmp_path / "run-2"
    assert start(path, "newer", agent="newer") == tmp_path / "run-3"
    # An agent that restarts because a peer failed does not count it.
    assert start(path, "second", rank=1, agent="node1", restarts=0) == ours
    assert start(path, "second", rank=0, agent="node0", restarts=1) == ours
    assert starts(ours, 0) == [("first", 0), ("second", 1)]


def test_a_restart_whose_first_attempt_wrote_nothing_joins_no_other_run(tmp_path, start):
    start(tmp_path / "run", "old", agent="old")
    assert start(tmp_path / "run", "new", agent="new", restarts=1).name == "run-2"


def test_a_launchers_folder_wins_and_is_appended_to_after_a_torn_line(tmp_path, start, monkeypatch):
    monkeypatch.setenv("GRADHOOKS_RUN_DIR", str(tmp_path))
    folder.rank_file(tmp_path, 0).write_text('{"kind":"st')
    assert start(tmp_path / "configured", "second", restarts=1) == tmp_path
    torn, header, _ = folder.rank_file(tmp_path, 0).read_text().splitlines()
    assert torn == '{"kind":"st' and json.loads(header)["attempt"] == 1


SCRIPT = """
import os, sys, time
from pathlib import Path
from gradhooks.config import TelemetryConfig
from gradhooks.telemetry import Recorder
rank, restarts = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
recorder = Recorder(TelemetryConfig(dir=sys.argv[1]), rank=rank, world=2, run_id=restarts, clock_offset=0)
recorder.emit({"kind": "note"})
recorder.flush()
while restarts == "0" and not (recorder.folder / f"rank-{1 - rank}.jsonl").exists():
    time.sleep(0.01)
time.sleep(0.05)
sys.exit(restarts == "0")
"""


def test_real_torchrun_restarts_append_and_spare_an_earlier_run(tmp_path, start):
    earlier = start(tmp_path / "run", "earlier")
    (tmp_path / "script.py").write_text(SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, *loopback, tmp_path / "script.py", earlier], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert starts(earlier, 0) == [("earlier", 0)]
    assert starts(tmp_path / "run-2", 0) == starts(tmp_path / "run-2", 1) == [("0", 0), ("1", 1)]
    assert not (tmp_path / "run-3").exists()
