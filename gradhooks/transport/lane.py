"""A lane runs transfers beside backward: side threads on CPU, a side stream on CUDA."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradhooks.transport.base import Transport

Stamp = Any
"""A moment on a lane's clock: a float on CPU, an event on CUDA."""
Job = Callable[[Transport], object]


@dataclass(slots=True)
class Transfer:
    """One submitted job, and when it ran."""

    label: str
    launched: Stamp
    started: Stamp = None
    finished: Stamp = None


class Lane(ABC):
    """Where one device's transfers run. Only `join` may block the host, and only on CPU."""

    runs_behind_host = False
    """True if `join` returns before the transfers have finished."""

    @abstractmethod
    def submit(self, job: Job, transport: Transport, track: int, label: str) -> Transfer:
        """Run `job(transport)` after all that the caller has done, and after earlier jobs on that track."""

    @abstractmethod
    def join(self, seconds: float) -> bool:
        """Put the caller's next work after every submitted job. False if that needs more time."""

    @abstractmethod
    def oldest(self) -> Transfer | None:
        """The first transfer that has not finished. Any thread may ask."""

    @abstractmethod
    def now(self) -> Stamp: ...

    @abstractmethod
    def passed(self, stamp: Stamp) -> bool:
        """Whether the stamp can be read yet."""

    @abstractmethod
    def elapsed_ms(self, start: Stamp, end: Stamp) -> float: ...

    @abstractmethod
    def arrival_clock(self, timed: bool) -> Callable[[], Stamp]:
        """What a hook calls as its gradient arrives. Unless `timed`, it gives host time, for order only."""

    def before_fill(self, tensors: Iterable[torch.Tensor | None]) -> None:  # noqa: B027
        """Make it safe for the caller to read these gradients, to free them, and to write a bucket."""

    def share(self, buffer: torch.Tensor) -> None:  # noqa: B027
        """Note that jobs will use this long-lived tensor."""

    def backlog(self) -> int:
        """How many submitted jobs this rank's own device has yet to reach."""
        return 0

    def close(self) -> None:  # noqa: B027
        """Stop, once the transports have been told to."""


@dataclass(frozen=True)
class Route:
    """A lane, and the transport of each of its tracks."""

    lane: Lane
    transports: Sequence[Transport]
    may_overlap: bool = True
    """False where submitting blocks the host until the peers answer, which a hook must never do."""

    def submit(self, job: Job, label: str, turn: int = 0) -> Transfer:
        """Jobs take the tracks by `turn`, which must be the same on every rank."""
        track = turn % len(self.transports)
        return self.lane.submit(job, self.transports[track], track, label)
