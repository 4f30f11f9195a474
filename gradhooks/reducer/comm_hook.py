"""Run DDP's communication hooks on our buckets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gradhooks.bucket import Bucket
from gradhooks.errors import HookError


class GradBucket:
    """The methods of `torch.distributed.GradBucket`, which Python cannot construct."""

    def __init__(self, bucket: Bucket, is_last: bool) -> None:
        assert bucket.buffer is not None
        self._bucket, self._buffer, self._is_last = bucket, bucket.buffer, is_last

    def index(self) -> int:
        return self._bucket.index

    def is_last(self) -> bool:
        return self._is_last

    def buffer(self) -> torch.Tensor:
        return self._buffer

    def set_buffer(self, tensor: torch.Tensor) -> None:
        self._buffer = tensor

    def parameters(self) -> list[torch.Tensor]:
        return [slot.parameter for slot in self._bucket.slots]

    def gradients(self) -> list[torch.Tensor]:
        views = [slot.view for slot in self._bucket.slots]
        parts = self._buffer.split([view.numel() for view in views])
        return [part.view(view.shape) for part, view in zip(parts, views, strict=True)]


@dataclass(frozen=True)
class CommHook:
    state: object
    hook: Callable[[Any, Any], Any]

    @property
    def name(self) -> str:
        return getattr(self.hook, "__qualname__", type(self.hook).__name__)

    def reduce(self, bucket: Bucket, is_last: bool) -> None:
        """One bucket at a time: hooks such as PowerSGD start further collectives from their callbacks."""
        future = self.hook(self.state, GradBucket(bucket, is_last))
        if not hasattr(future, "wait"):
            raise HookError(f"the communication hook {self.name} must return a torch.futures.Future")
        result = future.wait()
        result = result[0] if isinstance(result, list | tuple) else result
        assert bucket.buffer is not None
        if result is not bucket.buffer:
            bucket.buffer.copy_(result.view(-1))
