"""Notice ranks that would take different optimizer steps.

With `optimizer.shard` each rank steps its share for all, and the gather leaves the replicas equal whatever
they did. So the weights cannot show a difference, and what goes into each step is compared instead: one
number for each gradient, weight, edited state tensor and hyperparameter on a device.

The numbers reach the host without making it wait, and a digest of them rides in a later step's control round.
"""

import math
import time
import weakref
import zlib
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

import torch

from gradhooks.comm.communicator import Communicator
from gradhooks.comm.cpu.threads import HostClock
from gradhooks.comm.stream import Clock, Readback
from gradhooks.errors import DriftError

_TOPIC = "checking the optimizer's step"
_DIFFERENT = -1  # in place of a digest
_ROUNDING = 2e-5  # two kinds of GPU may give numbers that differ by this share
_checks: weakref.WeakKeyDictionary[Communicator, "StepCheck"] = weakref.WeakKeyDictionary()


class Numbers(NamedTuple):
    """One number for each of some named things."""

    what: str  # with a place for a name, as in "the gradient of {}"
    names: Sequence[str]
    values: torch.Tensor


class _Step:
    def __init__(
        self, number: int, groups: Iterable[Numbers], clocks: Mapping[torch.device, Clock], advice: str
    ) -> None:
        self.number, self.advice = number, advice
        self._groups = [
            (
                what,
                names,
                Readback(values, clocks[values.device])
                if values.device in clocks
                else Readback(values.cpu(), HostClock()),
            )
            for what, names, values in groups
        ]
        self._values: list[list[float]] | None = None

    def has_arrived(self) -> bool:
        if self._values is None and None not in (values := [each.value() for _, _, each in self._groups]):
            self._values = values
        return self._values is not None

    def digest(self) -> int:
        return zlib.crc32(b"".join(array("d", values) for values in self._values or ()))

    def by_name(self) -> dict[str, float]:
        groups = zip(self._groups, self._values or (), strict=True)
        return {
            what.format(repr(name)): value
            for (what, names, _), values in groups
            for name, value in zip(names, values, strict=True)
        }


class StepCheck:
    """For all sharded optimizers of one process group. Every rank adds the same steps."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = weakref.proxy(comm)
        self._steps: deque[_Step] = deque()  # that have yet to be compared
        self._reviewed = 0

    def add(
        self, number: int, groups: Iterable[Numbers], clocks: Mapping[torch.device, Clock], advice: str
    ) -> None:
        """`clocks` has those of the GPUs. `advice` ends the error's message."""
        self._steps.append(_Step(number, groups, clocks, advice))

    def drop_latest(self) -> None:
        self._steps.pop()

    def digests(self) -> list[int]:
        """For a control round: those of the oldest steps, as far as the device has got."""
        return [step.digest() for step in takewhile(_Step.has_arrived, self._steps)]

    def review(self, digests: Sequence[int]) -> None:
        """Collective, with the merge of all ranks' digests."""
        for digest in digests[: len(self._steps)]:
            step, self._reviewed = self._steps.popleft(), self._reviewed + 1
            if digest == _DIFFERENT:
                self._compare(step)

    def compare_all(self) -> None:
        """Collective, and waits for the device."""
        if self._steps:
            self._comm.waits.poll(lambda: all(step.has_arrived() for step in self._steps), "its device")
            self.review(self._comm.control.all_reduce_object(_TOPIC, self.digests(), merge_digests))

    def unchecked(self, deadline: float) -> Iterator[tuple[str, dict[str, float]]]:
        """When the job ends: a name for each step that is still to be compared, and its numbers."""
        for serial, step in enumerate(self._steps, self._reviewed):
            while not step.has_arrived() and time.monotonic() < deadline:
                time.sleep(0.001)
            if step.has_arrived():
                yield str(serial), step.by_name()

    def _compare(self, step: _Step) -> None:
        everyone, members = self._comm.control.all_gather_object(_TOPIC, step.by_name()), self._comm.members
        found = [first_difference(everyone[0], theirs) for theirs in everyone]
        if name := next(filter(None, found), None):
            self._steps.clear()
            odd = members.name(*(rank for rank, each in enumerate(found) if each == name))
            raise DriftError(
                f"the replicas differ at step {step.number}: {name} on {odd} is not what it is on "
                f"{members.name(0)}. {step.advice}"
            )


def first_difference(one: Mapping[str, float], other: Mapping[str, float]) -> str | None:
    """The name of the first number that differs by more than rounding, or that only one rank has."""
    return next((name for name in {**one, **other} if not _is_close(one.get(name), other.get(name))), None)


def step_check_of(comm: Communicator) -> StepCheck:
    return _checks.setdefault(comm, StepCheck(comm))


def merge_digests(one: Sequence[int], other: Sequence[int]) -> list[int]:
    """Of the steps that both ranks have."""
    return [a if a == b else _DIFFERENT for a, b in zip(one, other, strict=False)]


def _is_close(one: float | None, other: float | None) -> bool:
    if one is None or other is None:
        return one is other
    if not (math.isfinite(one) and math.isfinite(other)):
        return math.isfinite(one) == math.isfinite(other)
    return math.isclose(one, other, rel_tol=_ROUNDING)
