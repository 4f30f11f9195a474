"""Turns a run folder into a verdict, `report.html` and `trace.json`. Imports no torch."""

import os


def print_report(folder: str | os.PathLike[str]) -> None:
    """Print the verdict on a run, and write `report.html` and `trace.json` into its folder."""
    from gradhooks.report.output import publish
    from gradhooks.report.summary import summarize

    publish(summarize(folder))
