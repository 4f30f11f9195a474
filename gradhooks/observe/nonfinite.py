"""Find where a NaN or an infinity was born: the first step, rank and parameter, before the sum hid it.

Each rank checks its own gradients as they enter the buffer. Under CUDA the answers reach each host some
steps later, so a step is judged only once every rank has said that it has read that far.
"""

import cmath
import math
import time
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch

from gradhooks.buckets.layout import Layout
from gradhooks.comm.communicator import Communicator
from gradhooks.comm.control import set_bits
from gradhooks.comm.stream import Clock, Readback, Stamp
from gradhooks.errors import name_ranks
from gradhooks.observe.scaler import ScalerWatch
from gradhooks.telemetry.records import THE_LOSS, NonFiniteRecord

_READ_EVERY = 1.0  # seconds
_LAST_WAIT = 1.0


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


class _Check(NamedTuple):
    """Of neighbouring slots, cut into rows of `row_size` values. If that is 0, each gradient is a row."""

    step: int
    turn: int
    layout: Layout
    numbers: Sequence[int]
    row_size: int
    flag: torch.Tensor  # NaN if a row is not finite, or else 0
    row: torch.Tensor  # the first such
    scaler: "weakref.ref[torch.amp.GradScaler] | None"  # that scaled these gradients

    def parameter(self, row: int) -> str:
        if not self.row_size:
            return self.layout.names[self.numbers[row]]
        offsets = self.layout.offsets
        after = bisect_right(
            self.numbers, offsets[self.numbers[0]] + row * self.row_size, key=offsets.__getitem__
        )
        return self.layout.names[self.numbers[after - 1]]


class NonFiniteCheck:
    def __init__(self, comm: Communicator) -> None:
        self._comm, self.scalers = comm, ScalerWatch()
        self._step = -1
        self.take_turn = count().__next__
        self._checks: list[_Check] = []  # whose answers are still on a device
        self._filled: Stamp = None  # once those are there
        self._reading: deque[tuple[list[_Check], Readback, Readback]] = deque()
        self._read_at = 0.0
        self._found: dict[int, Finding] = {}  # on this rank, by step, until the ranks have judged it
        self._streak: tuple[NonFiniteRecord, int] | None = None  # the latest run of such steps, and its end

    # During a pass.

    def start(self, step: int, layout: Layout, device: torch.device, clock: Clock) -> None:
        """`clock` is that of `device`."""
        if step == self._step:  # backward raised, and its step is taken again
            self._checks = [check for check in self._checks if check.step != step]
            self._found.pop(step, None)
        self._step, self._layout, self._device, self._clock = step, layout, device, clock
        self._scaler = self.scalers.current()

    def check_finite(self, values: torch.Tensor, numbers: Sequence[int], row_size: int = 0) -> None:
        """At a part of one parameter's gradient, or with a `row_size`, at the flat slots of several."""
        on_cpu = values.is_cpu
        self._notice_scaler()
        # On CPU a sum is the cheapest way to read them. If it only overflowed, the rest finds nothing.
        if (
            on_cpu and (self._step in self._found or cmath.isfinite(values.sum().item()))
        ) or not values.numel():
            return
        if row_size:
            largest = torch.linalg.vector_norm(values.view(-1, row_size), math.inf, 1)
        else:
            largest = torch.linalg.vector_norm(values, math.inf)
        self._add(largest, numbers, row_size, self.take_turn())

    def check_largest(self, largest: torch.Tensor, numbers: Sequence[int], turn: int | None = None) -> None:
        """At each gradient's largest magnitude. A `turn` that was taken earlier says when they came."""
        self._notice_scaler()
        self._add(largest, numbers, 0, self.take_turn() if turn is None else turn)

    def _notice_scaler(self) -> None:
        self._scaler = self._scaler or self.scalers.current()  # a weighted loss starts the pass before it

    def _add(self, largest: torch.Tensor, numbers: Sequence[int], row_size: int, turn: int) -> None:
        flag, row = largest.sub_(largest).max(0)
        check = _Check(self._step, turn, self._layout, numbers, row_size, flag, row, self._scaler)
        if largest.is_cpu:
            self._take([check], [check.flag.item()], [int(check.row)])
        else:
            self._checks.append(check)

    def findings(self) -> tuple[int, dict[str, Finding]]:
        """For this rank's report: the step that it has read up to, and what it found."""
        while self._reading and (rows := self._reading[0][2].value()) is not None:
            checks, flags, _ = self._reading.popleft()
            self._take(checks, flags.value(), rows)
        unread = self._reading[0][0] if self._reading else self._checks
        read_to = unread[0].step - 1 if unread else self._step
        return read_to, {str(step): finding for step, finding in self._found.items()}

    # After it.

    def step_ended(self, at_once: bool) -> None:
        """With all transfers waited for. A device's answers are cheaper to fetch several steps at a time."""
        if not self._checks:
            return
        if at_once or time.monotonic() > self._read_at + _READ_EVERY:
            checks, self._checks, self._read_at = self._checks, [], time.monotonic()
            flags, rows = (Readback(each, self._clock) for each in self._answers(checks))
            self._reading.append((checks, flags, rows))
        self._clock.recycle([self._filled] if self._filled else [])
        self._filled = self._clock.now()

    def judge(self, read_to: int, found: Mapping[str, Sequence[Any]]) -> list[NonFiniteRecord]:
        """From the merged report: a record for each step that every rank has now read."""
        records = []
        for step in sorted(step for step in map(int, found) if step <= read_to):
            self._found.pop(step, None)
            records.append(self._record(step, Finding(*found[str(step)])))
        return records

    def last_records(self) -> list[NonFiniteRecord]:
        """Once training is over: what this rank has found that the ranks never came to judge."""
        if self._filled is None or self._clock.is_capturing():
            return []
        deadline = time.monotonic() + _LAST_WAIT
        while not self._clock.passed([self._filled]):
            if time.monotonic() > deadline:
                return []
            time.sleep(0.001)
        checks, self._checks = self._checks, []
        if checks:
            self._take(checks, *(each.tolist() for each in self._answers(checks)))
        return self.judge(*self.findings())

    def _answers(self, checks: Sequence[_Check]) -> list[torch.Tensor]:
        columns = [check.flag for check in checks], [check.row for check in checks]
        if len({check.flag.device for check in checks} | {self._device}) > 1:
            return [torch.stack([each.to(self._device) for each in column]) for column in columns]
        return list(map(torch.stack, columns))

    def _take(self, checks: Sequence[_Check], flags: Sequence[float], rows: Sequence[int]) -> None:
        for check, flag, row in sorted(zip(checks, flags, rows, strict=True), key=lambda each: each[0].turn):
            if math.isnan(flag) and check.step not in self._found:
                rank = self._comm.rank
                overflow = self.scalers.explains_overflow(check.scaler, self._device, self._clock)
                self._found[check.step] = Finding(rank, check.parameter(row), f"{1 << rank:x}", overflow)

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
