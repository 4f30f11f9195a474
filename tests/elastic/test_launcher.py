"""`gradhooks run --nnodes MIN:MAX`, on real Ray clusters."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.elastic.jobs import TRAIN
from tests.launch.jobs import GRADHOOKS, as_in_a_terminal, until

pytestmark = pytest.mark.ray


@pytest.fixture
def launch(start, logs):
    return lambda flags, *words, **options: start(
        *GRADHOOKS, "run", "--out=run", *flags.split(), TRAIN, logs.folder, *words, **options
    )


@pytest.fixture
def submit(cluster, start, logs, work):
    def submit(flags, *words):
        run = [*GRADHOOKS, "run", "--out=run", f"--address={cluster.address}", *flags.split()]
        return start(*cluster.head.enter(work), *run, TRAIN, logs.folder, *words, env=cluster.token)

    return submit


def await_step(job, logs, world):
    logs.await_step(world, lambda: job.process.poll() is None)


@pytest.mark.slow
def test_a_killed_rank_is_replaced_and_the_report_tells_of_it(launch, logs, start):
    logs.hold()
    job = launch("--nnodes=1:2", "--at=7:0:kill")
    await_step(job, logs, world=1)
    await_step(job, logs, world=2)
    logs.release()
    job.finish()

    logs.assert_undisturbed()
    survivor = logs("enters", rank=1, step=0)[0]["pid"]
    assert [each["world"] for each in logs("enters", pid=survivor)] == [2, 1, 2]
    report = json.loads(start(*GRADHOOKS, "report", "run", "--json").finish().stdout)
    loss, join = report["membership"]
    assert (loss["step"], loss["ranks"], loss["left"][0]["rank"]) == (7, 1, 0)
    assert (join["step"], join["joined"][0]["rank"]) == (logs("enters")[-1]["step"], 1)
    assert report["restarts"] == 0 and report["seconds"]["membership"] > 0
    assert report["steps"] == logs("ends")[0]["step"]
    assert "After step 6" in job.stdout and "rank 0 on node 0 was killed by SIGKILL" in job.stdout


@pytest.mark.slow
def test_an_error_in_the_script_ends_the_job_with_its_traceback(launch, logs):
    job = launch("--nnodes=1:2", "--at=7:1:raise").finish(1)
    ending = job.stderr.rpartition("gradhooks: ")[2]
    assert "rank 1" in ending and "ValueError: a bad batch" in ending and "in run\n" in ending
    assert len(logs("starts")) == 2


@pytest.mark.slow
def test_a_rank_that_fails_again_and_again_is_given_up(launch, logs):
    logs.hold()
    job = launch("--nnodes=1:2", "--at=7:1:kill", "--bad-joiners")
    until(lambda: "is not replaced again" in job.stderr or job.process.poll() is not None)
    await_step(job, logs, world=1)
    logs.release()

    assert "this node is broken" in job.finish().stderr and len(logs("starts")) == 2 + 3
    logs.assert_undisturbed()


@pytest.mark.slow
def test_with_every_rank_lost_it_falls_back_on_the_checkpoint(launch, logs):
    job = launch("--nnodes=1:1 --max-restarts=1", "--at=7:0:kill", "--checkpoint").finish()
    assert "not elastic" not in job.stderr
    assert "restart 1 of 1" in job.stderr and [each["step"] for each in logs("enters")] == [0, 5]
    logs.assert_undisturbed()


def test_a_sharded_optimizer_is_refused_before_any_rank_starts(launch, logs):
    assert "a lost rank takes its share" in launch("--nnodes=1:2 --set=optimizer.shard=true").finish(2).stderr
    assert not logs("starts")


@pytest.mark.slow
def test_a_script_with_no_elastic_loop_runs_and_fails_as_ever(start):
    script = Path(__file__).parents[1] / "launch/scripts/resumable.py"
    job = start(*GRADHOOKS, "run", "--nnodes=1:2", script, ".", "kill").finish(137)
    assert "was killed by SIGKILL" in job.stderr and job.stderr.count("this job is not elastic") == 1


@pytest.mark.slow
def test_ctrl_c_ends_every_process(launch, logs):
    logs.hold()
    job = launch("--nnodes=1:2", "--at=7:0:kill", preexec_fn=as_in_a_terminal)
    until(lambda: len(logs("starts")) == 3)
    os.killpg(job.process.pid, signal.SIGINT)
    job.finish(130)
    until(lambda: not job.processes(), 10)


@pytest.mark.slow
def test_the_demo_kills_a_rank_and_trains_on(start, device):
    env = {"CUDA_VISIBLE_DEVICES": None} if device == "cuda" else {}
    job = start(*GRADHOOKS, "demo", "--kill-rank", "--steps=30", env=env).finish()
    assert "killing this process at step 10" in job.stdout and "step 30/30" in job.stdout
    assert "After step 9" in job.stdout and "entry.py" not in job.stdout


@pytest.mark.slow
def test_the_example_runs(start):
    example = Path(__file__).parents[2] / "examples/elastic.py"
    assert "done after 48 steps" in start(*GRADHOOKS, "run", "--nnodes=1:2", example).finish().stdout


@pytest.mark.slow
def test_the_complete_example_resumes_after_a_kill_with_the_losses_of_one_process(start, work):
    def losses(output):
        return dict(re.findall(r"epoch (\d+): validation loss (\S+)", output))

    example = Path(__file__).parents[2] / "examples/variable_lengths.py"
    alone = start(sys.executable, example, "alone").finish().stdout
    # This process dies as it is about to put its fourth file in place.
    dying = (
        "import itertools, os, runpy, sys; replace, calls = os.replace, itertools.count(); sys.argv.pop(0); "
        "os.replace = lambda *paths: os._exit(9) if next(calls) == 3 else replace(*paths); "
        "runpy.run_path(sys.argv[0])"
    )
    before = start(sys.executable, "-c", dying, example, "killed").finish(9).stdout
    after = start(*GRADHOOKS, "run", "--nnodes=1:2", example, work / "killed").finish().stdout

    expected, found = losses(alone), losses(before) | losses(after)
    assert "0" not in losses(after) and 3 < len(expected) < 30 and found.keys() == expected.keys()
    assert [*map(float, found.values())] == pytest.approx([*map(float, expected.values())], abs=2e-4)


@pytest.mark.slow
def test_a_new_node_joins_and_a_drained_one_leaves_between_two_steps(cluster, submit, logs, start):
    cluster.wait_until_up(first := cluster.add_worker())
    logs.hold()
    job = submit("--nnodes=1:2")
    await_step(job, logs, world=1)
    second = cluster.add_worker()
    await_step(job, logs, world=2)
    start(*cluster.drain(first), env=cluster.environment()).finish()
    await_step(job, logs, world=1)
    logs.release()

    assert "left between two steps, since Ray is draining its node" in job.finish().stderr
    assert [end["host"] for end in logs("ends")] == [second]
    began, joined = logs("starts", host=second)[0]["time"], logs("enters", host=second)[0]["time"]
    assert any(began < each["time"] < joined for each in logs("steps", host=first))
    assert logs("steps", host=first)[-1]["step"] == logs("enters")[-1]["step"]
    logs.assert_undisturbed()


@pytest.mark.slow
def test_below_the_least_the_job_waits_says_so_and_fails(cluster, submit, logs):
    cluster.wait_until_up(cluster.add_worker(), lost := cluster.add_worker())
    logs.hold()
    job = submit("--nnodes=2:3 --wait=5")
    await_step(job, logs, world=2)
    cluster.workers[lost].power_off()

    assert "waiting for more nodes, 0 of 5 s so far" in job.finish(1).stderr
    assert "there were still only 1 of the 2 ranks" in job.stderr.rpartition("gradhooks: ")[2]
    assert not logs("steps", world=1)
