"""Group parameters into buckets whose new weights travel together, and find owners for whole tensors.

The results follow from shapes and the number of ranks alone, so ranks need not talk to agree on them.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from gradhooks.strategies.cost import GATHER_BUCKET_BYTES

# The first buckets are small, since the next forward waits for them.
_FIRST_BUCKET_BYTES, _LEAST_SHARE_BYTES = 1 << 20, 256 << 10


class Size(NamedTuple):
    nbytes: int
    dtype: torch.dtype
    device: torch.device


def into_buckets(sizes: Sequence[Size], world: int) -> list[list[int]]:
    """Runs of neighbours of one dtype and device, by their places in `sizes`. A large tensor is alone."""
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for place, size in enumerate(sizes):
        kind, largest = size[1:], max(GATHER_BUCKET_BYTES[size.device.type], world * _LEAST_SHARE_BYTES)
        bucket, room = filling.get(kind, ([], 0))
        if room <= 0 or size.nbytes >= largest:
            bucket, room = [], min(_FIRST_BUCKET_BYTES << min(len(buckets), 20), largest)
            buckets.append(bucket)
        bucket.append(place)
        filling[kind] = bucket, room - size.nbytes
    return buckets


class Owners:
    """For an optimizer that needs each tensor whole."""

    def __init__(self, world: int, first: int) -> None:
        """Ties go to the rank `first`, so that many small optimizers do not all land on rank 0."""
        self._ranks = [(first + offset) % world for offset in range(world)]
        self._loads = [0] * world  # bytes

    def choose(self, sizes: Sequence[Size]) -> list[int]:
        """A rank for each tensor: the largest first, each to the rank that has least."""
        owners = [0] * len(sizes)
        for place in sorted(range(len(sizes)), key=lambda place: -sizes[place].nbytes):
            owners[place] = min(self._ranks, key=self._loads.__getitem__)
            self._loads[owners[place]] += sizes[place].nbytes
        return owners
