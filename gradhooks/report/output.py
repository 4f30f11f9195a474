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
    """The files go to `out`, or else the run's folder. They come first, as a pipe may close at any line."""
    written = _write_files(report, out or report.run.folder)
    if as_json:
        print(json.dumps(report.to_json(), indent=2))
        return
    console = terminal.make_console()
    terminal.show(report, console)
    if written:
        console.print(written, soft_wrap=True)


def _write_files(report: Report, folder: Path) -> str | None:
    """Says where they are. Failing is only a warning."""
    page, trace = folder / "report.html", folder / "trace.json"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _replace(page, lambda file: file.write(render(report)))
        whole = _replace(trace, lambda file: write_trace(report.run, file))
    except OSError as error:
        reason = f"cannot write the report's files to {folder}: {error.strerror or error}"
        print(f"gradhooks: {reason}. Name another folder with `gradhooks report --out`.", file=sys.stderr)
        return None
    part = "" if whole else " (the run's start and end only)"
    return f"\nCharts: {printable(page)}\nPerfetto: {printable(trace)}{part}"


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
