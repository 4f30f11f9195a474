"""The steps that the page can show, as data for page.js to draw."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gradhooks.errors import name_ranks
from gradhooks.report.analysis import Analysis
from gradhooks.report.charts import label, numbers
from gradhooks.report.lateness import busy
from gradhooks.report.lines import REDUCTIONS
from gradhooks.report.run import COLLECTIVES, GATHERS
from gradhooks.report.text import ms, size

DETAILED_LANES = 8
ALL_IN_DETAIL = 16  # up to this many ranks
# What a page holds, over all attempts.
MOST_LANES = 50_000
MOST_BUCKETS = 50_000
_NAMED_PARAMETERS = 4


class Timeline:
    """Of one attempt. If its steps do not all fit, the slowest of each stretch does."""

    def __init__(self, analysis: Analysis, attempts: int, marked: Iterable[int]) -> None:
        """`attempts` share the page's room. The `marked` steps are kept if they were recorded."""
        self._analysis, self._buckets_left = analysis, MOST_BUCKETS // attempts
        whole = analysis.wrapper.table
        self.typical = _typical_step(analysis)
        named = [each.step for each in analysis.stragglers[:DETAILED_LANES]]
        named += [each.step for each in analysis.slowest]
        self._featured = {self.typical, *named, *marked}
        lanes = len(whole.ranks) if len(whole.ranks) <= ALL_IN_DETAIL else DETAILED_LANES
        stretches = np.array_split(np.arange(len(whole)), min(len(whole), MOST_LANES // attempts // lanes))
        kept = np.isin(whole.numbers, list(self._featured))
        kept[[rows[whole.lengths[rows].argmax()] for rows in stretches]] = True
        self.table = table = whole.rows(kept)
        self.is_whole = len(table) > table.steps[-1] - table.steps[0]
        by_step = dict(
            zip(analysis.sample.table.steps.tolist(), analysis.evaluation.ms.tolist(), strict=True)
        )
        self.evaluation_ms = np.array([by_step.get(step, 0.0) for step in table.steps.tolist()])

        reductions = np.stack([table[name] for name in REDUCTIONS])
        before, in_forward, in_backward = table.waits[COLLECTIVES] + table.waits[GATHERS] + reductions
        between, optimizer, forward, backward = table.own
        # As `SEGMENTS` in page.js.
        segments = (
            *(optimizer, between, table["no_grad_ms"], before + table["forward_wait"]),
            *(forward - table["no_grad_ms"], in_forward),
            *(backward + table["contention_ms"], in_backward + table["exposed_ms"]),
        )
        self._present = table.present
        self._segments, self._busy = np.stack(segments, axis=2), busy(table)
        self._names: dict[str, int] = {}

    def data(self) -> dict[str, Any]:
        order = np.argsort(~np.isin(self.table.numbers, list(self._featured)), kind="stable")
        steps = {int(self.table.numbers[row]): self._step(row) for row in order}
        used = {step["plan"] for step in steps.values() if step["buckets"]}
        plans = {n: plan for n, plan in self._analysis.wrapper.plans.items() if n in used}
        return {
            "steps": steps,
            "late": self._analysis.late_ranks,
            "plans": {number: list(map(_contents, plan["buckets"])) for number, plan in plans.items()},
            "names": list(map(label, self._names)),
        }

    def _step(self, row: int) -> dict[str, Any]:
        table, columns = self.table, self._columns(row)
        present, evaluation_ms = np.flatnonzero(self._present[row]).tolist(), self.evaluation_ms[row]
        evaluation = f", with {ms(evaluation_ms)} of evaluation" if evaluation_ms else ""
        step = {
            "length": ms(table.lengths[row]) + evaluation,
            "plan": int(table["plan"][row, columns[0]]),
            "lanes": [self._lane(row, column) for column in columns],
            "buckets": [],
        }
        if absent := table.ranks[~self._present[row]].tolist():
            step["absent"] = f"{name_ranks(absent).capitalize()} did not record this step."
        if int(table.numbers[row]) in self._featured and len(columns) < len(present):
            step["all"] = [self._lane(row, column) for column in present]
        if self._buckets_left > 0 and table["has_buckets"][row, columns].any():
            step["buckets"] = [self._buckets(row, column) for column in columns]
        return step

    def _columns(self, row: int) -> list[int]:
        """All that recorded the step, or of many: the blamed, the latest, a middling one, the earliest."""
        ranks, present = self.table.ranks, np.flatnonzero(self._present[row])
        if len(ranks) <= ALL_IN_DETAIL:
            return present.tolist()
        order = present[np.argsort(-self._busy[row, present])].tolist()
        step, stragglers = self.table.numbers[row], self._analysis.stragglers
        blamed = [each.rank for each in sorted(stragglers, key=lambda each: each.step != step)[:3]]
        named = np.searchsorted(ranks, blamed + [each.rank for each in stragglers[:1]]).tolist()
        named = [column for column in named if self._present[row, column]]
        latest = list(dict.fromkeys(named + order[:DETAILED_LANES]))[: DETAILED_LANES - 2]
        return sorted({*latest, order[len(order) // 2], order[-1]})

    def _lane(self, row: int, column: int) -> list[float]:
        return [int(self.table.ranks[column]), *numbers(self._segments[row, column])]

    def _buckets(self, row: int, column: int) -> list[list[float]]:
        timings = self._analysis.run.buckets(self.table, row, column)
        self._buckets_left -= len(timings) + 4  # reading the line costs too
        return [
            [t["index"], self._names.setdefault(t["last"], len(self._names))]
            + [round(t[moment], 2) for moment in ("ready", "started", "finished")]
            for t in timings
        ]


def _contents(bucket: dict[str, Any]) -> str:
    names, rest = bucket["parameters"][:_NAMED_PARAMETERS], len(bucket["parameters"]) - _NAMED_PARAMETERS
    return "<br>".join(
        [f"{size(bucket['bytes'])} of:", *map(label, names), *[f"and {rest} more"] * (rest > 0)]
    )


def _typical_step(analysis: Analysis) -> int:
    """One with bucket timings, whose length and waits are nearest to the medians."""
    table = analysis.steady
    spread = np.ptp(table.waited, axis=1)
    distance = np.abs(table.lengths - analysis.step_ms) + np.abs(spread - np.median(spread))
    distance += np.abs(table.waited.min(axis=1) - analysis.least_wait_ms)
    return int(table.numbers[np.lexsort([distance, ~table["has_buckets"].all(axis=1)])[0]])
