"""A job that crashed or hung leads with the fault, and one that got over it does not."""

import json

import pytest

from gradhooks.report import live
from gradhooks.report.summary import summarize
from gradhooks.telemetry import encoding, folder
from tests.report.generated import SMALL, Job, append, cut, elastic, event

GLOO = (
    "rank 1 on node1 exited with code 1: RuntimeError: "
    f"[{'/a/long/path' * 20}/gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4242"
)
HANG = "the ranks wait in different collectives\nrank 0: all_reduce at a.py:3\nrank 1: \x1b[2Jbarrier"


def healthy(**changes):
    """Its 60 steps end after about 23 s."""
    return Job(parameters=SMALL, gbit=25, work_ms=(4, 120, 260), **changes)


def launcher_says(path, *events):
    (path / folder.DRIVER).write_text("".join(map(encoding.line, events)))


def status(path):
    tail = live.Tail(path)
    tail.read()
    return tail.status()


@pytest.mark.parametrize("recorded", ["steps", "no step", "no rank file"])
def test_a_crash_leads_with_the_backends_whole_message(tmp_path, command, recorded):
    if recorded != "no rank file":
        Job().write(tmp_path)
    for rank in range(3) if recorded == "no step" else ():
        cut(tmp_path, rank, lines=2)
    launcher_says(tmp_path, event(40, GLOO, attempt=0, ranks=[1]))
    code, out, _ = command(tmp_path)
    assert code == 0 and out.startswith("The job met an error.") and out.splitlines()[0].endswith(GLOO)
    assert out.count("closed by peer") == 1 and "closed by peer" in (tmp_path / "report.html").read_text()
    data = json.loads(command(tmp_path, "--json")[1])
    assert (data["cause"], data["healthy"]) == ("fault", False)
    assert data["fault"] == dict(message=GLOO, ranks=[1], stuck=False)


@pytest.mark.parametrize("steps", [True, False])
def test_a_hang_leads_and_keeps_its_lines(tmp_path, command, steps):
    healthy().write(tmp_path)
    for rank in () if steps else range(3):
        cut(tmp_path, rank, lines=2)
    append(tmp_path, 0, event(90, HANG, "warning", stuck=True))
    headline, *rest = command(tmp_path)[1].splitlines()
    assert headline.startswith("The job is stuck") and headline.endswith("in different collectives")
    assert [line.strip() for line in rest[1:3]] == ["rank 0: all_reduce at a.py:3", r"rank 1: \x1b[2Jbarrier"]
    assert status(tmp_path) == "step 59, " * steps + "stuck: " + HANG.splitlines()[0]


def test_a_hang_that_ended_does_not_lead_until_it_comes_again(tmp_path):
    append(healthy().write(tmp_path), 0, event(5, HANG, "warning", stuck=True))
    assert summarize(tmp_path).cause == "healthy" and "stuck" not in status(tmp_path)
    append(tmp_path, 0, event(90, HANG, "warning", stuck=True))
    assert summarize(tmp_path).cause == "fault"


def test_the_errors_of_many_ranks_do_not_crowd_out_the_hang_that_explains_them(tmp_path):
    append(healthy().write(tmp_path), 0, event(90, HANG, "warning", stuck=True))
    launcher_says(tmp_path, *(event(600 + n, f"rank {n} timed out", attempt=0) for n in range(9)))
    report = summarize(tmp_path)
    assert report.headline.endswith("rank 0 timed out") and "all_reduce at a.py:3" in report.faults[1]


def test_only_a_fault_that_the_job_did_not_get_over_leads(tmp_path):
    append(healthy().write(tmp_path), 0, event(24, "rank 1 died"))
    healthy(attempt=1, steps=3).write(tmp_path)
    launcher_says(tmp_path, event(25, GLOO, attempt=0))
    assert summarize(tmp_path).causes == ["restarts"] and summarize(tmp_path, attempt=0).cause == "fault"
    for attempt in (1, 2):  # a short last attempt, and one that died before any rank wrote a line
        launcher_says(tmp_path, event(25, GLOO, attempt=0), event(50, "out of memory", attempt=attempt))
        assert summarize(tmp_path).headline.endswith("step is 62, and the launcher reported: out of memory")


def test_a_rank_that_an_elastic_job_went_on_without_is_no_fault(tmp_path):
    first, _ = elastic(tmp_path)
    died = first.lengths.sum() / 1000
    launcher_says(tmp_path, event(died, "rank 0 was killed", attempt=0), event(died + 2, GLOO, attempt=0))
    assert "fault" not in summarize(tmp_path).causes


@pytest.mark.parametrize(("seconds", "causes"), [(30, ["nonfinite", "fault"]), (1, ["fault", "nonfinite"])])
def test_of_a_nan_and_an_error_the_first_leads(tmp_path, seconds, causes):
    nan = dict(kind="nonfinite", model=0, step=50, ranks=[1], parameter="w", overflow=False)
    append(healthy().write(tmp_path), 1, nan, event(seconds, "the loss is not finite"))
    report = summarize(tmp_path)
    assert report.causes == causes and [line.label for line in report.lines].count("Also") == 1
