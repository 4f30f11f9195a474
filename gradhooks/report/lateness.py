"""Which ranks keep the others waiting.

A reduction lets all ranks go at about the same moment, so the rank that then works longest is the one that
arrives last. That needs no common clock, and it holds wherever the peers sit out the delay.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradhooks.report.lines import PHASES
from gradhooks.report.run import Table
from gradhooks.report.sample import Sample

FEWEST_STEPS = 5
FLOOR_SHARE = 0.01
BURST_SHARE = 0.2
"""Of a usual step. A shorter delay is no pause."""


@dataclass(frozen=True)
class Straggler:
    rank: int
    late_ms: float  # median over the steps on which it is late
    phase: str  # where it loses most
    phase_ms: dict[str, float]
    share_of_steps: float  # on how many steps it is late
    in_bursts: bool  # it alone has long delays, now and then
    step: int  # a typical one on which it is late


def noise_floor_ms(device: str) -> float:
    """CPU ranks are at the mercy of a scheduler that hands out slices of a few ms."""
    return 1.0 if device.startswith("cuda") else 8.0


def behind_peers(times: np.ndarray) -> np.ndarray:
    """Each rank's time less the median of the other ranks', taking the later of two middle values."""
    ranks = times.shape[1]
    if ranks < 2:
        return np.zeros_like(times)
    middle = (ranks - 1) // 2
    ordered = np.sort(times, axis=1)
    low, high = ordered[:, middle, None], ordered[:, middle + 1, None]
    return times - np.where(times > low, low, high)


def busy(table: Table) -> np.ndarray:
    """By step and rank, the time spent on anything but waiting."""
    return table["end"] - table.waits.sum(axis=0)


def lateness(table: Table, late: Sequence[int] = ()) -> np.ndarray:
    """By step and rank, for a complete table. Ranks known to be `late` are nobody's peers."""
    times, prompt = busy(table), ~np.isin(table.ranks, late)
    behind = times - np.median(times[:, prompt], axis=1, keepdims=True)
    behind[:, prompt] = behind_peers(times[:, prompt])
    return behind


def find_stragglers(sample: Sample, floor_ms: float) -> list[Straggler]:
    """The costliest comes first."""
    table, settled = sample.table, sample.settled
    if len(settled) < FEWEST_STEPS or len(table.ranks) < 2:
        return []
    step_ms = float(np.median(settled.lengths))
    threshold, long = max(floor_ms, FLOOR_SHARE * step_ms), max(2 * floor_ms, BURST_SHARE * step_ms)
    steady = np.zeros(len(table.ranks), dtype=bool)
    # The latest rank may hide one that is less late, so look again among the rest.
    while (~steady).sum() > 1 and (more := _always_late(settled, ~steady, threshold)).any():
        steady[~steady] = more
    known = table.ranks[steady].tolist()
    late = lateness(table, known) - steady * np.median(lateness(settled, known), axis=0)
    bursty = _sometimes_late(sample, late * (late > long))
    prompt = ~(steady | bursty) if not (steady | bursty).all() else ~steady
    found = [
        _describe(sample, column, prompt, threshold / 2 if steady[column] else long, bool(bursty[column]))
        for column in np.flatnonzero(~prompt).tolist()
    ]
    means = dict(zip(table.ranks.tolist(), sample.mean(busy(table)), strict=True))
    return sorted(found, key=lambda straggler: -means[straggler.rank])


def _always_late(table: Table, among: np.ndarray, threshold: float) -> np.ndarray:
    # One phase shows a steady delay more clearly than the whole step, which has the noise of all of them.
    measures = [behind_peers(times[:, among]) for times in (busy(table), *table.own)]
    often = np.max([(measure > threshold / 2).mean(axis=0) for measure in measures], axis=0)
    # A rank that is late by luck must not pass, however few the steps and many the ranks. This is
    # Hoeffding's bound at 1 in 20, with three steps counted as one, since luck comes in streaks.
    by_chance = 0.5 + np.sqrt(np.log(20 * among.sum()) / (2 * len(table) / 3))
    return (np.median(measures[0], axis=0) > threshold) & (often >= np.clip(by_chance, 0.7, 0.95) - 1e-9)


def _sometimes_late(sample: Sample, delays: np.ndarray) -> np.ndarray:
    """A few ranks have nearly all the long delays, and those add up: they log or save on their own, say."""
    totals, squares = sample.weights @ delays, sample.weights**2 @ delays**2
    order = np.argsort(-totals)
    for few in range(1, len(order) // 2 + 1):
        last, following = order[few - 1], order[few]
        no_luck = totals[last] - totals[following] > 2 * np.sqrt(squares[last] + squares[following])
        if totals[last] > max(4 * totals[following], 0.03 * sample.total_ms) and no_luck:
            return totals >= totals[last]
    return np.zeros(len(order), dtype=bool)


def _describe(sample: Sample, column: int, prompt: np.ndarray, least: float, in_bursts: bool) -> Straggler:
    table = sample.table
    late = busy(table)[:, column] - np.median(busy(table)[:, prompt], axis=1)
    rows = np.flatnonzero(late >= min(least, late.max()))
    behind = table.own[:, rows, column] - np.median(table.own[:, rows][:, :, prompt], axis=2)
    late_ms = float(np.median(late[rows]))
    distance = np.abs(late[rows] - late_ms) + np.abs(table.lengths[rows] - np.median(table.lengths[rows]))
    typical = rows[np.lexsort([distance, table["has_buckets"][rows, column] == 0])[0]]
    # Bursts on top of a steady delay are lost on a median.
    losses = behind.mean(axis=1) if in_bursts else np.median(behind, axis=1)
    return Straggler(
        rank=int(table.ranks[column]),
        late_ms=late_ms,
        phase=PHASES[losses.argmax()],
        phase_ms=dict(zip(PHASES, np.median(behind, axis=1).tolist(), strict=True)),
        share_of_steps=float(sample.weights[rows].sum() / sample.steps),
        in_bursts=in_bursts,
        step=int(table.numbers[typical]),
    )
