"""What a replica needs of the layers above it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import torch

from gradhooks.bucket import Bucket
from gradhooks.config import Config
from gradhooks.session import Session
from gradhooks.telemetry.records import StepRecord

if TYPE_CHECKING:
    from gradhooks.reducer.replica import Replica


class Wrapper(Protocol):
    """The side of `DataParallel` that the reducer sees."""

    module: torch.nn.Module
    config: Config
    init_sync: bool
    init_sync_buffers: bool
    forward_sync_buffers: bool
    require_backward_grad_sync: bool

    def step_recorded(self, record: StepRecord) -> None: ...

    def bucket_hook_calls(self, buckets: list[Bucket]) -> list[Callable[[], object]]: ...


class Coordinator(Protocol):
    """The side of the session's `Reducer` that a replica sees."""

    session: Session

    def enlist(self, replica: "Replica") -> int: ...

    def enter(self, replica: "Replica") -> None: ...

    def advance(self) -> None: ...

    def note_failure(self, message: str) -> None: ...
