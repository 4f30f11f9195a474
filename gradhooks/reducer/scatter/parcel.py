"""One bucket on its way to a reduce-scatter: a matrix whose row r holds rank r's share of each gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from gradhooks.buckets.buffer import as_real
from gradhooks.buckets.layout import Bucket
from gradhooks.comm.transport import Transport
from gradhooks.sharded.split import Split

# A gradient of this size is copied in by a kernel of its own. Smaller ones are concatenated first.
_LARGE_BYTES = {"cpu": 64 << 10, "cuda": 1 << 20}
_ALIGNMENT = 32  # values


class Block(NamedTuple):
    """Neighbouring columns, which one copy fills."""

    numbers: list[int]
    chunks: list[int]  # the width of each gradient's columns
    columns: slice


class ParcelLayout:
    """Where a bucket's gradients lie in its parcel. A gradient with no values has no place."""

    def __init__(self, bucket: Bucket, splits: Sequence[Split], world: int, wire: torch.dtype | None) -> None:
        """`wire` is the dtype of a codec that casts."""
        dtype, self.device = bucket.kind
        self.world, self.dtype, self.is_compact = world, dtype, bucket.narrow_dtype is not None
        is_cast = wire is not None and not dtype.is_complex and wire.itemsize < dtype.itemsize
        self.sent_dtype = bucket.narrow_dtype or (wire if is_cast and wire else dtype)
        least = _LARGE_BYTES[self.device.type] // dtype.itemsize
        runs = [[number] for number in bucket.numbers if splits[number].numel >= least]
        runs.append([number for number in bucket.numbers if 0 < splits[number].numel < least])
        self.blocks: list[Block] = []
        self.width, self._sizes = 0, list[int]()
        self._places: dict[int, int] = {}  # by parameter number, among `_sizes`
        for numbers in filter(None, runs):
            chunks = [splits[number].chunk for number in numbers]
            self.blocks.append(Block(numbers, chunks, slice(self.width, self.width + sum(chunks))))
            self._places |= {number: len(self._sizes) + place for place, number in enumerate(numbers)}
            self._sizes += [*chunks, padding := -sum(chunks) % _ALIGNMENT]
            self.width += sum(chunks) + padding

    def shares_in(self, row: torch.Tensor) -> dict[int, torch.Tensor]:
        """By parameter number. Each is a whole chunk, with zeros behind a share that is short."""
        parts = row.split_with_sizes(self._sizes)
        return {number: parts[place] for number, place in self._places.items()}


class Parcel:
    def __init__(self, layout: ParcelLayout) -> None:
        """The caller fills `rows`. Gradients are divided by the number of ranks, unless it is compact."""
        self.layout = layout
        self.rows = torch.empty(layout.world, layout.width, dtype=layout.sent_dtype, device=layout.device)
        self.mean = torch.empty(layout.width, dtype=layout.dtype, device=layout.device)

    def reduce(self, transport: Transport) -> None:
        """On the communication stream: put this rank's row of the mean in `mean`, and let go of the rest."""
        rows, mean = self.rows, self.mean
        del self.rows
        if rows.is_cuda:
            # Protects the rows, whose memory backward's stream could reuse while this one still reads them.
            rows.record_stream(torch.cuda.current_stream(rows.device))
        if self.layout.is_compact:
            transport.all_to_all(parts := torch.empty_like(rows), rows)
            torch.mean(parts, 0, dtype=mean.dtype, out=mean)
        elif rows.dtype == mean.dtype:
            transport.reduce_scatter(as_real(mean), as_real(rows))
        else:
            transport.reduce_scatter(narrow := torch.empty_like(rows[0]), rows)
            mean.copy_(narrow)
