"""A communication stream runs transfers beside backward: a side stream on CUDA, side threads on CPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from gradhooks.comm.transport import Transport

Stamp = Any
"""A moment on a device's clock: a float on CPU, an event on CUDA."""
Job = Callable[[Transport], float | None]
"""Straight-line code that calls collectives. It may return the seconds for which it left the link idle."""


@dataclass(slots=True, eq=False)
class Work:
    """One submitted job. It has stamps if it was timed."""

    stream: "CommStream"
    label: str
    launched: Stamp = None
    started: Stamp = None
    finished: Stamp = None
    cpu_seconds: float = 0.0  # that a side thread spent on it

    def wait(self) -> None:
        """Put the caller's next work after this job. That blocks the host only on CPU."""
        self.stream.wait(self)


class Clock(ABC):
    """The time of one device. Reading it never makes the host wait."""

    runs_behind_host = False

    @abstractmethod
    def now(self) -> Stamp: ...

    @abstractmethod
    def passed(self, stamps: Iterable[Stamp]) -> bool:
        """Whether all of these can be read yet."""

    @abstractmethod
    def elapsed_ms(self, start: Stamp, ends: Iterable[Stamp]) -> list[float]: ...

    def is_capturing(self) -> bool:
        """Whether a stamp would go into a CUDA graph, and so could never be read."""
        return False

    def recycle(self, stamps: Iterable[Stamp]) -> None:  # noqa: B027
        """Take back stamps that no one will read again."""


class Readback:
    """A tensor on its way to the host."""

    def __init__(self, tensor: torch.Tensor, clock: Clock) -> None:
        self._copy, self._clock = tensor.to("cpu", non_blocking=True), clock
        self._stamps = [clock.now()]

    def value(self) -> Any:
        """As `tolist` gives it, or None while the device has not got there."""
        if not self._clock.passed(self._stamps):
            return None
        self._clock.recycle(self._stamps)
        self._stamps = []
        return self._copy.tolist()


class CommStream(ABC):
    """Where one device's transfers run."""

    clock: Clock
    current_handle: Callable[[int], int] | None = None
    """Given `device`, names the stream that the caller works on. None on CPU."""
    device = -1
    noted: int | None = None
    """The last stream that `note_producer` saw. A hook calls that only if it is on another."""

    @abstractmethod
    def submit(self, job: Job, transport: Transport, index: int, label: str, timed: bool) -> Work:
        """Run `job(transport)` after all that the caller has done, and after earlier jobs of that index."""

    @abstractmethod
    def wait(self, work: Work | None = None) -> None:
        """Put the caller's next work after this job, or after every job so far."""

    @abstractmethod
    def oldest(self) -> Work | None:
        """The first job that has not finished. Any thread may ask."""

    def note_producer(self) -> None:  # noqa: B027
        """The caller's stream has written a gradient, or the gradient buffer."""

    def before_reading(self, gradients: Iterable[torch.Tensor | None]) -> None:  # noqa: B027
        """Make it safe for the caller to read these gradients, to free them, and to write a bucket."""

    def current_key(self) -> Hashable:
        """Names the stream that the caller works on."""
        return "the host"

    def produced_only_on(self, key: Hashable) -> bool:
        """Whether the caller is on this stream, and no other has written a gradient since the last `wait`."""
        return key == self.current_key()

    def callers_stream(self) -> AbstractContextManager[object]:
        """A block inside which any thread works on the stream that this one does now."""
        return nullcontext()

    def backlog(self) -> int:
        """How many submitted jobs this rank's own device has yet to reach."""
        return 0

    def close(self) -> None:  # noqa: B027
        """Stop, once the transports have been told to."""


@dataclass(frozen=True)
class Channel:
    """A communication stream, and the transports that its jobs use: one for each side thread on CPU."""

    stream: CommStream
    transports: Sequence[Transport]
    may_overlap: bool = True
    """False where submitting blocks the host until the peers answer, which a hook must never do."""

    def submit(self, job: Job, label: str, index: int = 0, timed: bool = False) -> Work:
        """`index` chooses the transport, and must be the same on every rank."""
        index %= len(self.transports)
        return self.stream.submit(job, self.transports[index], index, label, timed)
