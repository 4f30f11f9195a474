"""The page's charts, as Plotly figures. Their size depends little on the number of steps or ranks."""

from html import escape
from typing import Any

import numpy as np

from gradhooks.report.analysis import Analysis
from gradhooks.report.lateness import lateness
from gradhooks.report.run import Run, Table
from gradhooks.report.text import printable

Figure = dict[str, Any]

COLORS = {
    "before_forward": "#cbd2dc",
    "forward": "#9cc3e6",
    "backward": "#3572b0",
    "bucket": "#3fa58b",
    "culprit": "#7a4fb5",
    "contention": "#f6cb7d",
    "wait": "#f0963c",
    "late": "#cf3b3b",
    "step": "#27303f",
}
MAX_POINTS = 1500
MAX_CELLS = 120


def figure(data: list[Figure], height: int, x: Figure, y: Figure, **layout: Any) -> Figure:
    axis = {"gridcolor": "#edf0f4", "zeroline": False, "automargin": True, "linecolor": "#cbd2dc"}
    base = {
        "height": height,
        "margin": {"l": 56, "r": 12, "t": 30, "b": 40},
        "font": {"family": "Inter, system-ui, sans-serif", "size": 12, "color": "#4a5568"},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        "hoverlabel": {"namelength": -1},
        "xaxis": axis | x,
        "yaxis": axis | y,
    }
    return {"data": data, "layout": base | layout}


def label(name: object) -> str:
    """Plotly reads a subset of HTML in its labels."""
    return escape(printable(name, 120), quote=False)


def numbers(values: Any) -> list[Any]:
    return np.round(np.asarray(values, dtype=float), 3).tolist()


def step_times(run: Run, analysis: Analysis) -> Figure:
    """The median rank's step and exposed time. Attempts follow one another along the axis."""
    series: dict[str, list[Any]] = {"x": [], "step": [], "longest": [], "exposed": []}
    marks, first = [], 0
    for number, attempt in enumerate(run.attempts):
        wrapper = attempt.wrappers.get(analysis.wrapper.number)
        if wrapper is None or not len(wrapper.table):
            continue
        for name, values in _binned(wrapper.table, first).items():
            series[name] += [*numbers(values), None]
        marks += [(first, f"attempt {number}")] if first else []
        first += int(wrapper.table.steps[-1]) + 1
    line = {
        "x": series["x"],
        "mode": "lines" if first > 3 else "lines+markers",
        "hovertemplate": "%{y:.1f} ms",
    }
    data = [
        line | {"name": "step", "y": series["step"], "line": {"color": COLORS["step"], "width": 1.6}},
        line | {"name": "exposed", "y": series["exposed"], "line": {"color": COLORS["wait"], "width": 1.6}},
    ]
    data[1] |= {"fill": "tozeroy", "fillcolor": "rgba(240,150,60,0.18)"} if not marks else {}
    if series["longest"] != series["step"]:
        longest = {
            "name": "longest step nearby",
            "y": series["longest"],
            "line": {"color": "#b5bdca", "width": 1},
        }
        data.insert(0, line | longest)
    # A first step that compiles, or one long pause, must not flatten the rest. Zooming out shows them.
    top = min(max(filter(None, series["longest"]), default=1), 3 * analysis.step_ms) * 1.08
    dashed = {
        "type": "line",
        "yref": "paper",
        "y0": 0,
        "y1": 1,
        "line": {"dash": "dot", "color": COLORS["late"]},
    }
    shapes = [
        dashed | {"x0": x, "x1": x, "label": {"text": text, "textposition": "end"}} for x, text in marks
    ]
    y = {"title": {"text": "ms"}, "range": [0, top]}
    return figure(data, 270, {"title": {"text": "step"}}, y, hovermode="x unified", shapes=shapes)


def _binned(table: Table, first: int) -> dict[str, np.ndarray]:
    step, exposed = np.nanmedian(table["end"], axis=1), np.nanmedian(table.exposed, axis=1)
    longest = np.fmax(step, np.nanmax(np.nan_to_num(table["skipped_max_ms"], posinf=0), axis=1))
    _, starts = np.unique(table.steps * (MAX_POINTS / (table.steps[-1] + 1)) // 1, return_index=True)
    counts = np.diff(starts, append=len(table))
    return {
        "x": first + table.steps[starts],
        "step": np.add.reduceat(step, starts) / counts,
        "longest": np.maximum.reduceat(longest, starts),
        "exposed": np.add.reduceat(exposed, starts) / counts,
    }


def lateness_by_rank(analysis: Analysis) -> Figure:
    table = analysis.settled
    low, middle, high = np.quantile(lateness(table), [0.1, 0.5, 0.9], axis=0)
    late = [analysis.straggler.rank, *analysis.straggler.also_late] if analysis.straggler else []
    few = len(table.ranks) <= 64
    points = {
        "x": table.ranks.tolist(),
        "y": numbers(middle),
        "mode": "markers",
        "marker": {
            "color": [COLORS["late" if rank in late else "backward"] for rank in table.ranks],
            "size": [11 if few or rank in late else 4 for rank in table.ranks],
            "line": {"width": 0},
            "opacity": 1,
        },
        "error_y": {"array": numbers(high - middle), "arrayminus": numbers(middle - low), "color": "#b5bdca"}
        | {"thickness": 1.5 if few else 0.5, "width": 5 if few else 0},
        "text": [label(analysis.attempt.starts[rank]["host"]) for rank in table.ranks],
        "hovertemplate": "rank %{x} on %{text}: %{y:.1f} ms<extra></extra>",
    }
    names = [
        {"x": rank, "y": float(middle[table.ranks == rank][0]), "text": f"rank {rank}"}
        | {"showarrow": False, "xanchor": "right", "xshift": -8}
        for rank in late[:1]
    ]
    reach = max(0.05 * analysis.step_ms, 0.01)  # so that noise looks like noise
    y = {"title": {"text": "ms behind peers"}, "zeroline": True, "zerolinecolor": "#8792a2"}
    y["range"] = [1.15 * min(float(low.min()), -reach / 2), 1.15 * max(float(high.max()), reach)]
    return figure([points], 270, rank_axis(table), y, annotations=names, showlegend=False)


def lateness_over_time(analysis: Analysis) -> Figure:
    """Ranks that share a cell show their worst, so that one late rank among hundreds stays visible."""
    table = analysis.settled
    steps = np.arange(0, len(table), 1 + len(table) // MAX_CELLS)
    ranks = np.arange(0, len(table.ranks), 1 + (len(table.ranks) - 1) // 64)
    means = np.add.reduceat(lateness(table), steps) / np.diff(steps, append=len(table))[:, None]
    cells = np.maximum.reduceat(means, ranks, axis=1).clip(0)
    who = "rank" if len(ranks) == len(table.ranks) else "the worst of the ranks from"
    heat = {
        "type": "heatmap",
        "x": table.steps[steps].tolist(),
        "y": table.ranks[ranks].tolist(),
        "z": numbers(cells.T),
        "zmin": 0,
        "zmax": max(float(np.quantile(cells.max(axis=1), 0.9)), 0.2 * analysis.step_ms),
        "colorscale": [[0, "#f7f8fa"], [1, COLORS["late"]]],
        "colorbar": {"thickness": 10, "outlinewidth": 0, "ticksuffix": " ms"},
        "hovertemplate": f"step %{{x}}, {who} %{{y}}: %{{z:.1f}} ms<extra></extra>",
    }
    y = rank_axis(table) | {"autorange": "reversed", "range": None}
    return figure([heat], min(110 + 22 * len(ranks), 300), {"title": {"text": "step"}, "showgrid": False}, y)


def rank_axis(table: Table) -> Figure:
    margin = max(0.5, 0.01 * len(table.ranks))
    axis = {"title": {"text": "rank"}, "showgrid": False, "range": [-margin, int(table.ranks[-1]) + margin]}
    return axis | ({"dtick": 1} if table.ranks[-1] < 12 else {})
