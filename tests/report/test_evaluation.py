"""Passes under no_grad are compute where most steps have them, and otherwise evaluation, which is no loss."""

import numpy as np
import pytest

from gradhooks.report.summary import summarize
from tests.report.generated import SMALL, Job, evaluating

HEALTHY = dict(parameters=SMALL, gbit=25, work_ms=(4, 60, 120), steps=101)


def judged(job, path):
    return summarize(job.write(path)).to_json()


def lines(data, label):
    return " ".join(line for line in data["verdict"] if line.startswith(f"{label}: "))


def assert_no_loss(data, job, seconds):
    assert (data["cause"], data["straggler"]) == ("healthy", None), data["verdict"]
    assert data["seconds"]["evaluation"] == pytest.approx(seconds, rel=0.02)
    assert data["wall_seconds"] == pytest.approx(job.lengths.sum() / 1000, rel=0.001)
    assert data["most_to_gain"] < 1.03 and data["seconds"]["pauses"] == 0
    assert max(step["step_ms"] for step in data["slowest_steps"]) < 1.2 * data["step_ms"]
    assert data["p99_step_ms"] < 1.2 * data["step_ms"] and " took " not in lines(data, "Steps")


@pytest.mark.parametrize("usual_ms", [0, 300])
def test_validation_with_its_loader_is_a_part_of_its_own(tmp_path, usual_ms):
    job = evaluating(Job(**HEALTHY), 2000, usual_ms=usual_ms, loader_ms=700)
    data = judged(job, tmp_path)
    assert_no_loss(data, job, 4 * 2.7)
    assert "in 4 of 99 steps" in lines(data, "Evaluation") and "Only" not in lines(data, "Evaluation")


@pytest.mark.parametrize(("ranks", "broadcast"), [(2, False), (3, True)])
def test_the_wait_for_a_rank_that_evaluates_alone_is_evaluation(tmp_path, ranks, broadcast):
    job = evaluating(Job(**HEALTHY, ranks=ranks, broadcast=broadcast), 2000, ranks=[0], loader_ms=500)
    data = judged(job, tmp_path)
    assert_no_loss(data, job, 4 * 2.5)
    assert data["evaluating_ranks"] == [0] and "Only rank 0 evaluates" in lines(data, "Evaluation")


def test_a_long_run_has_only_some_evaluations_on_disk_and_counts_them_all(tmp_path):
    job = evaluating(Job(**HEALTHY | dict(ranks=2, steps=6001)), 30_000)
    assert_no_loss(judged(job, tmp_path), job, 240 * 30)


def test_the_collectives_of_an_evaluation_belong_to_it(tmp_path):
    job = Job(**HEALTHY, delay=lambda step, _: [1500 * (step % 25 == 24), 0, 0])
    job.fields = lambda step, _: (
        dict(no_grad_ms=500, input_ms=4, collective_ms=[1000, 0, 0]) if step % 25 == 24 else dict(input_ms=4)
    )
    data = judged(job, tmp_path)
    assert_no_loss(data, job, 4 * 1.5)
    assert data["collective_ms"] == 0


def test_a_checkpoint_in_the_same_step_is_still_a_pause(tmp_path):
    job = evaluating(Job(**HEALTHY), 1000, loader_ms=2000)
    times = job.fields
    saving = {"places": {"before_forward": ["checkpoint", "train.py:9 in main"]}}
    job.fields = lambda step, rank: times(step, rank) | (saving if step % 25 == 24 else {})
    data = judged(job, tmp_path)
    assert (data["causes"], data["blame"]["doing"]) == (["pauses"], "checkpoint")
    assert [data["seconds"][part] for part in ("evaluation", "pauses")] == pytest.approx([4, 8], rel=0.02)
    slowest = data["slowest_steps"][0]
    assert [slowest["evaluation_ms"], slowest["lost_ms"]] == pytest.approx([1000, 2000], rel=0.02)


def test_passes_that_every_step_has_are_compute_however_they_vary(tmp_path):
    def generating(step):
        return 2000 * np.random.default_rng(step).lognormal(0, 0.4)

    job = Job(**HEALTHY, delay=lambda step, _: [generating(step), 0, 0])
    job.fields = lambda step, _: dict(no_grad_ms=generating(step), input_ms=4)
    data = judged(job, tmp_path)
    assert data["cause"] == "healthy" and data["seconds"]["evaluation"] == data["seconds"]["pauses"] == 0
    assert data["seconds"]["compute"] == pytest.approx(job.lengths[2:].sum() / 1000, rel=0.01)


def test_in_an_older_folder_a_pause_inside_the_model_before_forward_is_evaluation(tmp_path):
    job = Job(**HEALTHY, delay=lambda step, _: [2000 * (step % 25 == 24), 0, 0])
    seen = {"places": {"before_forward": ["model", "train.py:9 in validate"]}}
    job.fields = lambda step, _: seen if step % 25 == 24 else {}
    assert_no_loss(judged(job, tmp_path), job, 4 * 2)
    job.fields = lambda step, _: seen | {"gc_ms": 2000} if step % 25 == 24 else {}
    assert judged(job, tmp_path / "collector")["seconds"]["evaluation"] == 0
