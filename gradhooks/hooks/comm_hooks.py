"""Run DDP's communication hooks on our buckets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradhooks.errors import HookError


class GradBucket:
    """The methods of `torch.distributed.GradBucket`, which Python cannot construct."""

    def __init__(
        self,
        index: int,
        is_last: bool,
        buffer: torch.Tensor,
        shapes: Sequence[torch.Size],
        parameters: list[torch.Tensor],
    ) -> None:
        self._index, self._is_last, self._buffer = index, is_last, buffer
        self._shapes, self._parameters = shapes, parameters

    def index(self) -> int:
        return self._index

    def is_last(self) -> bool:
        return self._is_last

    def buffer(self) -> torch.Tensor:
        return self._buffer

    def set_buffer(self, tensor: torch.Tensor) -> None:
        self._buffer = tensor

    def parameters(self) -> list[torch.Tensor]:
        return self._parameters

    def gradients(self) -> list[torch.Tensor]:
        parts = self._buffer.split([shape.numel() for shape in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]


@dataclass(frozen=True)
class CommHook:
    state: object
    hook: Callable[[Any, Any], Any]

    @property
    def name(self) -> str:
        return getattr(self.hook, "__qualname__", type(self.hook).__name__)

    def reduce(self, bucket: GradBucket) -> None:
        """One bucket at a time: hooks such as PowerSGD start further collectives from their callbacks."""
        buffer, future = bucket.buffer(), self.hook(self.state, bucket)
        if not hasattr(future, "wait"):
            raise HookError(f"the communication hook {self.name} must return a torch.futures.Future")
        result = future.wait()
        result = result[0] if isinstance(result, list | tuple) else result
        if result is not buffer:
            buffer.copy_(result.view(-1))
