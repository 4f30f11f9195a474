"""Where the time goes, on simulated jobs whose truth is known."""

import numpy as np
import pytest

from gradhooks.report.summary import summarize
from tests.report.generated import EPOCH, SMALL, Job, append, late

HEALTHY = dict(parameters=SMALL, gbit=25, work_ms=(4, 60, 120), steps=200)


def at_random(phase, ms, chance):
    def delay(step, rank):
        return np.eye(3)[phase] * ms * (np.random.default_rng([step, rank]).random() < chance)

    return delay


def lengths(spread):
    def delay(step, rank):
        return np.array([0, 60, 120]) * (
            np.random.default_rng([step, rank]).lognormal(-(spread**2) / 2, spread) - 1
        )

    return delay


def seen(kind):
    return lambda step, rank: {"places": {"before_forward": [kind, "train.py:7 in main"]}} if step % 3 else {}


CASES = {  # changes to a healthy job: cause, ranks, phase
    "steady input": (dict(work_ms=(360, 60, 120)), "input", [], "before_forward"),
    "input that varies": (
        dict(
            delay=lambda *at: [np.random.default_rng(at).exponential(150), 0, 0], fields=seen("data_loader")
        ),
        "input",
        [],
        "before_forward",
    ),
    "input at each epoch": (
        dict(delay=lambda step, _: [2000 * (step % 20 == 9), 0, 0]),
        "input",
        [],
        "before_forward",
    ),
    "a loader that stalls": (
        dict(delay=at_random(0, 600, 0.1), fields=seen("data_loader")),
        "input",
        [],
        "before_forward",
    ),
    "pauses between steps": (
        dict(delay=at_random(0, 600, 0.1), broadcast=True),
        "pauses",
        [],
        "before_forward",
    ),
    "pauses in backward": (dict(delay=at_random(2, 600, 0.1)), "pauses", [], "backward"),
    "rare pauses on many ranks": (dict(ranks=32, delay=at_random(1, 600, 0.01)), "pauses", [], "forward"),
    "one long pause": (dict(delay=lambda *at: [0, 30_000 * (at == (77, 2)), 0]), "pauses", [2], "forward"),
    "all save together": (
        dict(delay=lambda step, _: [2000 * (step % 20 == 9), 0, 0], fields=seen("checkpoint")),
        "pauses",
        [],
        "before_forward",
    ),
    "one rank pauses": (dict(delay=late(1, 1, 900, every=10)), "late_rank", [1], "forward"),
    "one of two pauses": (dict(ranks=2, delay=late(0, 0, 900, every=10)), "late_rank", [0], "before_forward"),
    "a slow rank": (dict(delay=late(2, 2, 100)), "late_rank", [2], "backward"),
    "a rank that slows down": (
        dict(delay=lambda step, rank: np.array([0, 60, 120]) * (rank == 1 and step > 90)),
        "late_rank",
        [1],
        "backward",
    ),
    "uneven lengths": (dict(ranks=4, steps=600, delay=lengths(0.5)), "uneven", [], "backward"),
    "a long run with pauses": (dict(steps=9000, delay=at_random(1, 900, 0.03)), "pauses", [], "forward"),
    "a long run with a late rank": (
        dict(steps=9000, delay=late(1, 0, 9000, every=97)),
        "late_rank",
        [1],
        "before_forward",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_parts_add_up_and_the_largest_loss_leads(tmp_path, case):
    changes, cause, ranks, phase = CASES[case]
    job = Job(**HEALTHY | changes)
    data = summarize(job.write(tmp_path)).to_json()
    assert (data["causes"], data["blame"]["ranks"], data["blame"]["phase"]) == ([cause], ranks, phase)
    assert not data["healthy"] and data["straggler"] == (ranks[0] if cause == "late_rank" else None)
    steps = job.lengths[2:]
    assert data["mean_step_ms"] == pytest.approx(steps.mean(), rel=0.001)
    assert data["p99_step_ms"] == pytest.approx(np.quantile(steps, 0.99, method="inverted_cdf"), rel=0.02)
    assert data["most_to_gain"] == pytest.approx(steps.mean() / 187, rel=0.05)
    assert sum(data["seconds"].values()) == pytest.approx(job.lengths.sum() / 1000, rel=0.001)
    assert data["slowest_steps"][0]["step_ms"] == pytest.approx(steps.max(), abs=0.01)


def test_a_slow_link_is_communication_in_bursts_too(tmp_path):
    job = Job(**HEALTHY)

    def congested(step, rank):
        return {"end": job.lengths[step] + 900, "exposed_ms": 902.0} if step % 10 == 5 else {}

    job.fields = congested
    report = summarize(job.write(tmp_path))
    assert report.causes == ["communication"] and report.analysis.slowest[0].blame.phase == "communication"
    assert any("slow in bursts" in line.text for line in report.lines)


def test_the_collector_is_no_slow_link_when_it_runs_during_the_wait(tmp_path):
    job = Job(**HEALTHY)

    def collects(step, rank):
        stalled = {"end": job.lengths[step] + 900, "exposed_ms": 902.0, "gc_ms": 900 * (rank == step % 3)}
        return stalled if step % 10 == 5 else {}

    job.fields = collects
    data = summarize(job.write(tmp_path)).to_json()
    assert (data["causes"], data["blame"]["doing"]) == (["pauses"], "gc")


@pytest.mark.parametrize("fields", [lambda *_: {"input_ms": 2, "optimizer_ms": 98}, seen("model")])
def test_work_between_steps_is_not_input(tmp_path, fields):
    job = Job(**HEALTHY | dict(work_ms=(100, 60, 120), fields=fields))
    assert summarize(job.write(tmp_path)).cause == "healthy"


def test_noise_alone_raises_no_alarm(tmp_path):
    for number in range(20):
        job = Job(**HEALTHY | dict(ranks=2 + number % 7, steps=10 + 7 * number, noise_ms=4))
        assert summarize(job.write(tmp_path / str(number))).cause == "healthy"


def test_many_small_losses_are_not_healthy(tmp_path):
    job = Job(**HEALTHY | dict(latency_ms=12.5, noise_ms=13, delay=at_random(1, 300, 0.025)))
    report = summarize(job.write(tmp_path))
    assert max(report.analysis.account.share(part) for part in ("communication", "late_rank", "pauses")) < 0.1
    assert report.cause != "healthy"


def test_a_single_rank_can_wait_for_input_too(tmp_path):
    assert summarize(Job(**HEALTHY | dict(ranks=1, work_ms=(360, 60, 120))).write(tmp_path)).cause == "input"


def test_a_restart_costs_the_gap_and_what_its_first_steps_take_beyond_the_usual(tmp_path):
    first, second = (Job(**HEALTHY | dict(steps=60, attempt=number)) for number in range(2))
    first.delay, second.delay = late(1, 1, 100), lambda step, _: [0, 3000 * (step == 0), 0]
    report = summarize(second.write(first.write(tmp_path)))
    data = report.to_json()
    lost = 40 + 3 - first.lengths.sum() / 1000
    assert data["cause"] == "restarts" and data["seconds"]["restarts"] == pytest.approx(lost, abs=0.01)
    assert data["wall_seconds"] == pytest.approx(40 + second.lengths.sum() / 1000, abs=0.01)
    assert any(line.startswith("Attempt 0: Rank 1 holds the job up") for line in data["verdict"])
    assert summarize(tmp_path, attempt=1).cause == "healthy"


def nonfinite(step, ranks, overflow=False):
    return dict(
        kind="nonfinite", model=0, step=step, ranks=ranks, parameter=f"p{ranks[0]}", overflow=overflow
    )


def test_a_nan_leads_whatever_else_is_lost_and_an_overflow_is_no_fault(tmp_path):
    Job(**HEALTHY).write(tmp_path)
    for rank in range(3):
        append(tmp_path, rank, nonfinite(0, [0, 1], True), nonfinite(1, [2], True))
    data = summarize(tmp_path).to_json()
    assert (data["cause"], data["overflows"], data["nonfinite"]) == ("healthy", 2, None)

    path = Job(delay=late(0, 1, 300)).write(tmp_path / "sick")
    for rank, step in enumerate((58, 57, 57)):  # as each finds on its own, at the end of a CUDA job
        append(path, rank, nonfinite(step, [rank]))
    data = summarize(path).to_json()
    assert (
        data["causes"][:2] == ["nonfinite", "late_rank"] and "step 57 on rank 1, in p1" in data["verdict"][0]
    )
    assert data["nonfinite"] == dict(step=57, rank=1, ranks=[1, 2], parameter="p1", wrapper=0, attempt=0)


@pytest.mark.parametrize(
    ("level", "seconds", "cause"),
    [("error", 5, "fault"), ("warning", 99, "fault"), ("warning", 5, "healthy")],
)
def test_a_job_that_failed_or_is_stuck_is_not_healthy(tmp_path, level, seconds, cause):
    event = dict(kind="event", time=EPOCH + seconds, level=level, message="rank 1 is missing", ranks=[1])
    append(Job(**HEALTHY).write(tmp_path), 0, event)
    assert summarize(tmp_path).cause == cause
