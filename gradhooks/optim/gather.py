"""After each rank has stepped its share, give every rank the new weights."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import NamedTuple

import torch
from torch.autograd.graph import Node

from gradhooks.comm.stream import Job
from gradhooks.comm.transport import Transport
from gradhooks.optim.first_reads import FirstReads
from gradhooks.optim.guard import Guard, can_guard
from gradhooks.optim.share import Share
from gradhooks.optim.stand_in import StandIns
from gradhooks.plan import summarize
from gradhooks.replica.replica import Replica
from gradhooks.sharded.gather import ShareGather


@dataclass(eq=False)
class GatherBucket:
    """Neighbouring parameters of one wrapper, dtype and device."""

    replica: Replica
    shares: list[Share]
    overlaps: bool


class _Launch(NamedTuple):
    """One collective's worth of new weights."""

    parameters: list[torch.Tensor]  # they keep alive the memory that `gather` writes
    device: torch.device
    label: str
    gather: Job

    def run(self, transport: Transport) -> None:
        self.gather(transport)


class Gather:
    def __init__(self) -> None:
        self.buckets: list[GatherBucket] = []
        self._first_reads = FirstReads()
        self._guards: list[Guard] = []
        self._stand_ins = StandIns()
        self._launches: dict[GatherBucket, tuple[list[Share], list[_Launch]]] = {}  # for the shares last sent

    def order_of_use(self) -> list[int]:
        """The buckets' places, as this rank's forward first reads them. Any that it has not go first."""
        read = self._first_reads.order
        if not read:
            return list(range(len(self.buckets)))
        firsts = [
            min((read[key] for share in bucket.shares if (key := id(share.parameter)) in read), default=-1)
            for bucket in self.buckets
        ]
        return sorted(range(len(firsts)), key=firsts.__getitem__)

    def finish(self, roots: Collection[Node] = ()) -> None:
        """Wait for the last gather. `roots` are those of a forward that has run under its guards."""
        self._first_reads.judge(roots)
        guards, self._guards = self._guards, []
        for guard in guards:
            guard.lift()

    def forget_views(self) -> None:
        self._launches = {}

    def start(self, order: Sequence[int], stepped: Collection[Share], may_overlap: bool) -> None:
        """Collective. On return, whatever reads one of these parameters gets the new weights."""
        started = []
        for bucket in map(self.buckets.__getitem__, order):
            shares = list(filter(stepped.__contains__, bucket.shares))
            if self._launches.get(bucket, (None,))[0] != shares:
                self._launches[bucket] = shares, [_prepare(bucket.replica, each) for each in _by_kind(shares)]
            for launch in self._launches[bucket][1]:
                channel = bucket.replica.reducer.channels[launch.device]
                # On CPU the second side thread takes these, and leaves the first to a forward's broadcast.
                started.append((bucket, launch, channel.submit(launch.run, launch.label, index=1)))
        urgent = []
        for bucket, launch, work in started:
            guarded = list(filter(can_guard, launch.parameters)) if may_overlap and bucket.overlaps else []
            guard = Guard(work, self._first_reads, self._stand_ins)
            if not (guarded and guard.watch(guarded) and len(guarded) == len(launch.parameters)):
                urgent.append(guard)
            if guarded:
                self._guards.append(guard)
                bucket.replica.await_weights_with(self.finish)
        for guard in urgent:
            guard.wait()


def _by_kind(shares: Sequence[Share]) -> Collection[list[Share]]:
    """One list, unless some were cast or moved after they were put in a bucket."""
    kinds: dict[object, list[Share]] = {}
    for share in shares:
        kinds.setdefault((share.view.dtype, share.view.device), []).append(share)
    return kinds.values()


def _prepare(replica: Replica, shares: Sequence[Share]) -> _Launch:
    rank, world = replica.comm.rank, replica.comm.world
    splits = [share.split for share in shares if share.split is not None]
    flats = [split.flat(share.view) for share, split in zip(shares, splits, strict=True)]
    gather: Job
    if shares[0].is_even:
        gather = ShareGather(flats, [split.chunk for split in splits], rank, world)
    else:
        parts: list[list[torch.Tensor]] = [[] for _ in range(world)]
        for flat, split in zip(flats, splits, strict=True):
            parts[split.first_rank].append(flat)
        gather = methodcaller("all_gather_uneven", parts)
    label = f"the new weights of {summarize([share.name for share in shares])}"
    return _Launch([share.parameter for share in shares], flats[0].device, label, gather)
