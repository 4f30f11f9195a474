"""After each rank has stepped its share, give every rank the new weights."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch.autograd.graph import Node

from gradhooks.comm.stream import Work
from gradhooks.comm.transport import Transport
from gradhooks.optim.first_reads import FirstReads
from gradhooks.optim.guard import Guard, can_guard
from gradhooks.optim.share import Share, values_of
from gradhooks.optim.stand_in import StandIns
from gradhooks.plan import summarize
from gradhooks.reducer.replica import Replica
from gradhooks.sharded.gather import all_gather_shares
from gradhooks.sharded.split import Split


@dataclass(eq=False)
class GatherBucket:
    """Neighbouring parameters of one wrapper, dtype and device."""

    replica: Replica
    shares: list[Share]
    overlaps: bool


class Gather:
    def __init__(self) -> None:
        self.buckets: list[GatherBucket] = []
        self._first_reads = FirstReads()
        self._guards: list[Guard] = []
        self._stand_ins = StandIns()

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

    def start(self, order: Sequence[int], stepped: Collection[Share], may_overlap: bool) -> None:
        """Collective. On return, whatever reads one of these parameters gets the new weights."""
        urgent = []
        for bucket in map(self.buckets.__getitem__, order):
            for shares in _by_kind([share for share in bucket.shares if share in stepped]):
                parameters = [share.parameter for share in shares]
                guarded = list(filter(can_guard, parameters)) if may_overlap and bucket.overlaps else []
                guard = Guard(_launch(bucket.replica, shares), self._first_reads, self._stand_ins)
                if not (guarded and guard.watch(guarded) and len(guarded) == len(parameters)):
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
        kinds.setdefault((share.parameter.dtype, share.parameter.device), []).append(share)
    return kinds.values()


def _launch(replica: Replica, shares: Sequence[Share]) -> Work:
    splits = [share.split for share in shares if share.split is not None]
    flats = [split.flat(values_of(share.parameter)) for share, split in zip(shares, splits, strict=True)]
    label = f"the new weights of {summarize([share.name for share in shares])}"
    # On CPU the second side thread takes these, and leaves the first to the forward's broadcast of buffers.
    return replica.reducer.channels[flats[0].device].submit(
        partial(_gather, flats, splits, shares[0].is_even), label, index=1
    )


def _gather(flats: list[torch.Tensor], splits: list[Split], are_even: bool, transport: Transport) -> None:
    if are_even:
        all_gather_shares(flats, [split.chunk for split in splits], transport)
        return
    parts: list[list[torch.Tensor]] = [[] for _ in range(transport.world)]
    for flat, split in zip(flats, splits, strict=True):
        parts[split.first_rank].append(flat)
    transport.all_gather_uneven(parts)
