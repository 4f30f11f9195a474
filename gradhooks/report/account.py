"""Where the time went, in parts that add up.

A step is what a prompt rank works when it does not pause, what even the last rank to arrive waits, and a
rest. The rest goes to whatever kept the last rank: a pause, its input, or just more work. But any of it that
a busy link would have taken anyway goes to communication. Evaluation is set apart beforehand.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradhooks.report import hidden_delay, pauses
from gradhooks.report.evaluation import Evaluation
from gradhooks.report.lateness import Straggler, busy
from gradhooks.report.pauses import BACKWARD, FORWARD, INPUT, OPTIMIZER, Blame
from gradhooks.report.run import COLLECTIVES, GATHERS, REDUCTION, Attempt, Run, Table

PARTS = ("compute", "optimizer", "input", "communication", "late_rank", "pauses", "evaluation")


@dataclass(frozen=True)
class Account:
    """Of one wrapper's steps in one attempt, after start-up."""

    mean_ms: dict[str, float]  # by part
    communication_ms: dict[str, float]  # that part, by where it goes: wire, collectives, gather, contention
    blame: dict[str, Blame]  # for input, pauses and late_rank
    pauses: int  # steps that had one
    total_ms: float
    median_wire_ms: float
    median_communication_ms: float
    hidden_delay_ms: float  # the mean delay of the last rank that cost nothing, and counts as communication

    @property
    def step_ms(self) -> float:
        return sum(self.mean_ms.values())

    def share(self, part: str) -> float:
        return self.mean_ms[part] / self.step_ms


def make_account(
    run: Run,
    attempt: Attempt,
    evaluation: Evaluation,
    stragglers: Sequence[Straggler],
    floor_ms: float,
    overlaps_gather: bool,
    usually_hidden_ms: float,
) -> Account:
    """`usually_hidden_ms` is a late rank's hidden delay in a job whose buckets are not timed in each step."""
    sample = evaluation.training
    table = sample.table
    prompt = ~np.isin(table.ranks, [each.rank for each in stragglers])
    bursty = np.isin(table.ranks, [each.rank for each in stragglers if each.in_bursts])
    paused = pauses.find_pauses(sample, floor_ms)
    calm = table.own - paused
    work = calm[:, :, prompt].mean(axis=2).clip(0)
    shortest = table.waits.min(axis=2).clip(0)
    sent = {
        "wire": shortest[REDUCTION].sum(axis=0),
        "collectives": shortest[COLLECTIVES].sum(axis=0),
        "gather": table.waits[GATHERS].sum(axis=0).min(axis=1).clip(0),
        "contention": table["contention_ms"].mean(axis=1).clip(0),
    }
    # The collector may also run while a rank waits, and that is not the wire's doing.
    unseen = (table["gc_ms"] - paused.sum(axis=0)).clip(0)
    collected = np.minimum(unseen.max(axis=1), (sent["wire"] - np.median(sent["wire"])).clip(0))
    sent["wire"] = sent["wire"] - collected
    paused[BACKWARD] += np.minimum(unseen, collected[:, None])

    rest = (table.lengths - work.sum(axis=0) - sum(sent.values())).clip(0)

    def take(claim: np.ndarray) -> np.ndarray:
        nonlocal rest
        taken = np.clip(claim, 0, rest)
        rest = rest - taken
        return taken

    gaps, hidden = hidden_delay.behind_buckets(run, table, prompt, evaluation.ms == 0, floor_ms)
    hidden = np.maximum(hidden, np.minimum(usually_hidden_ms, gaps))
    # Where all ranks vary, the rest is measured from their mean, and so is smaller than the gap.
    hidden = take(hidden * np.minimum(rest / np.maximum(gaps, 1e-9), 1))
    behind_gather = take(hidden_delay.behind_gather(table, prompt) * overlaps_gather)
    sent["wire"], sent["gather"] = sent["wire"] + hidden, sent["gather"] + behind_gather

    late = take(busy(table).max(axis=1) - busy(table)[:, ~bursty].max(axis=1))
    paused[:, :, bursty] = 0
    starved = paused[INPUT] * _waits_for_data(run, table, paused[INPUT] > 0)
    paused[INPUT] -= starved
    in_pauses = take(paused.max(axis=2).sum(axis=0))
    between = (calm[INPUT] + starved)[:, prompt]
    # A teacher's forward, or clipping, also runs between steps.
    in_models = work[INPUT] * pauses.share_of("model", run, table, INPUT, paused[INPUT] == 0)
    parts = {
        "compute": work[FORWARD] + work[BACKWARD] + in_models,
        "optimizer": work[OPTIMIZER],
        "input": work[INPUT] - in_models + take(between.max(axis=1) - work[INPUT]),
        "communication": sum(sent.values()),
        "late_rank": late + rest,
        "pauses": in_pauses,
        "evaluation": evaluation.ms,
    }
    if attempt.world == 1:  # nothing is sent, and filling the buckets is work
        parts["compute"], parts["communication"] = parts["compute"] + parts["communication"], 0 * rest
        sent = dict.fromkeys(sent, 0 * rest)
    means = {part: float(sample.mean(times)) for part, times in parts.items()}
    scale = sample.total_ms / sample.steps / max(sum(means.values()), 1e-9)

    input_lost = np.zeros_like(paused)
    input_lost[INPUT][:, prompt] = between.clip(0)
    behind = (calm + (table.own - calm) * bursty - work[:, :, None]).clip(0)
    lost = {"input": input_lost, "pauses": paused, "late_rank": behind * (~prompt if stragglers else 1)}
    return Account(
        mean_ms={part: means[part] * scale for part in PARTS},
        communication_ms={name: float(sample.mean(times)) * scale for name, times in sent.items()},
        blame={part: pauses.blame(run, table, times) for part, times in lost.items()},
        pauses=round(sample.weights[paused.any(axis=(0, 2))].sum()),
        total_ms=sample.total_ms,
        median_wire_ms=float(np.median(sent["wire"])),
        median_communication_ms=float(np.median(parts["communication"])),
        hidden_delay_ms=float(sample.mean(hidden + behind_gather)) * scale,
    )


def _waits_for_data(run: Run, table: Table, paused: np.ndarray) -> np.ndarray:
    """Which pauses between steps are input: those in a data loader, and those that all ranks share."""
    kinds = pauses.kinds(run, table, INPUT)
    for kind in ("data_loader", "checkpoint", "compiling", "model"):
        if pauses.share_of(kind, run, table, INPUT, paused) > 0.5:  # a short pause is not always seen
            kinds = np.where(kinds == "", kind, kinds)
    unexplained = np.isin(kinds, ("", "line")) & (2 * table["gc_ms"] < table.own[INPUT])
    together = paused.sum(axis=1, keepdims=True) >= max(len(table.ranks), 2)
    # Ranks that each pause at random will sometimes do so in the same step.
    as_a_rule = 2 * together.sum() > paused.any(axis=1).sum()
    return (kinds == "data_loader") | (unexplained & together & as_a_rule)
