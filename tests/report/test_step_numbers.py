"""A step has one number, through accumulation, restarts and changes of ranks."""

import pytest

from gradhooks.report.summary import summarize
from gradhooks.telemetry import folder
from tests.report.generated import EPOCH, SMALL, Job, append, cut, elastic
from tests.report.test_failures import status
from tests.report.test_trace import export, slices


def nan(step):
    return dict(kind="nonfinite", model=0, step=step, ranks=[1], parameter="w", overflow=False)


@pytest.mark.parametrize(("recorded", "first"), [(1000, 1000), (None, 10), (0, 10), (-4, 10), ("x", 10)])
def test_steps_count_on_after_a_restart(tmp_path, recorded, first):
    Job(steps=10, parameters=SMALL).write(tmp_path)
    job = Job(parameters=SMALL, attempt=1, first_step=recorded)
    job.delay = lambda step, rank: [5000 * ((step, rank) == (40, 0)), 30 * (rank == 2), 0]
    cut(job.write(tmp_path), 2, lines=14 + 4 + 58)
    append(tmp_path, 1, nan(7))
    data = summarize(tmp_path).to_json()
    assert (data["nonfinite"]["step"], data["slowest_steps"][0]["step"]) == (first + 7, first + 40)
    assert first <= data["lateness"]["step"] < first + 60 and data["attempts"][1]["first_step"] == first
    assert f"Steps after {first + 57:,} are missing for rank 2" in " ".join(data["notes"])
    assert status(tmp_path).startswith(f"step {first + 59:,}, NaN or infinity at step {first + 7:,} ")
    traced = {event["args"]["step"] for event in slices(export(tmp_path))}
    assert traced == {*range(10), *range(first, first + 60)}


def test_a_departure_has_one_cost_and_the_steps_count_on(tmp_path):
    first, second = elastic(tmp_path)
    data = summarize(tmp_path).to_json()
    assert data["seconds"]["membership"] == data["membership"][0]["seconds"] == 0.399
    assert data["wall_seconds"] == pytest.approx(
        0.45 + (first.lengths.sum() + second.lengths.sum()) / 1000, abs=0.01
    )
    [line] = [line for line in data["verdict"] if line.startswith("Membership")]
    assert line.startswith("Membership: After step 11, ") and "That cost 399 ms" in line
    assert line.endswith("The ranks were renumbered: ranks 1 to 2 became 0 to 1.")
    assert [attempt["first_step"] for attempt in data["attempts"]] == [0, 12]


def test_the_change_says_where_steps_go_on_if_no_rank_recorded_the_last_ones(tmp_path):
    elastic(tmp_path)
    changes = tmp_path / folder.MEMBERSHIP
    changes.write_text(changes.read_text().replace('"step":12', '"step":15'))
    assert summarize(tmp_path).to_json()["attempts"][1]["first_step"] == 15
    assert status(tmp_path).startswith("step 44, ")


def test_passes_that_were_taken_for_steps_are_replaced_by_the_step_they_make_up(tmp_path):
    job = Job(steps=8, parameters=SMALL)
    job.write(tmp_path)
    append(tmp_path, 1, nan(5))
    for rank in range(job.ranks):
        steps = zip(range(3), job._simulate(), strict=False)
        _, second, third = (job._record(number, rank, *step) for number, step in steps)
        append(tmp_path, rank, second | {"recount": True}, second | {"passes": 8}, third | {"passes": 8})
    data = summarize(tmp_path).to_json()
    assert (data["steps"], data["nonfinite"]["step"]) == (3, 0) and status(tmp_path).startswith("step 2, ")


def test_a_new_process_group_is_no_restart(tmp_path):
    def open_group(run_id, seconds):
        for rank in range(3):
            start = dict(kind="start", run_id=run_id, attempt=0, rank=rank, world=3, pid=1)
            append(tmp_path, rank, start | dict(host=f"node{rank}", clock_offset=0, time=EPOCH + seconds))

    folder.claim(tmp_path)
    open_group("watched", -5)
    Job(steps=30, parameters=SMALL).write(tmp_path)
    open_group("idle", 20)
    data = summarize(tmp_path).to_json()
    assert (len(data["attempts"]), data["restarts"], data["notes"]) == (1, 0, [])
    Job(steps=30, parameters=SMALL, start_seconds=30, start=lambda _: {"run_id": "again"}).write(tmp_path)
    data = summarize(tmp_path).to_json()
    assert [attempt["first_step"] for attempt in data["attempts"]] == [0, 30]
    assert (data["restarts"], data["seconds"]["restarts"], data["seconds"]["membership"]) == (0, 0, 0)
