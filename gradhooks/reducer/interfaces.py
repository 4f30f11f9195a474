"""The two things that a backward pass needs from outside: the module that it reduces, and an observer.

`replica/replica.py` implements the first, and `replica/review.py` the second.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypedDict

import torch

from gradhooks.buckets.inspection import Inspector
from gradhooks.comm.communicator import Communicator
from gradhooks.comm.stream import Stamp
from gradhooks.observe.findings.spikes import Jump
from gradhooks.observe.nonfinite import Finding
from gradhooks.observe.timeline import Transfer
from gradhooks.reducer.module_reducer import ModuleReducer
from gradhooks.reducer.reports import ModuleReport
from gradhooks.reducer.weighting import Weighting


class BufferBroadcast(Protocol):
    """Sends one rank's buffers to the others at the end of backward."""

    def announce(self, buffers: list[torch.Tensor]) -> int: ...

    def send(self, buffers: list[torch.Tensor], root: int) -> None: ...


class ReducedModule(Protocol):
    """One wrapped module on this rank. `Replica` documents each member."""

    comm: Communicator
    number: int | None
    reducer: ModuleReducer
    last_weighting: Weighting | None

    @property
    def wrapper(self) -> Any: ...

    @property
    def sort_key(self) -> tuple[float, int, int]: ...

    @property
    def is_stale(self) -> bool: ...

    @property
    def is_deleted(self) -> bool: ...

    @property
    def buffer_sync(self) -> BufferBroadcast: ...

    def begin_pass(self) -> None: ...

    def end_pass(self, counts: bool) -> None: ...

    def agree(self) -> None: ...

    def origin(self, has_spent_gradients: bool) -> int: ...

    def synced_buffers(self) -> list[torch.Tensor]: ...

    def weighting(self) -> Weighting: ...


class Observations(TypedDict):
    """The fields of a `ModuleReport` that come from the observer."""

    frozen: list[int]
    optimizer_steps: list[int]
    weights: list[int]
    load: list[float] | None
    checked: int
    nonfinite: dict[str, Finding]
    jumps: dict[str, Jump]
    begins_step: int


class PassObserver(Protocol):
    """Is told what happens to one module in one backward pass. It never changes a gradient."""

    captured: bool  # the pass is being recorded into a CUDA graph
    detailed: bool  # each bucket is to be timed
    optimizer_steps: int  # how many were taken since the previous pass
    inspector: Inspector  # reads the gradients as they are packed

    def arrival_clock(self) -> Callable[[], Stamp] | None:
        """The clock with which to stamp each gradient's arrival, if that is wanted."""

    def backward_began(self) -> None: ...

    def backward_ended(self, packing_seconds: float) -> None:
        """Autograd is done, and the wait for the last transfers begins."""

    def observations(self) -> Observations: ...

    def close(
        self,
        report: ModuleReport | None,
        measured: bool,
        transfers: Sequence[Transfer],
        extra_bytes: int,
        cut_off_bytes: int,
    ) -> None:
        """Local. `report` is the merge of all ranks' reports, or None if the pass was not completed."""

    def conclude(self, report: ModuleReport, measured: bool) -> None:
        """Collective, after a completed pass."""
