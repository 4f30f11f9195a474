import io
import re

from rich.console import Console

from gradhooks.report import live
from gradhooks.telemetry import folder
from tests.report.generated import SMALL, Job, append, late


def test_the_tail_follows_a_growing_folder_and_a_restart(tmp_path):
    whole, growing = Job(delay=late(2, 1)).write(tmp_path / "whole"), tmp_path / "growing"
    tail = live.Tail(growing)
    tail.read()
    assert tail.status() is None
    growing.mkdir()
    statuses = []
    for share in (0.33, 1.0):  # the first cut falls in mid-line
        for rank, path in folder.rank_files(whole).items():
            data = path.read_bytes()
            folder.rank_file(growing, rank).write_bytes(data[: int(len(data) * share)])
        tail.read()
        statuses.append(tail.status())
    assert statuses[0].startswith("step 17, ")
    assert re.fullmatch(r"step 59, 55\d ms a step, 26% exposed, rank 2 late by (29|30) ms", statuses[1])
    Job(steps=7, attempt=1).write(growing)
    tail.read()
    assert tail.status().startswith("step 66, ") and tail.status().endswith("no late rank, attempt 1")


def test_the_line_names_what_the_report_would(tmp_path):
    Job(parameters=SMALL, work_ms=(400, 60, 140)).write(tmp_path)
    append(tmp_path, 1, dict(kind="nonfinite", model=0, step=7, ranks=[1], parameter="w", overflow=False))
    tail = live.Tail(tmp_path)
    tail.read()
    assert re.fullmatch(
        r"step 59, NaN or infinity at step 7 on rank 1, 60\d ms a step, 66% waiting for input, .*",
        tail.status(),
    )


def test_with_no_terminal_it_prints_a_plain_line_now_and_then(tmp_path, capsys):
    with live.LiveView(Job().write(tmp_path)) as view:
        view.print("[rank 0] [bold]loss[/bold] :smile:")
        view.update()
        Job(steps=5, attempt=1).write(tmp_path)
        view.update()
    log, status = capsys.readouterr().out.splitlines()
    assert log == "[rank 0] [bold]loss[/bold] :smile:"
    assert status.startswith("gradhooks: step 59, ")


def test_on_a_terminal_the_status_stays_under_the_log(tmp_path):
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=True, width=80, _environ={"TERM": "xterm"})
    with live.LiveView(Job().write(tmp_path), console) as view:
        view.update()
        view.print("[rank 0] [bold]loss[/bold]")
    before, after = screen.getvalue().split("[rank 0] [bold]loss[/bold]\n")
    assert "step 59" in before and "step 59" in after
    assert "\x1b[?25h" in after  # the cursor is back
