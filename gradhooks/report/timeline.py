"""The timeline of one step, with a lane for each rank."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from gradhooks.report.analysis import Analysis
from gradhooks.report.charts import COLORS, Figure, figure, label, numbers
from gradhooks.report.lateness import lateness
from gradhooks.report.run import Record, Run
from gradhooks.report.text import ms, size

DETAILED_LANES = 8
ALL_IN_DETAIL = 16  # up to this many ranks
DETAILED_BUCKETS = 200
_NAMES = {
    "before_forward": "before forward",
    "forward": "forward",
    "backward": "backward",
    "wait": "waiting",
    "bucket": "bucket in flight",
    "culprit": "costliest bucket",
}


@dataclass(frozen=True)
class Bar:
    lane: float
    thickness: float
    start: float
    end: float
    hover: str
    text: str = ""


class Timeline:
    """A typical step: one with bucket timings, whose length and wait are nearest to the medians."""

    def __init__(self, run: Run, analysis: Analysis) -> None:
        self.run, self.analysis = run, analysis
        self.table = table = analysis.steady
        distance = np.abs(np.median(table["end"], axis=1) - analysis.step_ms)
        distance += np.abs(np.median(table.exposed, axis=1) - analysis.exposed_ms)
        distance += np.abs(table.waited.min(axis=1) - analysis.wire_ms)
        spread = np.ptp(table.waited, axis=1)
        distance += np.abs(spread - np.median(spread))
        self.row = int(np.lexsort([distance, ~table["has_buckets"].all(axis=1)])[0])
        self.step = int(table.steps[self.row])
        origins = analysis.attempt.origins(table)[self.row]
        self.shifts = (origins - origins.min()) * 1e3

    def detailed(self) -> Figure:
        """All ranks, or of many, the latest few, a middling one and the earliest."""
        order = np.argsort(-np.median(lateness(self.table), axis=0))
        columns = sorted({*order[: DETAILED_LANES - 2], order[len(order) // 2], order[-1]})
        columns = list(range(len(order))) if len(order) <= ALL_IN_DETAIL else columns
        bars = defaultdict(list)
        for lane, column in enumerate(columns):
            for kind, start, end in self._phases(column):
                hover = f"rank {self.table.ranks[column]}: {_NAMES[kind]}, {ms(end - start)}"
                bars[kind].append(Bar(lane - 0.2, 0.36, start, end, hover))
            for kind, bar in self._buckets(lane, column):
                bars[kind].append(bar)
        ticks = {"tickvals": list(range(len(columns))), "ticktext": [self._lane_name(c) for c in columns]}
        lane_height = 92 if len(columns) <= 4 else 46
        return self._figure(
            bars, 80 + lane_height * len(columns), ticks | {"range": [len(columns) - 0.5, -0.5]}
        )

    def overview(self) -> Figure | None:
        """Every rank, if `detailed` cannot show them all. Zooming in makes the lanes thicker."""
        ranks = self.table.ranks.tolist()
        if len(ranks) <= ALL_IN_DETAIL:
            return None
        late = self.analysis.straggler.rank if self.analysis.straggler else None
        bars = defaultdict(list)
        for column, rank in enumerate(ranks):
            thickness = max(1, len(ranks) / 128) if rank == late else 1
            for kind, start, end in self._phases(column):
                hover = f"rank {rank}: {_NAMES[kind]}, {ms(end - start)}"
                bars[kind].append(Bar(rank, thickness, start, end, hover))
        y = {"title": {"text": "rank"}, "range": [ranks[-1] + 0.5, -0.5]}
        made = self._figure(bars, 80 + min(10 * len(ranks), 400), y, outline=0)
        # Thin lanes overlap on the screen. With earlier phases on top, a late rank sticks out.
        made["data"].reverse()
        made["layout"]["legend"]["traceorder"] = "reversed"
        if straggler := self.analysis.straggler:
            column = ranks.index(straggler.rank)
            arrival = float(self.shifts[column] + self.table["backward_end"][self.row, column])
            note = {"x": arrival, "y": straggler.rank, "text": f"rank {straggler.rank}", "ax": 36, "ay": -24}
            made["layout"]["annotations"] = [note | {"bgcolor": "white", "arrowhead": 2, "borderpad": 3}]
        return made

    def _lane_name(self, column: int) -> str:
        rank, late = self.table.ranks[column], self.analysis.straggler
        return f"<b>rank {rank} (late)</b> " if late and late.rank == rank else f"rank {rank} "

    def _phases(self, column: int) -> list[tuple[str, float, float]]:
        names = ("forward_start", "forward_wait", "backward_start", "backward_end", "end")
        forward, wait, backward, done, end = (float(self.table[name][self.row, column]) for name in names)
        edges = np.array([0, forward, forward + wait, backward, done, end]) + self.shifts[column]
        kinds = ("before_forward", "wait", "forward", "backward", "wait")
        return [part for part in zip(kinds, edges[:-1], edges[1:], strict=True) if part[2] > part[1]]

    def _buckets(self, lane: int, column: int) -> list[tuple[str, Bar]]:
        timings = sorted(self.run.buckets(self.table, self.row, column), key=lambda t: t["started"])
        if len(timings) > DETAILED_BUCKETS:
            timings = _merged(timings, 1 + len(timings) // DETAILED_BUCKETS)
        rows = _rows(timings)
        height = 0.36 / (max(rows, default=0) + 1)
        culprit = self.analysis.culprit.bucket if self.analysis.culprit else None
        bars = []
        for row, t in zip(rows, timings, strict=True):
            start, end = t["started"] + self.shifts[column], t["finished"] + self.shifts[column]
            hover = (
                f"bucket {t['index']}: {size(t['bytes'])} in {ms(end - start)}<br>"
                f"queued for {ms(t['started'] - t['ready'])}<br>last gradient: {label(t['last'])}"
            )
            bar = Bar(lane + height * (row + 0.5), height, start, end, hover, str(t["index"]))
            bars.append(("culprit" if t["index"] == culprit else "bucket", bar))
        return bars

    @staticmethod
    def _figure(bars: dict[str, list[Bar]], height: int, y: Figure, outline: float = 0.6) -> Figure:
        data = [
            {
                "type": "bar",
                "orientation": "h",
                "name": name,
                "y": numbers([bar.lane for bar in bars[kind]]),
                "width": numbers([bar.thickness for bar in bars[kind]]),
                "base": numbers([bar.start for bar in bars[kind]]),
                "x": numbers([bar.end - bar.start for bar in bars[kind]]),
                "text": [bar.text for bar in bars[kind]],
                "hovertext": [bar.hover for bar in bars[kind]],
                "hoverinfo": "text",
                "textposition": "inside",
                "insidetextanchor": "middle",
                "textangle": 0,
                "textfont": {"color": "white", "size": 10},
                "marker": {"color": COLORS[kind], "line": {"color": "white", "width": outline}},
            }
            for kind, name in _NAMES.items()
            if bars[kind]
        ]
        x = {"title": {"text": "ms, on rank 0's clock"}}
        text = {"mode": "hide", "minsize": 8}
        return figure(data, height, x, y | {"showgrid": False}, barmode="overlay", uniformtext=text)


def _rows(timings: list[Record]) -> list[int]:
    """Buckets that are in flight together get rows of their own, up to four."""
    free_from = [-np.inf] * 4
    rows = []
    for timing in timings:
        free = (row for row, moment in enumerate(free_from) if moment <= timing["started"] + 0.002)
        rows.append(next(free, int(np.argmin(free_from))))
        free_from[rows[-1]] = timing["finished"]
    return rows


def _merged(timings: list[Record], each: int) -> list[Record]:
    groups = [timings[first : first + each] for first in range(0, len(timings), each)]
    return [
        group[0]
        | {"index": f"{group[0]['index']}-{group[-1]['index']}", "last": group[-1]["last"]}
        | {"bytes": sum(t["bytes"] for t in group), "finished": max(t["finished"] for t in group)}
        for group in groups
    ]
