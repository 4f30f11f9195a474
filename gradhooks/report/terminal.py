"""A report in the terminal. Nothing from a run folder is read as markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gradhooks.report.replay import ERROR
from gradhooks.report.summary import Report
from gradhooks.report.text import ms, printable

LABEL_WIDTH = 14


def make_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000  # a log keeps each sentence on one line
    return console


def show(report: Report, console: Console) -> None:
    console.print(
        Text(
            report.headline,
            style="bold green" if report.cause == "healthy" and not report.findings else "bold",
        )
    )
    labelled(console, report.shown_lines, "cyan")
    labelled(console, [("Fault", fault) for fault in report.shown_faults], "red")
    labelled(console, [("Note", note) for note in report.notes], "yellow")
    labelled(console, [("Run", f"{printable(report.run.folder)}: {report.setting}.")], "dim")
    if report.asked or (report.predictions and "communication" in report.causes):
        _predictions(report, console)


def labelled(console: Console, lines: Iterable[tuple[str, str]], style: str) -> None:
    """Sentences beside their labels. A label is not repeated."""
    previous = None
    for label, sentence in lines:
        for part in Text(sentence).wrap(console, max(console.width - LABEL_WIDTH - 2, 20)):
            part.rstrip()
            shown = "" if label == previous else label
            console.print(Text.assemble((f"  {shown:<{LABEL_WIDTH}}", style), part), soft_wrap=True)
            previous = label


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """The first column is text, and the rest are figures."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 2))
    for position, column in enumerate(columns):
        made.add_column(Text(column), justify="right" if position else "left", overflow="fold")
    for row in rows:
        made.add_row(*map(Text, row))
    return made


def prediction_rows(report: Report) -> list[list[str]]:
    """What if, step, exposed, buckets, speed. The measured case leads."""
    analysis = report.analysis
    if analysis is None or not report.predictions:
        return []
    cases = [("as measured", analysis.step_ms, analysis.exposed_ms, len(analysis.buckets))]
    for p in report.predictions:
        cases.append((f"{p.scenario}{' (lossy)' if p.lossy else ''}", p.step_ms, p.exposed_ms, p.buckets))
    return [
        [printable(name), ms(step), ms(exposed), str(buckets), f"{analysis.step_ms / step:.2f}x"]
        for name, step, exposed, buckets in cases
    ]


def _predictions(report: Report, console: Console) -> None:
    console.print()
    console.print(
        table(
            ["What if (predictions)", "median step", "exposed", "buckets", "speed"], prediction_rows(report)
        )
    )
    console.print(Text(f"  {ERROR}", style="dim"))
