"""report.html: one file, with Plotly inside it, that asks nothing of the network."""

from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined
from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

from gradhooks.report import charts, text
from gradhooks.report.analysis import Analysis
from gradhooks.report.buckets import Bucket
from gradhooks.report.replay import ERROR
from gradhooks.report.summary import Report
from gradhooks.report.terminal import prediction_rows
from gradhooks.report.timeline import Timeline

SHOWN_BUCKETS = 40


def render(report: Report) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(ms=text.ms, size=text.size, percent=text.percent, printable=text.printable)
    template = environment.from_string((files(__package__) / "page.html").read_text(encoding="utf-8"))
    content = _content(report, report.analysis) if report.analysis else {}
    return template.render(report=report, analysis=report.analysis, colors=charts.COLORS, **content)


def _content(report: Report, analysis: Analysis) -> dict[str, Any]:
    timeline = Timeline(report.run, analysis)
    compared = len(analysis.settled.ranks) > 1
    figures = {
        "timeline": timeline.detailed(),
        "all-ranks": timeline.overview(),
        "step-times": charts.step_times(report.run, analysis),
        "lateness": charts.lateness_by_rank(analysis) if compared else None,
        "lateness-over-time": charts.lateness_over_time(analysis)
        if len(analysis.settled.ranks) > 2
        else None,
    }
    return {
        "figures": {name: figure for name, figure in figures.items() if figure},
        "timeline_step": timeline.step,
        "parts": _parts(analysis),
        "buckets": _shown(analysis.buckets),
        "longest_wire_ms": max([bucket.wire_ms for bucket in analysis.buckets] + [0.001]),
        "predictions": prediction_rows(report),
        "prediction_error": ERROR,
        "plotly": get_plotlyjs(),
    }


def _parts(analysis: Analysis) -> list[tuple[str, str, float]]:
    """The median step as one bar: name, color and length of each part."""
    own = [
        (phase.replace("_", " "), charts.COLORS[phase], time) for phase, time in analysis.phases_ms.items()
    ]
    exposed = [
        ("wire", charts.COLORS["wait"], analysis.wire_ms),
        ("waiting for a rank", charts.COLORS["late"], analysis.late_ms),
    ]
    if analysis.contention_ms:
        exposed.insert(0, ("the reduction's CPU", charts.COLORS["contention"], analysis.contention_ms))
    return own + exposed


def _shown(buckets: list[Bucket]) -> list[Bucket]:
    costliest = sorted(buckets, key=lambda bucket: (-bucket.exposed_ms, -bucket.wire_ms))[:SHOWN_BUCKETS]
    return sorted(costliest, key=lambda bucket: bucket.index)
