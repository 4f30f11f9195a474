"""Fill evenly split tensors with the other ranks' shares. The host's work does not depend on their number."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from gradhooks._torch.autograd import foreach_copy
from gradhooks.comm.transport import Transport

# A tensor of this size is gathered in place, by a collective of its own. For a smaller one, a collective's
# latency would cost more than a copy does, so those travel together.
_IN_PLACE_BYTES = {"cpu": 256 << 10, "cuda": 32 << 20}
_OWN_KERNEL_BYTES = 1 << 20  # a smaller tensor is unpacked together with the others of its size
_ALIGNMENT = 64  # values


def all_gather_shares(flats: Sequence[torch.Tensor], chunks: Sequence[int], transport: Transport) -> None:
    """Each flat tensor holds this rank's share in its place. All have one dtype and device."""
    world, rank, least = transport.world, transport.rank, _IN_PLACE_BYTES[flats[0].device.type]
    in_place, by_chunk = [], defaultdict[int, list[torch.Tensor]](list)
    for flat, chunk in zip(flats, chunks, strict=True):
        if flat.nbytes >= least and flat.numel() == world * chunk:
            in_place.append(flat.view(world, chunk))
        else:
            by_chunk[chunk].append(flat)
    if not by_chunk:
        transport.all_gather_in_place(in_place)
        return
    groups = sorted(by_chunk.items(), reverse=True)
    sizes = [chunk for chunk, group in groups for _ in group]
    shares = [flat[rank * chunk : (rank + 1) * chunk] for chunk, group in groups for flat in group]
    padding = -sum(sizes) % _ALIGNMENT
    rows = flats[0].new_empty(world, sum(sizes) + padding)
    places = rows[rank].split_with_sizes([*sizes, padding])
    foreach_copy([_first(place, share.numel()) for place, share in zip(places, shares, strict=False)], shares)
    transport.all_gather_in_place([*in_place, rows])
    widths = [chunk * len(group) for chunk, group in groups]
    for columns, (chunk, group) in zip(rows.split_with_sizes([*widths, padding], 1), groups, strict=False):
        _unpack(columns.view(world, len(group), chunk).transpose(0, 1), group)


def _unpack(gathered: torch.Tensor, flats: Sequence[torch.Tensor]) -> None:
    """`gathered` has, for each of the flat tensors, a row from each rank."""
    count, world, chunk = gathered.shape
    if flats[0].nbytes >= _OWN_KERNEL_BYTES and all(flat.numel() == world * chunk for flat in flats):
        foreach_copy([flat.view(world, chunk) for flat in flats], gathered.unbind())
    else:
        padded = gathered.reshape(count, world * chunk).unbind()
        foreach_copy(flats, [_first(each, flat.numel()) for each, flat in zip(padded, flats, strict=True)])


def _first(flat: torch.Tensor, count: int) -> torch.Tensor:
    return flat if flat.numel() == count else flat[:count]
