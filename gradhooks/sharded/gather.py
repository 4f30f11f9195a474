"""Fill evenly split tensors with the other ranks' shares. The host's work does not depend on their number."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress

import torch

from gradhooks._torch.autograd import foreach_copy
from gradhooks.comm.transport import Transport

# A tensor of this size is gathered in place, by a collective of its own. For a smaller one, a collective's
# latency would cost more than a copy does, so those travel together.
_IN_PLACE_BYTES = {"cpu": 256 << 10, "cuda": 32 << 20}
_OWN_KERNEL_BYTES = 1 << 20  # a smaller tensor is unpacked together with the others of its size
_ALIGNMENT = 64  # values


class ShareGather:
    """For flat tensors of one dtype and device, each of which holds this rank's share in its place.

    It makes its views once, and can be run any number of times.
    """

    def __init__(self, flats: Sequence[torch.Tensor], chunks: Sequence[int], rank: int, world: int) -> None:
        self._like, least = flats[0], _IN_PLACE_BYTES[flats[0].device.type]
        self._in_place, by_chunk = list[torch.Tensor](), defaultdict[int, list[torch.Tensor]](list)
        for flat, chunk in zip(flats, chunks, strict=True):
            if flat.nbytes >= least and flat.numel() == world * chunk:
                self._in_place.append(flat.view(world, chunk))
            else:
                by_chunk[chunk].append(flat)
        self._groups = [_Group(by_chunk[chunk], chunk, world) for chunk in sorted(by_chunk, reverse=True)]
        packed = [(flat, group.chunk) for group in self._groups for flat in group.flats]
        self._shares = [flat[rank * chunk : (rank + 1) * chunk] for flat, chunk in packed]
        self._sizes: list[int] = []  # of the parts of a row: shares, and the room that short ones leave
        self._is_share: list[bool] = []
        for share, (_, chunk) in zip(self._shares, packed, strict=True):
            is_short = len(share) < chunk
            self._sizes += [len(share), chunk - len(share)] if is_short else [chunk]
            self._is_share += [True, False] if is_short else [True]
        self._widths = [group.chunk * len(group.flats) for group in self._groups]
        self._padding = -sum(self._widths) % _ALIGNMENT

    def __call__(self, transport: Transport) -> None:
        if not self._groups:
            transport.all_gather_in_place(self._in_place)
            return
        rows = self._like.new_empty(transport.world, sum(self._widths) + self._padding)
        parts = rows[transport.rank].split_with_sizes([*self._sizes, self._padding])
        foreach_copy(list(compress(parts, self._is_share)), self._shares)
        transport.all_gather_in_place([*self._in_place, rows])
        for group, columns in zip(
            self._groups, rows.split_with_sizes([*self._widths, self._padding], 1), strict=False
        ):
            group.unpack(columns)


class _Group:
    """Packed tensors whose chunks have one size."""

    def __init__(self, flats: list[torch.Tensor], chunk: int, world: int) -> None:
        self.flats, self.chunk, self._world = flats, chunk, world
        self._are_even = all(flat.numel() == world * chunk for flat in flats)
        is_large = self._are_even and flats[0].nbytes >= _OWN_KERNEL_BYTES
        self._matrices = [flat.view(world, chunk) for flat in flats] if is_large else None

    def unpack(self, columns: torch.Tensor) -> None:
        gathered = columns.view(self._world, len(self.flats), self.chunk).transpose(0, 1)
        if self._matrices is not None:
            foreach_copy(self._matrices, gathered.unbind())
            return
        padded: Sequence[torch.Tensor] = gathered.reshape(len(self.flats), -1).unbind()
        if not self._are_even:
            padded = [each[: flat.numel()] for each, flat in zip(padded, self.flats, strict=True)]
        foreach_copy(self.flats, padded)
