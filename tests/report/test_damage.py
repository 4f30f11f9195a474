"""Runs that went wrong still get a report, which says what is missing."""

import json
import random
import subprocess
import sys

import pytest

from gradhooks.report.output import publish
from gradhooks.report.summary import summarize
from gradhooks.telemetry import folder
from tests.report.generated import EPOCH, Job, append, cut, event, late, transformer


def test_a_crash_shows_its_error_its_torn_line_and_the_rank_that_stopped(tmp_path, command):
    Job().write(tmp_path)
    cut(tmp_path, 1, lines=4 + 50, extra=700)
    for rank in (0, 2):
        append(
            tmp_path, rank, dict(kind="event", time=EPOCH, level="error", message="rank 1 died", ranks=[1])
        )
    code, out, _ = command(tmp_path)
    headline = "The job met an error. Its last recorded step is 59, and ranks 0, 2 reported: rank 1 died\n"
    assert code == 0 and out.startswith(headline) and "Exposed communication" in out
    assert "last line of rank 1 is torn" in out
    assert "Steps after 49 are missing for rank 1; others reach step 59" in out


def test_the_order_and_spacing_of_fields_do_not_matter(tmp_path):
    expected = summarize(Job().write(tmp_path)).to_json()
    for path in folder.rank_files(tmp_path).values():
        records = map(json.loads, path.read_text().splitlines())
        path.write_text("".join(json.dumps(record, sort_keys=True) + "\n" for record in records))
    assert summarize(tmp_path).to_json() == expected


@pytest.mark.parametrize("gone", [0, 3])
def test_a_missing_rank_is_named_and_the_others_are_still_judged(tmp_path, gone):
    folder.rank_file(Job(ranks=4, delay=late(2, 1)).write(tmp_path), gone).unlink()
    data = summarize(tmp_path).to_json()
    assert (data["ranks"], data["straggler"]) == (4, 2)
    assert f"missing for rank {gone} of 4" in data["notes"][0]


def test_a_rank_with_few_steps_does_not_cost_the_others_theirs(tmp_path):
    cut(Job(delay=late(2, 1)).write(tmp_path), 0, lines=6)
    data = summarize(tmp_path).to_json()
    assert (data["straggler"], data["steady_steps"]) == (2, 40)
    assert any("leave out rank 0" in note for note in data["notes"])


def test_restarts_are_kept_apart(tmp_path, command):
    for job in (Job(delay=late(1, 0)), Job(ranks=2, steps=40, attempt=1), Job(steps=2, attempt=2)):
        job.write(tmp_path)
    data = json.loads(command(tmp_path, "--json")[1])
    assert (data["steps"], data["ranks"], data["straggler"]) == (102, 2, None)
    assert "2 restarts" in data["notes"][0] and "for attempt 1" in data["notes"][0]
    assert summarize(tmp_path, attempt=0).to_json()["straggler"] == 1


def test_each_of_several_wrappers_is_reported(tmp_path, command):
    Job(name="Critic", parameters=transformer()[:3]).write(tmp_path)
    Job(name="Generator", model=1).write(tmp_path)
    out = command(tmp_path)[1]
    assert "wrapper 1 (Generator)" in out and "For Critic, exposed" in out and "--wrapper 0" in out
    assert command(tmp_path, "--wrapper", 0)[1].startswith("This job is healthy")
    assert summarize(tmp_path).to_json()["steps"] == 60


def test_a_run_with_no_steps_says_so(tmp_path, command):
    assert command(folder.create(tmp_path))[1].startswith("No step was recorded")
    cut(Job(ranks=1).write(tmp_path), 0, lines=3)
    data = json.loads(command(tmp_path, "--json")[1])
    assert (data["ranks"], data["steps"], data["step_ms"], data["straggler"]) == (1, 0, None, None)
    assert "nothing to compare" in command(tmp_path, tmp_path)[2]


def test_dropped_records_are_owned_up_to_and_unknown_ones_ignored(tmp_path):
    append(Job().write(tmp_path), 2, dict(kind="dropped", counts={"disk": 12}), dict(kind="from_the_future"))
    [note] = summarize(tmp_path).notes
    assert note.startswith("Rank 2 left out 12 or more records, as the disk was full")


def test_what_is_no_run_folder_gets_a_clear_message(tmp_path, command):
    run = Job(steps=2).write(tmp_path / "runs" / "first")
    (tmp_path / "empty").mkdir()
    messages = {
        tmp_path / "nowhere": "no run folder at",
        tmp_path / "empty": "is not a run folder",
        tmp_path / "runs": f"It holds these runs: {run}",
        run / "run.json": f"Did you mean {run}?",
        run: "format 2, and this gradhooks reads format 1",
    }
    (run / "run.json").write_text('{"format": 2}')
    for path, message in messages.items():
        code, out, errors = command(path)
        assert (code, out) == (2, "") and message in errors


def test_the_verdict_stands_if_its_files_cannot_be_written(tmp_path, command):
    (Job().write(tmp_path) / "report.html").mkdir()
    code, out, errors = command(tmp_path)
    assert code == 0 and out.startswith("Exposed") and "--out" in errors
    assert command(tmp_path, "--out", tmp_path / "elsewhere")[2] == ""
    assert sorted(path.name for path in (tmp_path / "elsewhere").iterdir()) == ["report.html", "trace.json"]


def test_the_files_are_written_even_if_nobody_reads_the_output(tmp_path):
    command = [sys.executable, "-m", "gradhooks", "report", Job().write(tmp_path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert b"Traceback" not in child.stderr.read()
    assert (tmp_path / "report.html").exists() and (tmp_path / "trace.json").exists()


def spoil(value, chance):
    """Replace one thing, somewhere inside."""
    if isinstance(value, dict | list) and value and chance.random() < 0.9:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = spoil(value[key], chance)
        return value
    return chance.choice([None, "x", -1, 0, 1e300, float("nan"), [], {}, [[]], True, 10**30, 5000])


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", range(20))
def test_any_damage_still_gives_a_report(tmp_path, capsys, seed):
    chance = random.Random(seed)
    more = dict(
        input_ms=9, optimizer_ms=5, collective_ms=[1, 0, 0], gc_ms=2, places={"forward": ["line", "a"]}
    )
    more |= dict(reduction_ms=[0, 1, 0], sites={"barrier at a.py:1 in f": [1, 0.9]})
    job = Job(2, chance.choice([1, 3, 8, 20]), transformer(2), first_step=100)
    job.fields = lambda step, _: more | dict(no_grad_ms=5.0 * (step % 3 == 2), extra_reductions=int(step > 0))
    job.write(tmp_path)
    append(tmp_path, 0, event(99, "rank 1 is missing", "warning", stuck=True))
    (tmp_path / folder.DRIVER).write_text(4 * (json.dumps(event(99, "rank 1 exited", attempt=0)) + "\n"))
    append(tmp_path, 1, dict(kind="nonfinite", model=0, step=1, ranks=[1], parameter="w", overflow=False))
    for path in sorted(tmp_path.glob("*.jsonl")):
        lines = []
        for line in path.read_bytes().splitlines():
            spoilt = json.dumps(spoil(json.loads(line), chance), separators=(",", ":")).encode()
            lines.append(chance.choice([line, line, spoilt, spoilt, spoilt, line[:50], b"\0\xff", b""]))
        path.write_bytes(b"\n".join(lines) + b"\n")
    publish(summarize(tmp_path), as_json=True)
    data = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert data["verdict"] and json.loads((tmp_path / "trace.json").read_text())


def test_the_command_imports_neither_torch_nor_ray(tmp_path):
    script = "import sys, gradhooks.report as r; r.print_report(sys.argv[1]); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script, Job().write(tmp_path)], capture_output=True, text=True
    )
    assert done.stdout.startswith("Exposed"), done.stderr
    assert not {"torch", "ray"} & set(done.stdout.splitlines()[-1].split())
