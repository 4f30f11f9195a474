"""This rank's share of one parameter, and the tensor that the optimizer steps in its place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradhooks._torch import dtensor
from gradhooks._torch.optim import borrowed_view
from gradhooks.errors import UnsupportedError
from gradhooks.reducer.precision import is_16_bit
from gradhooks.sharded.edits import UNEDITED
from gradhooks.sharded.split import Split
from gradhooks.sharded.tensor import plain, value_of
from gradhooks.sharded.value import ShardedValue, edited_shares

State = dict[Any, Any]
"""What an optimizer keeps for one parameter."""


def values_of(parameter: torch.Tensor) -> torch.Tensor:
    """Its memory on this rank, as a plain tensor that autograd does not watch."""
    return dtensor.local(parameter).data


@dataclass(eq=False)
class Share:
    parameter: torch.Tensor
    name: str  # unique in its `Sharding`
    rank: int
    wants_master: bool
    split: Split | None = None  # None if every rank steps the whole parameter, which then has a master
    is_even: bool = False  # every rank steps a share of it. Otherwise one rank steps it whole

    def __post_init__(self) -> None:
        self.is_distributed = dtensor.is_dtensor(self.parameter)
        self.is_stepped_here = self.split is None or self.is_even or self.split.first_rank == self.rank
        self.shape: Sequence[int] = values_of(self.parameter).shape  # of what this rank steps
        if self.split is not None and self.is_even:
            self.shape, self._start = self.split.shape_of_share(self.rank), self.split.span(self.rank).start
            self._strides = torch.empty(self.shape, device="meta").stride()
        self.follow_memory()

    def follow_memory(self) -> None:
        """At the first step, and whenever the parameter has other memory. The views are kept in between."""
        values = values_of(self.parameter)
        if self.split is not None and (values.shape, values.stride()) != (
            self.split.shape,
            self.split.strides,
        ):
            raise UnsupportedError(
                f"{self.name!r} has changed its shape or strides since optimizer.shard divided it among the "
                "ranks. Make a new optimizer."
            )
        self.has_master = self.wants_master and is_16_bit(values.dtype)
        self.view = borrowed_view(values)
        self.weights = self.part_of_weights(self.view)

    def part_of_weights(self, values: torch.Tensor) -> torch.Tensor:
        """A view of those that this rank steps."""
        if not self.is_even:
            return values.detach()
        return values.as_strided(
            self.shape, self._strides, int(values.storage_offset()) + self._start
        ).detach()

    def part_of(self, whole: torch.Tensor) -> torch.Tensor:
        """What this rank steps of a tensor that has the parameter's shape. It may be a view."""
        if self.split is None or not self.is_even:
            return whole
        if whole.is_sparse and self.split.is_by_first_dimension and self.split.order == [*range(whole.dim())]:
            return whole.narrow_copy(0, self._start // self.split.row_size, self.shape[0])
        return self.split.share_of(whole.to_dense(), self.rank).view(self.shape)


def gradients_of(shares: Sequence[Share], copies: bool) -> list[torch.Tensor]:
    """What this rank steps of each `.grad`. `copies` is for an optimizer that may write its gradients."""
    grads: list[Any] = [None] * len(shares)
    scattered: dict[int, ShardedValue] = {}
    whole: dict[int, torch.Tensor] = {}
    for place, share in enumerate(shares):
        grad = dtensor.local(share.parameter.grad)
        if (
            (value := value_of(grad)) is not None
            and share.is_even
            and (value.split is share.split or value.split == share.split)
        ):
            scattered[place] = value
        elif (part := share.part_of(plain(grad).detach())).is_sparse or share.split is None or not copies:
            grads[place] = part
        else:
            whole[place] = part
    if scattered:
        for place, flat in zip(
            scattered, edited_shares(list(scattered.values()), shares[0].rank, copies), strict=True
        ):
            grads[place] = flat.view(shares[place].shape)
    if whole:
        for place, copy in zip(whole, UNEDITED.then("mul", 1).applied_to(list(whole.values())), strict=True):
            grads[place] = copy
    return grads
