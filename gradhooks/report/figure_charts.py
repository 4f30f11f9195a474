"""The page's charts of gradient norms and memory."""

from collections.abc import Sequence

import numpy as np

from gradhooks.report.charts import COLORS, Figure, figure, marked, step_axis
from gradhooks.report.marks import Mark
from gradhooks.report.run import Table, Wrapper

_MOST_POINTS = 1500  # of one line
_MOST_RANKS = 8


def norms(wrapper: Wrapper, table: Table, marks: Sequence[Mark]) -> Figure | None:
    lines = _ranks_lines(wrapper, "own_grad_norm", "own", 1.0)
    if ranks := [rank for name, rank in wrapper.figures if name == "grad_norm"]:
        mean = _line(wrapper, "grad_norm", min(ranks), 1.0)
        lines.append(mean | {"name": "the mean gradient", "line": {"color": COLORS["step"], "width": 1.8}})
    y = {"type": "log", "title": {"text": "norm, log scale"}}
    return figure(lines, 230, step_axis(table), y, hovermode="x", **marked(table, marks)) if lines else None


def memory(wrapper: Wrapper, table: Table, marks: Sequence[Mark]) -> Figure | None:
    lines = _ranks_lines(wrapper, "memory_bytes", "peak", 1 / (1 << 20))
    y = {"title": {"text": "MiB"}, "rangemode": "tozero"}
    return figure(lines, 200, step_axis(table), y, hovermode="x", **marked(table, marks)) if lines else None


def _ranks_lines(wrapper: Wrapper, name: str, what: str, unit: float) -> list[Figure]:
    """Of many ranks, those with the highest values."""
    highest = {rank: max(series[1::2]) for (key, rank), series in wrapper.figures.items() if key == name}
    shown = sorted(sorted(highest, key=highest.__getitem__, reverse=True)[:_MOST_RANKS])
    return [
        _line(wrapper, name, rank, unit) | {"name": f"rank {rank}, {what}", "line": {"width": 1}}
        for rank in shown
    ]


def _line(wrapper: Wrapper, name: str, rank: int, unit: float) -> Figure:
    """A long series keeps the highest point of each stretch, so that no spike is lost."""
    steps, values = np.array(wrapper.figures[name, rank]).reshape(-1, 2).T
    stretches = np.array_split(np.arange(len(steps)), min(len(steps), _MOST_POINTS))
    kept = [rows[values[rows].argmax()] for rows in stretches]
    return {
        "x": (steps[kept] + wrapper.table.first_step).astype(int).tolist(),
        "y": [float(f"{value:.4g}") for value in values[kept] * unit],
        "mode": "lines" if len(kept) > 1 else "markers",
    }
