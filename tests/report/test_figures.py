"""Each figure has one value, and a loss is what the run would gain without it."""

from dataclasses import replace

import pytest

from gradhooks.report.summary import summarize
from gradhooks.report.terminal import prediction_rows
from gradhooks.report.text import ms, percent
from tests.report.generated import SMALL, Job, late
from tests.report.test_failures import status


def judged(job, path):
    return summarize(job.write(path)).to_json()


def test_exposed_has_one_value(tmp_path):
    job = Job(delay=lambda step, rank: late(2, 1, 20)(step, rank) + late(0, 0, 200, every=29)(step, rank))
    report = summarize(job.write(tmp_path))
    data = report.to_json()
    time, share = ms(data["exposed_ms"]), percent(data["exposed_share"])
    assert report.headline.startswith(f"Exposed communication is {share} of a step ({time} of")
    assert f" {share} exposed" in status(tmp_path) and prediction_rows(report)[0][2] == time
    assert data["wrappers"][0]["exposed_ms"] == data["exposed_ms"]
    parts = [data[f"{part}_ms"] for part in ("wire", "contention", "collective", "gather")]
    assert sum(parts) == pytest.approx(data["exposed_ms"], abs=0.001)
    assert data["seconds"]["communication"] == pytest.approx(58 * data["exposed_ms"] / 1000, rel=0.001)


DELAYS = {
    "in forward": dict(delay=late(1, 1, 90)),
    "all through backward": dict(delay=late(1, 2, 90)),
    "at the end of backward": dict(tail_delay=lambda _, rank: 90 * (rank == 1)),
    "for longer than the link is busy": dict(tail_delay=lambda _, rank: 600 * (rank == 1)),
    "now and then": dict(delay=late(1, 2, 400, every=5)),
    "before a broadcast, and in backward": dict(
        delay=lambda _, rank: [40 * (rank == 1), 0, 90 * (rank == 1)]
    ),
    "with another rank late": dict(
        delay=late(0, 1, 40), tail_delay=lambda _, rank: 200 * (rank == 1), ranks=4
    ),
}


@pytest.mark.parametrize("case", DELAYS)
def test_a_late_rank_is_charged_what_the_run_would_gain_without_it(tmp_path, case):
    prompt = Job(ranks=DELAYS[case].get("ranks", 2), gbit=0.8, noise_ms=0.1, broadcast="broadcast" in case)
    job = replace(prompt, **DELAYS[case])
    truth, data = judged(prompt, tmp_path / "prompt"), judged(job, tmp_path / "late")
    added_ms = job.lengths[2:].mean() - prompt.lengths[2:].mean()
    assert data["straggler"] == 1 and data["late_ms"] == pytest.approx(added_ms, abs=1)
    assert data["exposed_ms"] == pytest.approx(truth["exposed_ms"], abs=1)
    says_so = any("hidden behind communication" in line for line in data["verdict"])
    assert says_so == (case not in ("in forward", "for longer than the link is busy"))


def test_with_no_bucket_timings_the_other_steps_show_what_is_hidden(tmp_path):
    prompt = Job(ranks=2, gbit=0.8, noise_ms=0.1, fields=lambda *_: {"buckets": []})
    job = replace(prompt, delay=late(1, 2, 250, every=5))
    truth, data = judged(prompt, tmp_path / "prompt"), judged(job, tmp_path / "late")
    assert data["late_ms"] == pytest.approx(data["mean_step_ms"] - truth["mean_step_ms"], abs=1)
    assert data["slowest_steps"][0]["lost_ms"] == pytest.approx(job.lengths.max() - truth["step_ms"], abs=2)


@pytest.mark.parametrize(("phase", "cost_ms"), [("input_ms", 0), ("optimizer_ms", 40)])
def test_a_delay_behind_an_overlapped_gather_costs_nothing(tmp_path, phase, cost_ms):
    def fields(_, rank):
        own = {"input_ms": 10, "optimizer_ms": 10} | {phase: 10 + 40 * rank}
        return own | {"gather_ms": [0, 100 + cost_ms - 40 * rank, 0], "forward_start": 20 + 40 * rank}

    job = Job(2, 60, SMALL, gbit=25, work_ms=(20, 220 + cost_ms, 240), noise_ms=0.1, fields=fields)
    job.config = {"optimizer": {"shard": True, "overlap": True}}
    data = judged(job, tmp_path)
    assert [data["late_ms"], data["gather_ms"]] == pytest.approx([cost_ms, 100], abs=1)


def test_with_two_ranks_the_late_one_does_not_set_the_standard(tmp_path):
    data = judged(Job(2, 60, SMALL, gbit=25, noise_ms=0.1, delay=late(1, 1, 100)), tmp_path)
    assert [step["lost_ms"] for step in data["slowest_steps"]] == pytest.approx([100] * 10, abs=1)
    assert [data["late_ms"], data["late_ms_by_rank"]["1"]] == pytest.approx([100, 100], abs=1)
    assert data["forward_ms"] == pytest.approx(120, abs=1)


def test_waiting_for_the_reductions_of_earlier_passes_is_communication(tmp_path):
    job = Job(2, 60, SMALL, gbit=25, work_ms=(4, 500, 120), noise_ms=0.1)
    job.fields = lambda *_: {"extra_reductions": 3, "reduction_ms": [0, 300, 0]}
    data = judged(job, tmp_path)
    assert data["cause"] == "communication" and any("gradients 4 times" in line for line in data["verdict"])
    assert [data["wire_ms"], data["forward_ms"]] == pytest.approx([301, 200], abs=1)


def with_collectives(sites):
    """Rank 1 is 50 ms late, which rank 0 sits out in the first of 100 ms of collectives."""

    def fields(step, rank):
        waited = 50 * (rank == 0)
        calls = {"barrier at a.py:1 in f": [1, 10 + waited], "all_gather at \x1b[2Jb.py:2 in loss": [6, 90]}
        found = {"sites": calls | sites} if sites is not None and step % 3 == 0 else {}
        return found | {"collective_ms": [0, 100 + waited, 0]}

    return Job(2, 60, SMALL, gbit=25, work_ms=(4, 270, 120), noise_ms=0.1, fields=fields)


def test_the_costliest_call_sites_are_named_and_not_charged_for_a_late_rank(tmp_path):
    damaged = {"a": [1], "b": "x", "c": [1, float("nan")], "d": [1, -5], "e": [1, 1e300]}
    data = judged(with_collectives(damaged), tmp_path)
    assert [(each["calls"], round(each["ms"])) for each in data["call_sites"]] == [(6, 90), (1, 10)]
    assert r"Collectives: all_gather at \x1b[2Jb.py:2 in loss: 6 calls and 90 ms a step." in data["verdict"]
    assert not any("own collectives less often" in line for line in data["verdict"])


def test_a_folder_with_no_call_sites_gets_general_advice(tmp_path):
    data = judged(with_collectives(None), tmp_path)
    assert data["call_sites"] == [] and any("own collectives less often" in line for line in data["verdict"])
