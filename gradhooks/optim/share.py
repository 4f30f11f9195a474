"""This rank's share of one parameter, and the tensor that the optimizer steps in its place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gradhooks._torch import dtensor
from gradhooks._torch.ddp import map_tensors
from gradhooks.errors import UnsupportedError
from gradhooks.optim.partial_tensor import PartialTensor, whole
from gradhooks.optim.partition import Piece, Size
from gradhooks.reducer.precision import is_16_bit

State = dict[Any, Any]
"""What an optimizer keeps for one parameter."""
MASTER = "master_weight"
"""The key of the float32 copy in a `State`, between steps and in checkpoints."""


def values_of(parameter: torch.Tensor) -> torch.Tensor:
    """Its memory on this rank, as a plain tensor that autograd does not watch."""
    return dtensor.local(parameter).data


def outermost(values: torch.Tensor) -> int:
    """The dimension along which a part is one run of memory, as fused optimizers need."""
    return max(range(values.dim()), key=lambda dim: values.stride(dim) * (values.shape[dim] > 1), default=0)


def size_of(parameter: torch.Tensor) -> Size:
    values = values_of(parameter)
    rows = values.shape[outermost(values)] if values.dim() else 1
    return Size(values.nbytes, rows, (values.dtype, values.device))


@dataclass(eq=False)
class Share:
    parameter: torch.Tensor
    name: str  # unique in its `Sharding`
    pieces: list[Piece]
    rank: int
    wants_master: bool

    def __post_init__(self) -> None:
        values = values_of(self.parameter)
        self.shape, self.dim = values.shape, outermost(values)
        self._outline = torch.empty_like(values, device="meta")
        self.mine = next((piece for piece in self.pieces if piece.rank == self.rank), None)
        self.is_split, self.is_distributed = len(self.pieces) > 1, dtensor.is_dtensor(self.parameter)

    @property
    def has_master(self) -> bool:
        return self.wants_master and is_16_bit(self.parameter.dtype)

    def cut(self, tensor: torch.Tensor, piece: Piece) -> torch.Tensor:
        if not self.is_split:
            return tensor
        narrow = tensor.narrow_copy if tensor.is_sparse else tensor.narrow
        return narrow(self.dim, piece.start, piece.rows)

    def shape_of(self, piece: Piece) -> torch.Size:
        return torch.Size(piece.rows if dim == self.dim else size for dim, size in enumerate(self.shape))

    # Stepping.

    def check_form(self) -> None:
        values = values_of(self.parameter) if self.is_split else None
        if values is not None and (values.shape, outermost(values)) != (self.shape, self.dim):
            raise UnsupportedError(
                f"{self.name!r} has changed its shape or strides since it was divided among the ranks. "
                "Make a new optimizer."
            )

    def stand_in(self, state: State) -> torch.Tensor:
        """What the owner steps, with its gradient. That takes the master out of `state`."""
        assert self.mine is not None
        parameter, master = self.parameter, state.pop(MASTER, None)
        if not (self.is_split or self.is_distributed or self.has_master):
            return parameter
        stand_in = self.cut(values_of(parameter), self.mine)
        if self.has_master:
            stand_in = stand_in.float() if master is None else _follow(master, stand_in)
        grad = self.cut(dtensor.local(parameter.grad), self.mine).to(stand_in.dtype)
        if (
            not grad.is_sparse and grad.stride() != stand_in.stride()
        ):  # fused optimizers assume that they match
            grad = torch.empty_like(stand_in).copy_(grad)
        stand_in.requires_grad_().grad = grad
        return stand_in

    def take_back(self, stand_in: torch.Tensor, state: State) -> None:
        if self.has_master and self.mine is not None:
            state[MASTER] = stand_in.detach()
            self.cut(values_of(self.parameter), self.mine).copy_(state[MASTER])

    # State.

    def empty_whole(self, part: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(self._outline, dtype=part.dtype, device=part.device)

    def as_partial(
        self, outline: torch.Tensor, own: torch.Tensor | None, fetch: Callable[[], torch.Tensor]
    ) -> torch.Tensor:
        return PartialTensor.of(outline.shape, outline.dtype, own, self._offsets(outline), fetch)

    def own_part(self, state: State) -> State:
        """Of the state of the whole parameter, in memory that does not keep the rest alive."""
        piece = self.mine
        assert piece is not None

        def part(tensor: torch.Tensor) -> torch.Tensor:
            if isinstance(tensor, PartialTensor) and tensor.own is not None and tensor.fetched is None:
                shape = self.shape_of(piece) if self.is_split else tensor.shape
                if (tensor.offsets, tensor.own.shape) == (self._offsets(tensor), shape):
                    return tensor.own
            tensor = dtensor.local(whole(tensor))
            if not self.is_split or tensor.numel() <= 1:
                return tensor
            self.require_shape(tensor, self.shape)
            own = torch.empty_like(self.cut(self._outline, piece), dtype=tensor.dtype, device=tensor.device)
            return own.copy_(self.cut(tensor, piece))

        return map_tensors(part, state)

    def widened(self, state: State) -> State:
        """Beside a master, state is float32 and on the parameter's device. torch places `step` itself."""

        def widen(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self.parameter.device, torch.float32) if tensor.is_floating_point() else tensor

        return {key: map_tensors(widen, value) for key, value in state.items() if key != "step"}

    def require_shape(self, tensor: torch.Tensor, shape: torch.Size) -> None:
        if tensor.shape != shape:
            raise UnsupportedError(
                f"the optimizer's state for {self.name!r} has a tensor of shape {tuple(tensor.shape)}, where "
                f"{tuple(shape)} was expected. It belongs to another model, or the optimizer does not work "
                "element by element."
            )

    def _offsets(self, tensor: torch.Tensor) -> tuple[int, ...]:
        start = self.mine.start if self.mine else 0
        return tuple(start if dim == self.dim else 0 for dim in range(tensor.dim()))


def _follow(master: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Where the loop has changed a weight, as by loading, clamping or pruning, that replaces its master."""
    return torch.where(master.to(weights.dtype) == weights, master, weights, out=master)
