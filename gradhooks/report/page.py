"""report.html: one file, with Plotly inside it, that asks nothing of the network."""

from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined
from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

from gradhooks.errors import name_ranks
from gradhooks.report import charts, text, verdict
from gradhooks.report.buckets import Bucket
from gradhooks.report.judgement import Judgement
from gradhooks.report.replay import ERROR
from gradhooks.report.summary import Report
from gradhooks.report.terminal import prediction_rows
from gradhooks.report.timeline import Timeline

SHOWN_BUCKETS = 40
SHOWN_ATTEMPTS = 5


def render(report: Report) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(ms=text.ms, size=text.size, percent=text.percent, printable=text.printable)
    environment.filters.update(ranks=name_ranks, doing=verdict.doing)
    content = _content(report, report.judgement) if report.judgement else {}
    template = environment.from_string(_source("page.html"))
    return template.render(report=report, analysis=report.analysis, colors=charts.COLORS, **content)


def _source(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _content(report: Report, judgement: Judgement) -> dict[str, Any]:
    analysis, analyses = judgement.analysis, judgement.analyses
    longest = sorted(analyses, key=lambda n: (n != judgement.attempt, -analyses[n].account.total_ms))
    shown = sorted(longest[:SHOWN_ATTEMPTS])
    timelines = {number: Timeline(analyses[number], len(shown)) for number in shown}
    figures = {}
    for number, timeline in timelines.items():
        figures[f"step-times-{number}"] = charts.step_times(timeline.table) | {"attempt": number}
        if len(timeline.table.ranks) > 1:
            late = [each.rank for each in analyses[number].stragglers]
            figures[f"last-rank-{number}"] = charts.lateness_over_time(timeline.table, late) | {
                "attempt": number
            }
    if len(analysis.settled.ranks) > 1:
        figures["lateness"] = charts.lateness_by_rank(analysis)
    slowest = [(number, step) for number in shown for step in analyses[number].slowest]
    data = {
        "figures": figures,
        "attempts": {number: timeline.data() for number, timeline in timelines.items()},
        "first": [judgement.attempt, _first_step(judgement, timelines[judgement.attempt])],
        "colors": charts.COLORS,
        "layout": charts.figure([], 0, {}, {})["layout"],
    }
    return {
        "data": data,
        "timelines": timelines,
        "judgement": judgement,
        "slowest": sorted(slowest, key=lambda each: -each[1].step_ms)[: len(analysis.slowest)],
        "part_names": verdict.PARTS,
        "phase_names": verdict.PHASES,
        "buckets": _shown(analysis.buckets),
        "longest_wire_ms": max([bucket.wire_ms for bucket in analysis.buckets] + [0.001]),
        "predictions": prediction_rows(report),
        "prediction_error": ERROR,
        "plotly": get_plotlyjs(),
        "script": _source("page.js"),
    }


def _first_step(judgement: Judgement, timeline: Timeline) -> int:
    """One that shows what the verdict says."""
    analysis = judgement.analysis
    in_bursts = analysis.account.step_ms > 1.1 * analysis.step_ms
    if in_bursts and judgement.cause != "late_rank":
        return analysis.slowest[0].step
    return analysis.straggler.step if analysis.straggler else timeline.typical


def _shown(buckets: list[Bucket]) -> list[Bucket]:
    costliest = sorted(buckets, key=lambda bucket: (-bucket.exposed_ms, -bucket.wire_ms))[:SHOWN_BUCKETS]
    return sorted(costliest, key=lambda bucket: bucket.index)
