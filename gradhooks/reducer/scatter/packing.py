"""One backward pass's copies from `.grad` into parcels. There is no gradient buffer.

Autograd's own tensors are held until their bucket is full. Its parcel is then made, sent and freed.
"""

from collections.abc import Mapping
from time import thread_time
from typing import Any

import torch

from gradhooks._torch.autograd import foreach_copy
from gradhooks.buckets.layout import Batch, Bucket
from gradhooks.buckets.narrowing import limit_magnitude
from gradhooks.buckets.packing import Packer
from gradhooks.reducer.scatter.parcel import Block, Parcel
from gradhooks.reducer.scatter.policy import ScatterPolicy
from gradhooks.sharded.tensor import plain


class ParcelPacker(Packer):
    has_slots = False

    def __init__(self, policy: ScatterPolicy, *args: Any) -> None:
        """`args` are those of a `Packer`. Its buffer has no memory, and only gives the layout."""
        super().__init__(*args)
        self._policy = policy
        self._held: dict[int, torch.Tensor] = {}
        self.parcels: dict[Bucket, Parcel] = {}

    def pack(self, batch: Batch) -> None:
        if batch in self._packed:
            return
        self._packed.add(batch)
        grads = {n: self._parameters[n].grad for n in batch.numbers}
        dense = [number for number, grad in grads.items() if grad is not None and not grad.is_sparse]
        self._hold(batch, {number: plain(self.take(number)) for number in dense})  # type: ignore[arg-type]
        self.absent += [number for number in batch.numbers if number not in self._begun]

    def add_part(self, batch: Batch, part: torch.Tensor) -> None:
        self._hold(batch, {batch.numbers[0]: plain(part)})

    def seal(self, bucket: Bucket) -> Parcel:
        if bucket not in self.parcels:
            for batch in bucket.batches:
                self.pack(batch)
            began = thread_time()
            self.parcels[bucket] = self._fill(bucket)
            self.seconds += thread_time() - began if bucket.kind.device.type == "cpu" else 0.0
        return self.parcels[bucket]

    def _hold(self, batch: Batch, parts: dict[int, torch.Tensor]) -> None:
        self._begun.update(parts)
        parts = {number: part for number, part in parts.items() if part.numel()}
        self.stream(batch.kind.device).before_reading(parts.values())
        if self.inspector.takes_samples:
            self.inspector.sample(list(parts), list(parts.values()))
        if parts and self.inspector.check and not batch.is_compact:  # the compact hop has a check of its own
            if batch.kind.device.type == "cpu":  # they are still in cache
                for number, part in parts.items():
                    self.show(number, part)
            else:
                self.inspector.check_later(list(parts), list(parts.values()))
        for number, part in parts.items():
            self._held[number] = self._held[number] + part if number in self._held else part

    def _fill(self, bucket: Bucket) -> Parcel:
        layout = self._policy.layout_of(bucket)
        narrower = self.narrower if layout.is_compact else None
        if narrower:
            narrower.make_room(bucket)
        grads = {n: self._held.pop(n) for block in layout.blocks for n in block.numbers if n in self._held}
        self.stream(layout.device).before_reading(grads.values())
        parcel, filled = Parcel(layout), []
        for block in layout.blocks:
            target = parcel.rows[:, block.columns]
            if grads.keys().isdisjoint(block.numbers):
                target.zero_()
                continue
            source = self._as_rows(block, grads, parcel)
            target.copy_(source) if narrower else torch.mul(source, self.scale, out=target)
            filled.append((block, source, target))
        if narrower and grads:
            limit_magnitude(parcel.rows, layout.world)
            narrower.expect_answers(bucket, grads, [d for each in filled for d in _differences(*each, grads)])
        return parcel

    def _as_rows(self, block: Block, grads: Mapping[int, torch.Tensor], parcel: Parcel) -> torch.Tensor:
        """The block's gradients with a row for each rank. Of a lone one that divides evenly, it is a view."""
        world, splits = parcel.layout.world, self._policy.splits
        flats = {number: splits[number].flat(grads[number]) for number in block.numbers if number in grads}
        sizes = {number: world * chunk for number, chunk in zip(block.numbers, block.chunks, strict=True)}
        if short := [n for n, size in sizes.items() if n not in flats or splits[n].numel < size]:
            lengths = [sizes[number] for number in short]
            padded = dict(
                zip(short, parcel.mean.new_zeros(sum(lengths)).split_with_sizes(lengths), strict=True)
            )
            if given := [number for number in short if number in flats]:
                foreach_copy([padded[n][: splits[n].numel] for n in given], [flats[n] for n in given])
            flats |= padded
        matrices = [flats[number].view(world, -1) for number in block.numbers]
        return torch.cat(matrices, 1) if len(matrices) > 1 else matrices[0]


def _differences(
    block: Block, source: torch.Tensor, target: torch.Tensor, grads: Mapping[int, torch.Tensor]
) -> list[torch.Tensor]:
    """For each gradient of the block that this rank has: a tensor that is all zeros if 16 bits held it."""
    differs = torch.ne(source, target)
    if len(block.numbers) == 1:
        return [differs]
    columns = differs.view(torch.uint8).amax(0).split_with_sizes(block.chunks)
    return [each for number, each in zip(block.numbers, columns, strict=True) if number in grads]
