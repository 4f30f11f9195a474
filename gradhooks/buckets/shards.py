"""Under tensor parallelism a parameter is a DTensor, and what the replicas average is its local shard."""

from collections.abc import Sequence
from typing import Any, cast

import torch

from gradhooks._torch import dtensor


class _LocalShard:
    """Stands for a DTensor parameter wherever its gradient is read, packed or set."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self._parameter = parameter

    @property
    def grad(self) -> torch.Tensor | None:
        return dtensor.local(self._parameter.grad)

    @grad.setter
    def grad(self, grad: torch.Tensor | None) -> None:
        self._parameter.grad = None if grad is None else dtensor.distributed_like(self._parameter, grad)

    def __getattr__(self, name: str) -> Any:
        of_the_whole = name in ("requires_grad", "grad_dtype")
        return getattr(self._parameter if of_the_whole else dtensor.local(self._parameter), name)


def as_shards(parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [cast(torch.Tensor, _LocalShard(p)) if dtensor.is_dtensor(p) else p for p in parameters]


def describe_shard(parameter: Any) -> str:
    """In words that are the same just on the ranks that hold the same part."""
    places = zip(parameter.placements, parameter.device_mesh.get_coordinate() or (), strict=False)
    parts = [f"{placement} number {place}" for placement, place in places if not placement.is_replicate()]
    return f"a DTensor, {' and '.join(parts) or 'replicated'}"
