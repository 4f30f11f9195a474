"""Tells evaluation from training, and takes it out of the steps so that it is never seen as a loss.

Passes under `no_grad` that most steps have are training: a teacher, generation, or a cached loss. What only
some steps have beyond that is evaluation. So is the extra input, and the extra waiting, of those steps.
"""

from dataclasses import dataclass, replace

import numpy as np

from gradhooks.report import lines, pauses
from gradhooks.report.lateness import BURST_SHARE
from gradhooks.report.pauses import INPUT
from gradhooks.report.run import Run, Table
from gradhooks.report.sample import Sample

_OWN_WAITS = (*lines.COLLECTIVES, *lines.GATHERS)
"""Evaluation has waits of its own: for its metrics, and for sharded weights."""
_WAITS_FOR_PEERS = (*_OWN_WAITS, "forward_wait", *lines.REDUCTIONS, "exposed_ms")
"""Where a rank may sit out another rank's evaluation, in the order in which it gets there."""


@dataclass(frozen=True)
class Evaluation:
    training: Sample  # the same steps with evaluation taken out
    ms: np.ndarray  # how much of each step is evaluation
    ranks: list[int]  # that evaluate


def find_evaluation(run: Run, sample: Sample, floor_ms: float) -> Evaluation:
    table, settled = sample.table, sample.settled

    def excess(column: str) -> np.ndarray:
        return (table[column] - np.quantile(settled[column], 0.5, axis=0, method="lower")).clip(0)

    kinds = pauses.kinds(run, table, INPUT)
    if table["no_grad_ms"].any():
        passes = excess("no_grad_ms") * (excess("no_grad_ms") > _usual_spread(settled, floor_ms))
        work = passes
    else:
        passes = np.zeros_like(table["end"])
        work = _pauses_in_the_model(run, sample, kinds, floor_ms)
    evaluates = work.any(axis=1, keepdims=True)
    if not evaluates.any():
        return Evaluation(sample, np.zeros(len(table)), [])

    saves = kinds == "checkpoint"
    taken = {"no_grad_ms": passes, "input_ms": excess("input_ms") * (evaluates & ~saves)}
    own = taken["no_grad_ms"] + taken["input_ms"]
    # If a rank saves a checkpoint, the others' longer collectives are a wait for the checkpoint.
    waits = sum(map(excess, _OWN_WAITS)) * (evaluates & ~saves.any(axis=1, keepdims=True))
    # Evaluation lasts as long as it does on the slowest rank, and every other rank gives up as much time.
    # Input comes last, for a rank that saved its checkpoint while another one evaluated.
    owed = (own + waits).max(axis=1, keepdims=True) - own
    for column in (*_WAITS_FOR_PEERS, "input_ms"):
        more = np.minimum(owed, excess(column) - taken.get(column, 0))
        taken[column], owed = taken.get(column, 0) + more, owed - more

    training = replace(table, values=table.values.copy())
    for column, times in taken.items():
        training[column][:] -= times
        training["end"][:] -= times
    by_rank = sample.weights @ work
    return Evaluation(
        replace(sample, table=training, settled=_without(settled, table.steps[evaluates[:, 0]])),
        (table.lengths - training.lengths).clip(0),
        table.ranks[by_rank > 0.1 * by_rank.max()].tolist(),
    )


def _usual_spread(settled: Table, floor_ms: float) -> np.ndarray:
    """By rank, how far above the usual its passes under `no_grad` may go in a step that only trains."""
    low, usual = np.quantile(settled["no_grad_ms"], [0.1, 0.5], axis=0, method="lower")
    # Generation takes a time with a long tail, so the spread above the usual is wider than that below.
    return np.maximum(8 * (usual - low), np.maximum(BURST_SHARE * usual, floor_ms)) * (usual > 0)


def _pauses_in_the_model(run: Run, sample: Sample, kinds: np.ndarray, floor_ms: float) -> np.ndarray:
    """Earlier releases did not time passes under `no_grad`, but their ranks were seen inside the model."""
    if not (in_model := kinds == "model").any():
        return np.zeros(kinds.shape)
    paused = pauses.find_pauses(sample, floor_ms)[INPUT]
    if pauses.share_of("model", run, sample.table, INPUT, paused > 0) > 0.5:
        in_model |= kinds == ""  # a short pause is not always seen
    return paused * in_model * (2 * sample.table["gc_ms"] < paused)  # the collector runs anywhere


def _without(table: Table, steps: np.ndarray) -> Table:
    """The table without these steps, unless that would leave none."""
    kept = ~np.isin(table.steps, steps)
    return table.rows(kept) if kept.any() else table
