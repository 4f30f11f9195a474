"""`gradhooks run` on a script that knows nothing of gradhooks."""

import pytest

from gradhooks.launch.events import Failure
from gradhooks.report.compare import Comparison
from gradhooks.report.summary import summarize
from tests.launch.jobs import GRADHOOKS, SCRIPTS


def run(start, out, *options, ending="well", code=0):
    launch = "run", "--launcher", "torchrun", "--nproc-per-node", 2, "--out", out
    return start(*GRADHOOKS, *launch, *options, SCRIPTS / "stock.py", ending).finish(code)


@pytest.mark.slow
def test_a_stock_ddp_job_gets_a_report_that_can_be_compared_with_ours(start, work):
    job = run(start, "watched", "--set", "watchdog.warn_after=1", ending="long barrier")
    assert "has waited" in job.stderr and "watched under stock DDP" in job.stdout
    assert "--replace-ddp: predicted step" in job.stdout
    assert "--replace-ddp --set optimizer.shard=true --set optimizer.overlap=true: predicted" in job.stdout
    watched = summarize(work / "watched")
    assert watched.steps == 30 and "fault" not in watched.causes

    run(start, "ours", "--replace-ddp")
    ours = summarize(work / "ours")
    assert (ours.steps, len(ours.run.attempts)) == (30, 1)
    assert Comparison(watched, ours).differences["reduced by"] == ["ddp", "gradhooks"]


@pytest.mark.slow
def test_no_watch_leaves_the_job_alone(start):
    job = run(start, "plain", "--no-watch")
    assert "no report" in job.stderr


@pytest.mark.slow
def test_the_report_of_a_crashed_job_leads_with_the_backends_words(start, work):
    run(start, "crashed", ending="crash", code=134)
    report = summarize(work / "crashed")
    assert report.cause == "fault" and "rank 1" in report.headline
    assert "Watchdog caught collective operation timeout" in report.headline


def test_a_failures_cause_is_its_last_error_without_the_traceback():
    output = (
        "Traceback (most recent call last):\n  File 'a.py', line 1\nKeyError: 1\n\nDuring handling:\n\n"
        "[rank0]: Traceback (most recent call last):\n[rank0]:   File 'a.py', line 2\n[rank0]:     f()\n"
        "[rank0]: DistBackendError: NCCL error in: NCCLUtils.cpp\n[rank0]: ncclRemoteError: a peer exited\n"
    )
    cause = "rank 0 exited: DistBackendError: NCCL error in: NCCLUtils.cpp ncclRemoteError: a peer exited"
    assert Failure("rank 0 exited", 1, 0, output).cause == cause
    assert Failure("rank 0 was killed", 1, 0, "step 5\nstep 6\n").cause == "rank 0 was killed"
