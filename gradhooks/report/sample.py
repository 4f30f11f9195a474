"""The steps that stand for a run. A long one has only some on disk: one in each stride, and the slow ones."""

from dataclasses import dataclass

import numpy as np

from gradhooks.report.run import Table
from gradhooks.telemetry.sampling import EVERY_STEP_UNTIL, SLOW, STRIDE
from gradhooks.telemetry.stats import START_UP_STEPS

WARM_UP_STEPS = 20


@dataclass(frozen=True)
class Sample:
    table: Table  # for means: the steps after start-up that all ranks have
    weights: np.ndarray  # how many steps of the run each stands for
    total_ms: float  # of all those steps, which is known exactly
    settled: Table  # for medians: the steps after warm-up, with no preference for slow ones

    @classmethod
    def of(cls, recorded: Table) -> "Sample":
        complete = recorded.complete()
        table = complete.rows(complete.steps >= min(START_UP_STEPS, complete.steps[-1]))
        settled = _after_warm_up(complete)
        rest = recorded.rows(recorded.steps >= table.steps[0])
        skipped = np.nan_to_num(rest["skipped_steps"]).clip(0)
        counts = rest.present.sum(axis=0) + skipped.sum(axis=0)
        times = np.nansum(rest["end"] + skipped * rest["skipped_step_ms"], axis=0)
        missing, on_disk_ms = counts.max() - len(table), float(table.lengths.sum())
        if missing < 1:
            return cls(table, np.ones(len(table)), on_disk_ms, settled)
        missing_ms = max(float(times[counts.argmax()]) - on_disk_ms, 0.0)
        slow = table.lengths > SLOW * np.median(settled.lengths)
        return cls(table, 1 + _stand_ins(table, slow, missing, missing_ms), on_disk_ms + missing_ms, settled)

    @property
    def steps(self) -> float:
        return float(self.weights.sum())

    def mean(self, by_step: np.ndarray) -> np.ndarray:
        """Over the first axis."""
        return np.average(by_step, axis=0, weights=self.weights)

    def percentile(self, share: float) -> float:
        """Of the steps' lengths."""
        order = self.table.lengths.argsort()
        reached = np.searchsorted(self.weights[order].cumsum(), share * self.steps - 1e-9)
        return float(self.table.lengths[order[reached]])


def _stand_ins(table: Table, slow: np.ndarray, missing: float, missing_ms: float) -> np.ndarray:
    """Share the missing steps between the usual and the slow ones on disk, so that their time is right."""
    near = table.steps >= (EVERY_STEP_UNTIL if table.steps[-1] >= EVERY_STEP_UNTIL else 0)
    usual, slow = near & ~slow, near & slow
    if not (usual.any() and slow.any()):
        return near * missing / near.sum()
    usual_ms, slow_ms = table.lengths[usual].mean(), table.lengths[slow].mean()
    slow_ones = np.clip((missing_ms - missing * usual_ms) / (slow_ms - usual_ms), 0, missing)
    return usual * (missing - slow_ones) / usual.sum() + slow * slow_ones / slow.sum()


def _after_warm_up(table: Table) -> Table:
    last = table.steps[-1]
    chosen = table.steps >= min(WARM_UP_STEPS, (last + 2) // 3, last)
    # Sample a long run's start like the rest, or it would outweigh that.
    sampled = chosen & (table.steps % STRIDE == 0)
    return table.rows(sampled if last >= 1.5 * EVERY_STEP_UNTIL and sampled.sum() >= 30 else chosen)
