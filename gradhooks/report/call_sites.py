"""Which lines of the script spend the most time in collectives of their own."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from gradhooks.report import lines
from gradhooks.report.evaluation import Evaluation
from gradhooks.report.run import COLLECTIVES, Run

SAMPLED_STEPS = 300
MOST_SITES = 10


@dataclass(frozen=True)
class CallSite:
    """In a mean step."""

    site: str  # as in "all_gather at train.py:12 in compute_loss"
    calls: float
    ms: float


def find_call_sites(run: Run, evaluation: Evaluation, collective_ms: float) -> list[CallSite]:
    """The costliest comes first. Their times are shares of `collective_ms`, the mean for all collectives.

    Each step is read on the rank that waited least, so a wait for a late rank is not charged to a site.
    """
    sample = evaluation.training
    table, times = sample.table, sample.table.waits[COLLECTIVES].sum(axis=0)
    columns, least = times.argmin(axis=1), times.min(axis=1)
    has_calls = (least > 0) & (evaluation.ms == 0)
    rows = np.flatnonzero(has_calls & (table["has_sites"][np.arange(len(table)), columns] > 0))
    if not len(rows) or collective_ms <= 0:
        return []
    # A regular stride could fall in with calls that the script makes every few steps.
    rows = np.random.default_rng(0).permutation(rows)[:SAMPLED_STEPS]
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for row in rows:
        [line] = run.lines_at(int(table.ranks[columns[row]]), [table["offset"][row, columns[row]]])
        for site, cost in lines.call_sites(line).items():
            totals[site] += sample.weights[row] * np.array(cost)
    share_with_calls = sample.weights[has_calls].sum() / sample.weights[evaluation.ms == 0].sum()
    calls_scale = share_with_calls / sample.weights[rows].sum()
    all_ms = max(sample.weights[rows] @ least[rows], sum(ms for _, ms in totals.values()))
    found = [
        CallSite(site, float(calls * calls_scale), float(collective_ms * ms / all_ms))
        for site, (calls, ms) in totals.items()
    ]
    return sorted(found, key=lambda each: -each.ms)[:MOST_SITES]
