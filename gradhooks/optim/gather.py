"""After the owners have stepped, give every rank the new weights."""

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
from gradhooks.plan import summarize
from gradhooks.reducer.replica import Replica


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
                guard = Guard(_launch(bucket.replica, shares), self._first_reads)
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
    parts: list[list[torch.Tensor]] = [[] for _ in range(replica.comm.world)]
    for share in shares:
        values = values_of(share.parameter)
        for piece in share.pieces:
            parts[piece.rank].append(share.cut(values, piece))
    label = f"the new weights of {summarize([share.name for share in shares])}"
    return replica.reducer.channels[values.device].submit(partial(_gather, parts), label)


def _gather(parts: Sequence[list[torch.Tensor]], transport: Transport) -> None:
    transport.all_gather_uneven(parts)
