"""The page's charts, as Plotly figures. A point that stands for a step has that step's number as its x."""

from collections import defaultdict
from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np

from gradhooks.report.analysis import Analysis
from gradhooks.report.lateness import lateness
from gradhooks.report.marks import Mark
from gradhooks.report.run import Table
from gradhooks.report.text import printable

Figure = dict[str, Any]

COLORS = {  # each has one meaning, wherever it is on the page
    "compute": "#5f93c9",
    "before_forward": "#d9c7a3",
    "forward": "#b3d3ee",
    "backward": "#24558c",
    "optimizer": "#8d7cc3",
    "input": "#e3c23c",
    "communication": "#f0862c",
    "late_rank": "#cf3b3b",
    "pauses": "#d96fb4",
    "evaluation": "#4fb8c9",
    "no_grad": "#86aebd",
    "failure": "#8c1d40",
    "start_up": "#a9b98f",
    "restarts": "#7a5238",
    "membership": "#b98a5e",
    "waiting": "#d5dae2",
    "bucket": "#2f9c80",
    "step": "#27303f",
    "rank": "#8792a2",
}
_LABEL_WIDTH = 56


def figure(data: list[Figure], height: int, x: Figure, y: Figure, **layout: Any) -> Figure:
    axis = {"gridcolor": "#edf0f4", "zeroline": False, "automargin": True, "linecolor": "#cbd2dc"}
    base = {
        "height": height,
        "margin": {"l": 56, "r": 16, "t": 30, "b": 40},
        "font": {"family": "Inter, system-ui, sans-serif", "size": 12, "color": "#4a5568"},
        "showlegend": True,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        "hoverlabel": {"bgcolor": "white", "font": {"color": "#27303f", "size": 12}, "align": "left"},
        "xaxis": axis | x,
        "yaxis": axis | y,
    }
    return {"data": data, "layout": base | layout}


def label(name: object) -> str:
    """Plotly reads a subset of HTML in its labels, and never wraps them."""
    text = printable(name, 3 * _LABEL_WIDTH)
    pieces = (text[start : start + _LABEL_WIDTH] for start in range(0, len(text), _LABEL_WIDTH))
    return "<br>".join(escape(piece, quote=False) for piece in pieces)


def numbers(values: Any) -> list[Any]:
    return np.round(np.asarray(values, dtype=float), 2).tolist()


def step_times(table: Table, evaluates: np.ndarray, marks: Sequence[Mark]) -> Figure:
    line = {
        "name": "one step",
        "x": table.numbers.tolist(),
        "y": numbers(table.lengths),
        "mode": "lines+markers" if len(table) <= 300 else "lines",
        "line": {"color": COLORS["step"], "width": 1.2},
        "marker": {"size": 4},
        "hovertemplate": "step %{x}: %{y:,.1f} ms<extra></extra>",
    }
    evaluation = {
        "name": "a step with evaluation",
        "x": table.numbers[evaluates].tolist(),
        "y": numbers(table.lengths[evaluates]),
        "mode": "markers",
        "marker": {"size": 7, "color": COLORS["evaluation"]},
        "hoverinfo": "skip",
    }
    # On a linear scale, one step that compiles would flatten the rest.
    steep = table.lengths.max() > 10 * np.median(table.lengths)
    y = {"type": "log", "title": {"text": "ms, log scale"}} if steep else _ms_axis()
    data = [line, evaluation] if evaluates.any() else [line]
    return figure(data, 230, step_axis(table), y, hovermode="x", **marked(table, marks))


def lateness_over_time(
    whole: Table, evaluates: np.ndarray, late: Sequence[int], marks: Sequence[Mark]
) -> Figure:
    """The rank that arrived last in each step, of those that recorded it. Evaluating is not being late."""
    table = whole.rows(~evaluates & (whole.present.sum(axis=1) > 1))
    ranks, times = np.zeros(len(table), dtype=int), np.zeros(len(table))
    rows_by_ranks = defaultdict(list)
    for row, present in enumerate(table.present):
        rows_by_ranks[present.tobytes()].append(row)
    for rows in rows_by_ranks.values():
        part = table.rows(np.array(rows))
        part = part.columns(part.present[0])
        behind = lateness(part, () if np.isin(part.ranks, late).all() else late)
        ranks[rows], times[rows] = part.ranks[behind.argmax(axis=1)], behind.max(axis=1)
    points = [
        {
            "name": name,
            "x": table.numbers[chosen].tolist(),
            "y": numbers(times[chosen]),
            "customdata": ranks[chosen].tolist(),
            "mode": "markers",
            "marker": {"color": color, "size": 6 if len(table) <= 300 else 3},
            "hovertemplate": "step %{x}: rank %{customdata}, by %{y:,.1f} ms<extra></extra>",
        }
        for name, color, chosen in _by_blame(ranks, late)
    ]
    y = _ms_axis(max(float(times.max(initial=0)), 0.1 * float(np.median(whole.lengths))))
    return figure(points, 200, step_axis(whole), y, hovermode="closest", **marked(whole, marks))


def lateness_by_rank(analysis: Analysis) -> Figure:
    table, late = analysis.sample.table, analysis.late_ranks
    ranks, means = table.ranks, analysis.sample.mean(lateness(table, late).clip(0))
    bars = [
        {
            "type": "bar",
            "name": name,
            "x": ranks[chosen].tolist(),
            "y": numbers(means[chosen]),
            "width": max(0.6, len(ranks) / 200),
            "marker": {"color": color},
            "customdata": [label(analysis.attempt.starts[rank]["host"]) for rank in ranks[chosen]],
            "hovertemplate": "rank %{x} on %{customdata}:<br>a mean of %{y:,.1f} ms<extra></extra>",
        }
        for name, color, chosen in _by_blame(ranks, late)
    ]
    names = [{"x": rank, "y": float(means[ranks == rank][0]), "text": f"rank {rank}"} for rank in late[:1]]
    names = [name | {"showarrow": False, "yanchor": "bottom"} for name in names]
    x = {"title": {"text": "rank"}, "showgrid": False} | ({"dtick": 1} if ranks[-1] < 16 else {})
    y = _ms_axis(1.1 * max(float(means.max()), 0.1 * analysis.step_ms))
    return figure(bars, 220, x, y, annotations=names, barmode="overlay")


def _by_blame(ranks: np.ndarray, late: Sequence[int]) -> list[tuple[str, str, np.ndarray]]:
    blamed = np.isin(ranks, late)
    groups = [
        ("a rank that is not blamed", COLORS["rank"], ~blamed),
        ("a late rank", COLORS["late_rank"], blamed),
    ]
    return [group for group in groups if group[2].any()]


def marked(table: Table, marks: Sequence[Mark]) -> Figure:
    """A labelled vertical line for each mark, as parts of a layout."""
    shapes, labels = [], []
    for position, mark in enumerate(marks):
        x = mark.step + 0.5 * mark.side
        color = COLORS["membership" if mark.kind == "membership" else "failure"]
        upright = {"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1}
        shapes.append(upright | {"line": {"color": color, "width": 2}})
        # Each label has a height of its own, on the side of its line that has more room.
        anchor = "right" if 2 * x > table.numbers[0] + table.numbers[-1] else "left"
        place = {"x": x, "xanchor": anchor, "yref": "paper", "y": 0.4, "yanchor": "bottom"}
        look = {"showarrow": False, "font": {"color": color}, "bgcolor": "rgba(255, 255, 255, 0.8)"}
        labels.append(place | look | {"text": mark.text, "yshift": 18 * position})
    return {"shapes": shapes, "annotations": labels}


def step_axis(table: Table) -> Figure:
    first, last = int(table.numbers[0]), int(table.numbers[-1])
    margin = max(0.75, 0.01 * (last - first))
    axis = {"title": {"text": "step"}, "range": [first - margin, last + margin], "tickformat": ",d"}
    return axis | ({"dtick": 1} if last - first < 10 else {})


def _ms_axis(top: float | None = None) -> Figure:
    """A `top` well above noise makes it look like noise."""
    return {"title": {"text": "ms"}, "rangemode": "tozero"} | (
        {"range": [-0.04 * top, 1.08 * top]} if top else {}
    )
