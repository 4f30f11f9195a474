"""Which rank keeps the others waiting.

A reduction lets all ranks go at about the same moment, so the rank that then works longest before it
next needs its peers is the one that arrives last. That needs no common clock, and it still holds when
the peers sit out the delay in forward's broadcast rather than after backward.
"""

from dataclasses import dataclass

import numpy as np

from gradhooks.report.run import Table

FEWEST_STEPS = 5
# Less than this is noise. CPU ranks are at the mercy of a scheduler that hands out slices of a few ms.
FLOOR_MS = {"cpu": 8.0, "cuda": 1.0}
FLOOR_SHARE = 0.01


@dataclass(frozen=True)
class Straggler:
    rank: int
    late_ms: float  # median over the steps on which it is late
    phase: str  # where it loses most: before_forward, forward or backward
    phase_ms: dict[str, float]
    share_of_steps: float  # on how many steps it is late
    also_late: list[int]


def behind_peers(times: np.ndarray) -> np.ndarray:
    """Each rank's time less the median of the other ranks', taking the later of two middle values."""
    ranks = times.shape[1]
    if ranks < 2:
        return np.zeros_like(times)
    middle = (ranks - 1) // 2
    ordered = np.sort(times, axis=1)
    low, high = ordered[:, middle, None], ordered[:, middle + 1, None]
    return times - np.where(times > low, low, high)


def lateness(table: Table) -> np.ndarray:
    """By step and rank, for a complete table."""
    return behind_peers(table["end"] - table.waited)


def find_straggler(table: Table, device: str) -> Straggler | None:
    if len(table) < FEWEST_STEPS or len(table.ranks) < 2:
        return None
    late = lateness(table)
    step_ms = float(np.median(table["end"]))
    threshold = max(FLOOR_MS["cuda" if device.startswith("cuda") else "cpu"], FLOOR_SHARE * step_ms)
    return _always_late(table, late, threshold) or _sometimes_late(
        table, late, max(2 * threshold, step_ms / 2)
    )


def _always_late(table: Table, late: np.ndarray, threshold: float) -> Straggler | None:
    typical = np.median(late, axis=0)
    # One phase shows a steady delay more clearly than the whole step, which has the noise of all three.
    measures = [late, *map(behind_peers, table.phases.values())]
    often = np.max([(measure > threshold / 2).mean(axis=0) for measure in measures], axis=0)
    # A rank that is late by luck must not pass, however few the steps and many the ranks. This is
    # Hoeffding's bound at 1 in 20, with three steps counted as one, since luck comes in streaks.
    by_chance = 0.5 + np.sqrt(np.log(20 * late.shape[1]) / (2 * len(table) / 3))
    columns = np.flatnonzero((typical > threshold) & (often >= np.clip(by_chance, 0.7, 0.95) - 1e-9))
    if not len(columns):
        return None
    worst = int(columns[typical[columns].argmax()])
    return _describe(table, late, worst, late[:, worst] > threshold / 2, columns[columns != worst])


def _sometimes_late(table: Table, late: np.ndarray, threshold: float) -> Straggler | None:
    """One rank has nearly all the long delays, and they add up: it logs or saves on its own, say."""
    long = late > threshold
    worst = int(long.sum(axis=0).argmax())
    steps = long[:, worst]
    alone = steps.sum() >= max(FEWEST_STEPS + 3, 0.9 * long.any(axis=1).sum())
    if not alone or late[steps, worst].sum() < 0.1 * table["end"][:, worst].sum():
        return None
    return _describe(table, late, worst, steps, np.empty(0, dtype=int))


def _describe(table: Table, late: np.ndarray, column: int, steps: np.ndarray, also: np.ndarray) -> Straggler:
    phase_ms = {}
    for phase, times in table.phases.items():
        peers = np.median(np.delete(times[steps], column, axis=1), axis=1)
        phase_ms[phase] = float(np.median(times[steps, column] - peers))
    return Straggler(
        rank=int(table.ranks[column]),
        late_ms=float(np.median(late[steps, column])),
        phase=max(phase_ms, key=phase_ms.__getitem__),
        phase_ms=phase_ms,
        share_of_steps=float(steps.mean()),
        also_late=table.ranks[also].tolist(),
    )
