"""Where a rank's own work took far longer than it usually does, and what the rank was doing then."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from gradhooks.report.lateness import BURST_SHARE
from gradhooks.report.lines import PHASES
from gradhooks.report.run import Run, Table
from gradhooks.report.sample import Sample
from gradhooks.telemetry.places import Place

INPUT, OPTIMIZER, FORWARD, BACKWARD = range(len(PHASES))
_TICK_MS = 100  # between two looks at a rank's stack


@dataclass(frozen=True)
class Blame:
    """For some lost time."""

    ranks: list[int]  # that have most of it; none if it is spread over the job
    phase: str
    doing: str | None  # gc, or a place's kind
    line: str | None


def find_pauses(sample: Sample, floor_ms: float) -> np.ndarray:
    """[phase, step, rank]: the ms beyond that rank's usual, or 0 where that is within its usual spread."""
    low, usual = np.quantile(_could_pause(sample.settled), [0.1, 0.5], axis=1, keepdims=True)
    least = max(floor_ms, BURST_SHARE * float(np.median(sample.settled.lengths)))
    excess = _could_pause(sample.table) - usual
    is_pause = excess > np.maximum(4 * (usual - low), least)
    # Where forward and backward both grow, the batch was larger.
    growth = (excess / np.maximum(usual, floor_ms))[FORWARD:]
    is_pause[FORWARD:] &= growth.min(axis=0) < 0.25 * growth.max(axis=0)
    return excess * is_pause


def _could_pause(table: Table) -> np.ndarray:
    """A rank's own work without its passes under `no_grad`, whose length may vary widely and is no pause."""
    own = table.own.copy()
    own[FORWARD] -= table["no_grad_ms"]
    return own


def kinds(run: Run, table: Table, phase: int) -> np.ndarray:
    """By step and rank, the kind of place at which it was seen in this phase, or an empty string."""
    return np.array(["", *(place.kind[:20] for place in run.places)])[_places(table, phase)]


def share_of(kind: str, run: Run, table: Table, phase: int, where: np.ndarray) -> float:
    """Of the phase's time in these cells, going by those in which the rank was seen."""
    seen = where & (_places(table, phase) > 0)
    weights = np.maximum(table.own[phase][seen], _TICK_MS)
    return float(weights[kinds(run, table, phase)[seen] == kind].sum() / max(weights.sum(), 1))


def blame(run: Run, table: Table, lost: np.ndarray) -> Blame:
    """`lost` has ms by phase, step and rank."""
    by_rank, phase = lost.sum(axis=(0, 1)), int(lost.sum(axis=(1, 2)).argmax())
    order = np.argsort(-by_rank)
    few = order[: 1 + np.searchsorted(by_rank[order].cumsum(), 0.8 * by_rank.sum())]
    ranks = sorted(table.ranks[few].tolist()) if len(few) <= max(len(order) // 2, 1) else []
    lost = lost[phase]
    # The stack speaks of the lost time only where that is most of the phase.
    numbers = _places(table, phase) * (2 * lost >= table.own[phase])
    totals = np.bincount(numbers.ravel(), np.maximum(lost, _TICK_MS).ravel() * (lost > 0).ravel())[1:]
    seen = {place: total for place, total in zip(run.places, totals.tolist(), strict=False) if total}
    in_gc = 2 * np.minimum(table["gc_ms"], lost).sum() > lost.sum()
    return Blame(ranks, PHASES[phase], "gc" if in_gc else _majority(seen, 0), _majority(seen, 1))


def _places(table: Table, phase: int) -> np.ndarray:
    return table[f"place_{PHASES[phase]}"].astype(int)


def _majority(seen: dict[Place, float], field: int) -> str | None:
    totals: Counter[str] = Counter()
    for place, total in seen.items():
        totals[place[field]] += round(total)
    return next((name for name, total in totals.items() if 2 * total > totals.total()), None)
