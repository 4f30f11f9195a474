"""The slowest steps, and who or what held each one up."""

from dataclasses import dataclass

import numpy as np

from gradhooks.report.evaluation import Evaluation
from gradhooks.report.lines import PHASES
from gradhooks.report.pauses import Blame, blame
from gradhooks.report.run import Run
from gradhooks.telemetry.sampling import SLOW

SLOWEST_STEPS = 10


@dataclass(frozen=True)
class SlowStep:
    step: int
    step_ms: float
    evaluation_ms: float  # the part of `step_ms` that is evaluation
    lost_ms: float  # what the blamed phase added to the step
    blame: Blame  # its phase may also be communication


def slowest_steps(
    run: Run, evaluation: Evaluation, prompt: np.ndarray, communication_ms: float
) -> list[SlowStep]:
    """Evaluation does not make a step slow. `communication_ms` is what a usual step spends on that."""
    table, settled = evaluation.training.table, evaluation.training.settled
    # A late rank must not set the standard that it is measured by. Of two ranks, it would be half of it.
    usual = np.median(settled.own[:, :, prompt], axis=(1, 2))[:, None, None]
    usual_wait = np.median(settled.waits.min(axis=2).sum(axis=0))
    listed = (evaluation.ms == 0) | (table.lengths > SLOW * np.median(settled.lengths))
    rows = np.flatnonzero(listed) if listed.any() else np.arange(len(table))
    found = []
    for row in rows[np.argsort(-table.lengths[rows])[:SLOWEST_STEPS]]:
        step = table.rows(np.array([row]))
        excess = (step.own - usual).clip(0)
        latest = excess.sum(axis=(0, 1))
        # Ranks that were held up about as long share the blame.
        culprit = blame(run, step, excess * (latest >= 0.8 * latest.max()))
        lost_ms, waited = excess[PHASES.index(culprit.phase)].max(), step.waits.min(axis=2).sum() - usual_wait
        if waited > lost_ms:
            lost_ms, culprit = waited, Blame([], "communication", None, None)
        # A delay that was hidden behind communication did not make the step longer.
        length, evaluation_ms = float(step.lengths[0]), float(evaluation.ms[row])
        lost_ms = max(min(float(lost_ms), length - float(usual.sum()) - communication_ms), 0.0)
        found.append(SlowStep(int(step.numbers[0]), length + evaluation_ms, evaluation_ms, lost_ms, culprit))
    return found
