"""report.html: one file, with Plotly inside it, that asks nothing of the network."""

from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined
from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

from gradhooks.errors import name_ranks
from gradhooks.report import charts, figure_charts, findings, membership, text, wording
from gradhooks.report.buckets import Bucket
from gradhooks.report.judgement import Judgement
from gradhooks.report.marks import find_marks, named_step
from gradhooks.report.replay import ERROR
from gradhooks.report.slowest import SLOWEST_STEPS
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
    environment.filters.update(ranks=name_ranks, doing=wording.doing)
    content = _content(report, report.judgement) if report.judgement else {}
    template = environment.from_string(_source("page.html"))
    return template.render(report=report, analysis=report.analysis, colors=charts.COLORS, **content)


def _source(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _content(report: Report, judgement: Judgement) -> dict[str, Any]:
    analysis, analyses = judgement.analysis, judgement.analyses
    marks = find_marks(report)
    named = named_step(report, judgement, marks)
    needed = judgement.attempt, named[0] if named else None
    longest = sorted(analyses, key=lambda n: (n not in needed, -analyses[n].account.total_ms))
    shown = sorted(longest[:SHOWN_ATTEMPTS])
    timelines, figures = {}, {}
    for number in shown:
        own = [mark for mark in marks if mark.attempt == number]
        timelines[number] = timeline = Timeline(analyses[number], len(shown), [mark.step for mark in own])
        table, evaluates = timeline.table, timeline.evaluation_ms > 0
        figures[f"step-times-{number}"] = charts.step_times(table, evaluates, own) | {"attempt": number}
        if len(table.ranks) > 1:
            last_ranks = charts.lateness_over_time(table, evaluates, analyses[number].late_ranks, own)
            figures[f"last-rank-{number}"] = last_ranks | {"attempt": number}
        for name, chart in (("norms", figure_charts.norms), ("memory", figure_charts.memory)):
            if found := chart(analyses[number].wrapper, table, own):
                figures[f"{name}-{number}"] = found | {"attempt": number}
    attempts = report.run.attempts
    renumbered = {n: membership.renumbering(attempts[n - 1], attempts[n]) if n else "" for n in shown}
    if len(analysis.settled.ranks) > 1:
        figures["lateness"] = charts.lateness_by_rank(analysis)
    slowest = [(number, step) for number in shown for step in analyses[number].slowest]
    slowest.sort(key=lambda each: each[1].evaluation_ms - each[1].step_ms)
    data = {
        "figures": figures,
        "attempts": {n: timelines[n].data() | {"renumbered": renumbered[n]} for n in shown},
        "first": named or (judgement.attempt, timelines[judgement.attempt].typical),
        "colors": charts.COLORS,
        "layout": charts.figure([], 0, {}, {})["layout"],
    }
    return {
        "data": data,
        "timelines": timelines,
        "renumbered": renumbered,
        "judgement": judgement,
        "slowest": slowest[:SLOWEST_STEPS],
        "charted": {name.rpartition("-")[0] for name in figures},
        "layers": findings.largest_layers(analysis.wrapper),
        "part_names": wording.PARTS,
        "phase_names": wording.PHASES,
        "buckets": _shown(analysis.buckets),
        "longest_wire_ms": max([bucket.wire_ms for bucket in analysis.buckets] + [0.001]),
        "predictions": prediction_rows(report),
        "prediction_error": ERROR,
        "plotly": get_plotlyjs(),
        "script": _source("page.js"),
    }


def _shown(buckets: list[Bucket]) -> list[Bucket]:
    costliest = sorted(buckets, key=lambda bucket: (-bucket.exposed_ms, -bucket.wire_ms))[:SHOWN_BUCKETS]
    return sorted(costliest, key=lambda bucket: bucket.index)
