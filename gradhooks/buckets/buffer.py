"""The gradient buffer: one flat tensor for each dtype and device, whose views become `.grad`."""

import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from gradhooks._torch.autograd import storage_owners
from gradhooks.buckets.layout import Bucket, Kind, Layout, Span
from gradhooks.comm.stream import Channel


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor


class NarrowSlots(NamedTuple):
    """A compact bucket's slots in 16 bits. They take the first half of its memory."""

    flat: torch.Tensor
    views: dict[int, torch.Tensor]
    gaps: list[torch.Tensor]  # the padding


class GradientBuffer:
    def __init__(
        self, layout: Layout, parameters: Sequence[torch.Tensor], channels: Mapping[torch.device, Channel]
    ) -> None:
        """It has no memory until it is claimed."""
        self._parameters, self._channels = parameters, channels
        self.release(layout)

    def release(self, layout: Layout) -> None:
        """Give up the memory, for a pass that needs none. A view that is still a `.grad` keeps its values."""
        self.layout, self._is_laid_out = layout, False
        self._memory: dict[Kind, torch.Tensor] = {}
        self._forget_views()

    def region(self, span: Span) -> torch.Tensor:
        """The span's memory, flat and with its padding."""
        key = span.kind, span.start, span.stop
        if key not in self._regions:
            if len(self._regions) > 4 * len(self.views):  # those of earlier plans
                self._regions.clear()
            self._regions[key] = self._private[span.kind][span.start : span.stop]
        return self._regions[key]

    def narrow(self, bucket: Bucket) -> NarrowSlots:
        if bucket not in self._narrow:
            assert bucket.narrow_dtype is not None
            flat = self.region(bucket).view(bucket.narrow_dtype)[: bucket.stop - bucket.start]
            with torch.inference_mode(False):
                views = {number: self.layout.view(number, flat, bucket.start) for number in bucket.numbers}
            gaps = (self.layout.padding(number, bucket.start) for number in bucket.numbers)
            self._narrow[bucket] = NarrowSlots(
                flat, views, [flat[gap] for gap in gaps if gap.stop > gap.start]
            )
        return self._narrow[bucket]

    def flat(self) -> list[torch.Tensor]:
        """All slots, in one tensor for each dtype and device."""
        return list(self._private.values())

    def memory(self) -> list[torch.UntypedStorage]:
        """Holding these keeps the present addresses valid."""
        return [private.untyped_storage() for private in self._private.values()]

    def claim(self, layout: Layout) -> None:
        """Before a pass writes the buffer: follow `layout`, and overwrite nothing that the user kept."""
        if not self._is_laid_out:
            self.layout = layout
            self._lay_out(reuse=False)
            return
        if self._count_holders() != self._holders or self._addresses_now() != self._addresses:
            self._replace_kept_views()
        aliased = self._count_aliases() != self._aliases or self._has_been_moved()
        if layout is not self.layout:
            self.layout = layout
            self._lay_out(reuse=not aliased and not any(self._live()))
        elif self._has_been_moved() or (aliased and not all(self._live())):
            self._lay_out(reuse=False)

    def _live(self) -> list[bool]:
        """Which views are `.grad` just now. Those are meant to be written, whoever else holds them."""
        return [self._parameters[number].grad is self.views[number] for number in self.layout.order]

    def _replace_kept_views(self) -> None:
        """A gradient kept past `zero_grad()` moves out. One whose `.data` was replaced has left already."""
        holders, addresses = self._count_holders(), self._addresses_now()
        for number in self.layout.order:
            if addresses[number] == self._addresses[number]:
                kept = holders[number] != self._holders[number]
                if not kept or self._parameters[number].grad is self.views[number]:
                    continue
                self.views[number].data = self.views[number].clone()
            if not self._has_been_moved():
                with torch.inference_mode(False):
                    self.views[number] = self.layout.view(
                        number, self._memory[self.layout.forms[number].kind]
                    )

    def _forget_views(self) -> None:
        # By parameter number. It is an empty tensor where there is no slot.
        self.views = [torch.empty(0, device="cpu")] * len(self._parameters)
        self._regions: dict[tuple[Kind, int, int], torch.Tensor] = {}
        self._narrow: WeakKeyDictionary[Bucket, NarrowSlots] = WeakKeyDictionary()
        self._private: dict[Kind, torch.Tensor] = {}

    def _lay_out(self, reuse: bool) -> None:
        layout, self._is_laid_out = self.layout, True
        self._forget_views()
        with torch.inference_mode(False):
            if not reuse:
                self._memory.clear()
                for kind, size in layout.sizes.items():
                    self._memory[kind] = self._channels[kind.device].transports[0].empty(size, *kind)
            for kind, memory in self._memory.items():
                # The same memory under a storage of its own, so that only the user's aliases are counted.
                self._private[kind] = memory.zero_().new_empty(0).set_(memory.untyped_storage()[:])
            for number in layout.order:
                self.views[number] = layout.view(number, self._memory[layout.forms[number].kind])
        self._addresses, self._aliases = self._addresses_now(), self._count_aliases()
        self._holders = self._count_holders()

    def _has_been_moved(self) -> bool:
        """As `share_memory_()` on any `.grad` does."""
        return any(
            memory.data_ptr() != self._private[kind].data_ptr() for kind, memory in self._memory.items()
        )

    def _addresses_now(self) -> list[int]:
        return list(map(torch.Tensor.data_ptr, self.views))

    def _count_aliases(self) -> list[int]:
        return list(map(storage_owners, self._memory.values()))

    def _count_holders(self) -> list[int]:
        """For each view, its references. torch counts all those from C++ as one more from Python."""
        return list(map(sys.getrefcount, self.views))
