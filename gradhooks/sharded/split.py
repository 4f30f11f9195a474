"""Which of a tensor's values each rank owns. This follows from its shape and strides alone.

A tensor's values are taken in the order in which they lie in memory, and cut into equal chunks. The last
ranks' shares may be shorter than a chunk, or empty. The split does not depend on the buckets, so the planner
may move those without moving any optimizer state.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import torch

_MOST_PADDING = 1.03  # whole rows are kept together unless that adds more than this to the bytes that travel
Box = tuple[tuple[int, ...], tuple[int, ...]]
"""The offsets and the sizes of a rectangular part of a tensor."""


@dataclass(frozen=True)
class Split:
    shape: torch.Size
    strides: tuple[int, ...]  # they leave no gaps
    row_size: int  # a chunk is a whole number of rows of this many values
    chunk: int  # values
    first_rank: int = 0  # it owns the first chunk

    @cached_property
    def numel(self) -> int:
        return self.shape.numel()

    @cached_property
    def order(self) -> list[int]:
        return memory_order(self.shape, self.strides)

    @property
    def ranks(self) -> range:
        """Those whose share is not empty."""
        return range(self.first_rank, self.first_rank + -(-self.numel // max(self.chunk, 1)))

    @property
    def is_by_first_dimension(self) -> bool:
        return self.order[:1] == [0] and self.row_size * self.shape[0] == self.numel

    def span(self, rank: int) -> slice:
        start = (rank - self.first_rank) * self.chunk
        return slice(min(max(start, 0), self.numel), min(max(start + self.chunk, 0), self.numel))

    def shape_of_share(self, rank: int) -> tuple[int, ...]:
        """It has as many dimensions as the whole, since some optimizers treat matrices apart."""
        span, inner = self.span(rank), [self.shape[dim] if self.row_size > 1 else 1 for dim in self.order[1:]]
        return (span.stop - span.start) // self.row_size, *inner

    def flat(self, tensor: torch.Tensor) -> torch.Tensor:
        """The values of a tensor of this shape, in this order. It is a view if the strides agree."""
        if tensor.stride() == self.strides:
            return tensor.as_strided((self.numel,), (1,))
        return tensor.permute(self.order).contiguous().view(-1)

    def share_of(self, tensor: torch.Tensor, rank: int) -> torch.Tensor:
        return self.flat(tensor)[self.span(rank)]

    def empty(self, dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.empty_strided(self.shape, self.strides, dtype=dtype, device=device)

    def boxes(self, rank: int) -> list[Box]:
        """That rank's share as rectangular parts, which is how a distributed checkpoint stores it."""
        span, places = self.span(rank), [self.order.index(dim) for dim in range(len(self.shape))]
        found = _boxes([self.shape[dim] for dim in self.order], span.start, span.stop)
        return [(tuple(at[p] for p in places), tuple(sizes[p] for p in places)) for at, sizes in found]

    def box_in(self, share: torch.Tensor, rank: int, box: Box) -> torch.Tensor:
        """A view of one of the `boxes` in that rank's flat share."""
        start = sum(map(math.prod, zip(box[0], self.strides, strict=True))) - self.span(rank).start
        return share[start:].as_strided(box[1], self.strides)


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The dimensions from the outermost inwards. Those of size 1 come last."""
    return sorted(range(len(shape)), key=lambda dim: (shape[dim] == 1, -strides[dim]))


@cache
def split_evenly(shape: torch.Size, strides: tuple[int, ...], world: int, by_rows: bool) -> Split:
    """With `by_rows`, no row is cut even if the ranks' shares are then uneven."""
    numel = shape.numel()
    rows = shape[memory_order(shape, strides)[0]] if numel > 1 else 1
    rows_each = -(-rows // world)
    if numel and (by_rows or rows_each * world <= _MOST_PADDING * rows):
        return Split(shape, strides, numel // rows, rows_each * (numel // rows))
    return Split(shape, strides, 1, -(-numel // world))


def owned_by(rank: int, shape: torch.Size, strides: tuple[int, ...]) -> Split:
    """One rank has the whole tensor."""
    return Split(shape, strides, 1, shape.numel(), rank)


def _boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """Cover these values of a contiguous tensor: the end of a row, some whole rows, and the start of one."""
    if not shape and start < stop:
        yield (), ()
    row_size = math.prod(shape[1:])
    while shape and start < stop:
        row, within = divmod(start, row_size)
        if rows := 0 if within else (stop - start) // row_size:
            yield (row, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row_size
        else:
            end = min(row_size, within + stop - start)
            yield from (((row, *at), (1, *sizes)) for at, sizes in _boxes(shape[1:], within, end))
            start += end - within
