"""Divide parameters among the ranks, and into buckets whose new weights travel together.

The result follows from shapes and the number of ranks alone, so ranks need not talk to agree on it.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

# The first buckets are small, since the next forward waits for them.
_FIRST_BUCKET_BYTES, _BUCKET_BYTES, _LEAST_SHARE_BYTES = 1 << 20, 32 << 20, 256 << 10
_SLACK = 0.02  # of a rank's share of a bucket. A tensor is not split to gain less


class Size(NamedTuple):
    nbytes: int
    rows: int  # it can be split between any two
    kind: Hashable  # a bucket holds one


class Piece(NamedTuple):
    """Some rows of a tensor, and their owner."""

    rank: int
    start: int
    rows: int


def into_buckets(sizes: Sequence[Size], world: int) -> list[list[int]]:
    """Runs of neighbours, by their places in `sizes`. A tensor that fills a bucket gets its own."""
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    largest = max(_BUCKET_BYTES, world * _LEAST_SHARE_BYTES)
    for place, size in enumerate(sizes):
        bucket, room = filling.get(size.kind, ([], 0))
        if room <= 0 or size.nbytes >= largest:
            bucket, room = [], min(_FIRST_BUCKET_BYTES << min(len(buckets), 20), largest)
            buckets.append(bucket)
        bucket.append(place)
        filling[size.kind] = bucket, room - size.nbytes
    return buckets


class Partition:
    def __init__(self, world: int, first: int) -> None:
        """Ties go to the rank `first`, so that many small optimizers do not all land on rank 0."""
        self._ranks = [(first + offset) % world for offset in range(world)]
        self._loads = [0.0] * world  # bytes

    def whole(self, sizes: Sequence[Size]) -> list[list[Piece]]:
        """One owner for each tensor: the largest first, each to the rank that has least."""
        pieces: list[list[Piece]] = [[] for _ in sizes]
        for place in sorted(range(len(sizes)), key=lambda place: -sizes[place].nbytes):
            rank = min(self._ranks, key=self._loads.__getitem__)
            self._loads[rank] += sizes[place].nbytes
            pieces[place].append(Piece(rank, 0, sizes[place].rows))
        return pieces

    def split(self, bucket: Sequence[Size]) -> Iterator[list[Piece]]:
        """Cut one bucket into a run for each rank, so that their loads end up level."""
        total, world = sum(size.nbytes for size in bucket), len(self._ranks)
        level, slack = (sum(self._loads) + total) / world, _SLACK * total / world
        turn, room = 0, level - self._loads[self._ranks[0]]
        for size in bucket:
            pieces, start, row_bytes = [], 0, size.nbytes / size.rows
            while start < size.rows:
                rank, rows = self._ranks[turn], size.rows - start
                if turn < world - 1 and rows * row_bytes > room + slack:
                    rows = 0 if room <= slack else min(round(room / row_bytes), rows)
                if rows:
                    pieces.append(Piece(rank, start, rows))
                self._loads[rank] += rows * row_bytes
                start, room = start + rows, room - rows * row_bytes
                if start < size.rows:
                    turn += 1
                    room += level - self._loads[self._ranks[turn]]
            yield pieces
