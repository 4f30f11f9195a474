"""Find where a NaN or an infinity was born: the first step, rank and parameter, before the sum hid it.

Each rank measures its own gradients (`own_norms.py`). Under CUDA the answers reach each host some
steps later, so a step is judged only once every rank has said that it has read that far.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gradhooks.buckets.layout import Layout
from gradhooks.comm.communicator import Communicator
from gradhooks.comm.control import set_bits
from gradhooks.comm.stream import Clock
from gradhooks.errors import name_ranks
from gradhooks.observe.findings.spikes import Jump, RecentNorms
from gradhooks.observe.own_norms import OwnNorms
from gradhooks.telemetry.records import THE_LOSS, NonFiniteRecord

_LEAST_SCALE = 2.0**-10  # a loss that is scaled down this far does not overflow because of its scale


class Finding(NamedTuple):
    """Of one step, as it travels in a report."""

    rank: int  # the lowest that had one
    parameter: str  # the first on that rank
    ranks: str  # a bitmap, in hexadecimal
    overflow: bool  # a GradScaler skips the step


def merge_findings(one: Sequence[Any], other: Sequence[Any]) -> Finding:
    first, second = sorted((Finding(*one), Finding(*other)))
    ranks = int(first.ranks, 16) | int(second.ranks, 16)
    return first._replace(ranks=f"{ranks:x}", overflow=first.overflow and second.overflow)


class NonFiniteCheck:
    """Its steps count backward passes. It also reports the passes in which this rank's norm jumped."""

    def __init__(self, comm: Communicator, on_norm: Callable[[int, float, bool], None]) -> None:
        """`on_norm` is given each pass, its norm, and whether that is far above the recent ones."""
        self._comm, self._on_norm = comm, on_norm
        self.norms, self._recent = OwnNorms(), RecentNorms(comm.rank)
        self._found: dict[int, Finding] = {}  # on this rank, by step, until the ranks have judged it
        self._jumps: dict[int, Jump] = {}  # likewise
        self._streak: tuple[NonFiniteRecord, int] | None = None  # the latest run of such steps, and its end

    def start(self, step: int, layout: Layout, device: torch.device, clock: Clock) -> None:
        self._found.pop(step, None)  # if backward raised, its step is taken again
        self.norms.start(step, layout, device, clock)

    def findings(self) -> tuple[int, dict[str, Finding], dict[str, Jump]]:
        """For this rank's report: the step that it has read up to, and what it found."""
        (read_to, passes), rank = self.norms.arrived(), self._comm.rank
        for step, each in passes.items():
            if each.first_nonfinite is not None:
                overflow = each.scaler is not None and each.loss_scale >= _LEAST_SCALE
                self._found[step] = Finding(rank, each.first_nonfinite, f"{1 << rank:x}", overflow)
            elif math.isfinite(each.norm):
                if jump := self._recent.see(step, each.norm, each.largest_in):
                    self._jumps[step] = jump
                self._on_norm(step, each.norm, jump is not None)
                self.norms.notable = self._recent.raised * each.loss_scale / 4
        found = {str(step): each for step, each in self._found.items()}
        return read_to, found, {str(step): each for step, each in self._jumps.items()}

    def judge(self, read_to: int, found: Mapping[str, Sequence[Any]]) -> list[NonFiniteRecord]:
        """From the merged report: a record for each step that every rank has now read."""
        records = []
        for step in sorted(step for step in map(int, found) if step <= read_to):
            self._found.pop(step, None)
            records.append(self._record(step, Finding(*found[str(step)])))
        return records

    def judge_jumps(self, read_to: int, jumps: Mapping[str, Sequence[Any]]) -> dict[int, Jump]:
        """Likewise, the spikes among the jumps."""
        judged = {step: Jump(*jumps[str(step)]) for step in sorted(map(int, jumps)) if step <= read_to}
        self._jumps = {step: jump for step, jump in self._jumps.items() if step not in judged}
        return {step: jump for step, jump in judged.items() if jump.is_spike}

    def last_records(self) -> list[NonFiniteRecord]:
        """Once training is over: what this rank has found that the ranks never came to judge."""
        return self.judge(*self.findings()[:2]) if self.norms.finish() else []

    def _record(self, step: int, finding: Finding) -> NonFiniteRecord:
        record: NonFiniteRecord = {
            "kind": "nonfinite",
            "step": step,
            "ranks": self._comm.members.of(set_bits(int(finding.ranks, 16))),
            "parameter": finding.parameter,
            "overflow": finding.overflow,
        }
        first = self._streak[0] if self._streak and self._streak[1] == step - 1 else record
        self._streak = first, step
        # What passed for overflows was none, if a falling scale has not ended them.
        return first | {"overflow": False} if first["overflow"] and not finding.overflow else record


def describe(record: NonFiniteRecord) -> str:
    if record["parameter"] == THE_LOSS:
        return f"the loss was not finite at step {record['step']} on {name_ranks(record['ranks'])}."
    return (
        f"a gradient was not finite at step {record['step']} on {name_ranks(record['ranks'])}, before the "
        f"sum over ranks. On rank {record['ranks'][0]} the first was that of {record['parameter']!r}."
    )
