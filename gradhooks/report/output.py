"""Prints a report, and writes its files."""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO

from gradhooks.report import terminal
from gradhooks.report.page import render
from gradhooks.report.summary import Report
from gradhooks.report.text import printable
from gradhooks.report.trace import write_trace


def publish(report: Report, *, as_json: bool = False, out: Path | None = None) -> None:
    """The files go to `out`, or else the run's folder. Failing to write them is only a warning."""
    console = terminal.make_console()
    if as_json:
        print(json.dumps(report.to_json(), indent=2))
    else:
        terminal.show(report, console)
    page, trace = ((out or report.run.folder) / name for name in ("report.html", "trace.json"))
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        _replace(page, lambda file: file.write(render(report)))
        whole = _replace(trace, lambda file: write_trace(report.run, file))
    except OSError as error:
        reason = f"cannot write the report's files to {page.parent}: {error.strerror or error}"
        print(f"gradhooks: {reason}. Name another folder with `gradhooks report --out`.", file=sys.stderr)
        return
    if not as_json:
        part = "" if whole else " (the run's start and end only)"
        console.print(f"\nCharts: {printable(page)}\nPerfetto: {printable(trace)}{part}", soft_wrap=True)


def _replace(path: Path, write: Callable[[IO[str]], object]) -> object:
    """So that nobody opens half a file."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(partial, "w", encoding="utf-8") as file:
            result = write(file)
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    return result
