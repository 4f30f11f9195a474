"""Fill evenly split tensors with the other ranks' shares. The host's work does not depend on their number."""

from collections.abc import Sequence

import torch

from gradhooks._torch.autograd import foreach_copy
from gradhooks.comm.transport import Transport

# A tensor of this size is gathered in place, by a collective of its own. For a smaller one, a collective's
# latency would cost more than a copy does, so those travel together.
_IN_PLACE_BYTES = {"cpu": 256 << 10, "cuda": 32 << 20}
_ALIGNMENT = 64  # values


def all_gather_shares(flats: Sequence[torch.Tensor], chunks: Sequence[int], transport: Transport) -> None:
    """Each flat tensor holds this rank's share in its place. All have one dtype and device."""
    world, rank, least = transport.world, transport.rank, _IN_PLACE_BYTES[flats[0].device.type]
    in_place, packed, sizes = [], [], []
    for flat, chunk in zip(flats, chunks, strict=True):
        if flat.nbytes >= least and len(flat) == world * chunk:
            in_place.append(flat.view(world, chunk))
        else:
            packed.append(flat)
            sizes.append(chunk)
    if not packed:
        transport.all_gather_in_place(in_place)
        return
    padding = -sum(sizes) % _ALIGNMENT or _ALIGNMENT
    rows = flats[0].new_empty(world, sum(sizes) + padding)
    shares = [flat[rank * size : (rank + 1) * size] for flat, size in zip(packed, sizes, strict=True)]
    places = rows[rank].split_with_sizes([*sizes, padding])
    foreach_copy([_first(place, len(share)) for place, share in zip(places, shares, strict=False)], shares)
    transport.all_gather_in_place([*in_place, rows])
    _unpack(rows, packed, sizes)


def _unpack(rows: torch.Tensor, flats: Sequence[torch.Tensor], sizes: list[int]) -> None:
    """A tensor whose last shares are short goes through a padded copy."""
    world, padding = len(rows), rows.shape[1] - sum(sizes)
    targets = [
        flat.view(world, size) if len(flat) == world * size else flat.new_empty(world, size)
        for flat, size in zip(flats, sizes, strict=True)
    ]
    torch.split_with_sizes_copy(rows, [*sizes, padding], 1, out=[*targets, rows.new_empty(world, padding)])
    if uneven := [(f, target) for f, target in zip(flats, targets, strict=True) if len(f) != target.numel()]:
        foreach_copy([flat for flat, _ in uneven], [target.view(-1)[: len(flat)] for flat, target in uneven])


def _first(flat: torch.Tensor, count: int) -> torch.Tensor:
    return flat if len(flat) == count else flat[:count]
