"""The end of a backward that has reduce-scattered: from the parcels to what goes into each `.grad`."""

from collections.abc import Collection, Iterable, Sequence

import torch

from gradhooks._torch.autograd import foreach_add, foreach_copy
from gradhooks.buckets.layout import Kind
from gradhooks.comm.communicator import Communicator
from gradhooks.comm.stream import Work
from gradhooks.reducer.module_reducer import ModuleReducer
from gradhooks.reducer.precision import scale_all
from gradhooks.reducer.scatter.parcel import Parcel
from gradhooks.reducer.scatter.policy import GradientShares
from gradhooks.reducer.unbucketed import UnbucketedGradients, add_rows
from gradhooks.sharded.gather import ShareGather
from gradhooks.sharded.norms import Norms
from gradhooks.sharded.tensor import ShardedTensor
from gradhooks.sharded.value import ShardedValue


class ScatteredResult:
    """Every rank makes the same calls, with the transfers waited for. Gradients go by parameter number."""

    def __init__(
        self, comm: Communicator, reducer: ModuleReducer, parcels: Sequence[Parcel], unused: Collection[int]
    ) -> None:
        self._comm, self._reducer, self._splits = comm, reducer, reducer.scatter.splits
        self._memory = [parcel.mean for parcel in parcels]
        self._shares: dict[int, torch.Tensor] = {}  # each padded to a whole chunk
        self._wholes: dict[int, torch.Tensor] = {}  # those that every rank has
        for parcel in parcels:
            self._shares |= parcel.layout.shares_in(parcel.mean)
        for number in reducer.queued:
            if number in unused:
                self._shares.pop(number, None)
            elif number not in self._shares:  # it has no values
                self._wholes[number] = self._empty(number)

    def add(self, unbucketed: UnbucketedGradients) -> None:
        """What no bucket carried is whole on every rank. Each rank adds its own share of that."""
        tables, targets, parts = unbucketed.take_rows(), [], []
        for number, whole in unbucketed.results(lambda number, dense: None).items():
            if number in self._shares:
                parts.append(self._splits[number].share_of(whole.to_dense(), self._comm.rank))
                targets.append(self._own(number))
            else:
                self._wholes[number] = self._in_its_form(number, whole)
        if targets:
            foreach_add(targets, parts)
        for number, (ids, rows) in tables:
            self._add_rows(number, ids, rows)

    def scale(self, factor: torch.Tensor) -> None:
        scale_all([*self._memory, *self._wholes.values()], factor)

    def gradients(self, key: str) -> dict[int, torch.Tensor]:
        """Collective. Gather those that are needed whole, and publish the others under `key`."""
        policy, channels = self._reducer.scatter, self._reducer.channels
        publication, values = GradientShares(self._comm, policy.reads), dict[int, ShardedValue]()
        transfers = [self._gather(numbers) for numbers in self._by_kind(self._shares.keys() & policy.whole)]
        for numbers in self._by_kind(self._shares.keys() - policy.whole):
            norms = Norms([self._shares[number] for number in numbers], policy.orders, policy.reads.orders)
            transfers.append(norms.exchange(channels[self._kind(numbers[0]).device]))
            for index, n in enumerate(numbers):
                values[n] = ShardedValue(publication, str(n), self._splits[n], self._own(n), norms, index)
        shares = {value.name: value.own_share(self._comm.rank) for value in values.values()}
        publication.publish(key, shares, channels)
        policy.handed_out(values.values())
        sharded = {number: ShardedTensor.of(value) for number, value in values.items()}
        self._comm.wait_for(transfers)
        return self._wholes | sharded

    def _add_rows(self, number: int, ids: torch.Tensor, rows: torch.Tensor) -> None:
        split, rank = self._splits[number], self._comm.rank
        if number in self._wholes:
            self._wholes[number] = add_rows(self._wholes[number].to_dense(), ids, rows)
            return
        if number not in self._shares:
            self._memory.append(self._shares.setdefault(number, rows.new_zeros(split.chunk)))
        if not split.is_by_first_dimension:
            self._own(number).add_(split.share_of(add_rows(self._empty(number).zero_(), ids, rows), rank))
            return
        share = self._shares[number].view(-1, split.row_size)
        # Other ranks' rows are zeroed, and spread over the share, since CUDA adds the rows of one id in turn.
        is_foreign = ids.div(len(share), rounding_mode="floor") != rank
        add_rows(share, ids % len(share), rows.masked_fill_(is_foreign.unsqueeze(1), 0))

    def _gather(self, numbers: Sequence[int]) -> Work:
        splits = [self._splits[number] for number in numbers]
        self._wholes |= {number: self._empty(number) for number in numbers}
        flats = [split.flat(self._wholes[number]) for split, number in zip(splits, numbers, strict=True)]
        places = [flat[split.span(self._comm.rank)] for flat, split in zip(flats, splits, strict=True)]
        foreach_copy(places, list(map(self._own, numbers)))
        gather = ShareGather(flats, [split.chunk for split in splits], self._comm.rank, self._comm.world)
        return self._reducer.channels[flats[0].device].submit(gather, "the gradients that are needed whole")

    def _own(self, number: int) -> torch.Tensor:
        """Without its padding."""
        split, share = self._splits[number], self._shares[number]
        if split.numel == split.chunk * self._comm.world:
            return share
        span = split.span(self._comm.rank)
        return share[: span.stop - span.start]

    def _kind(self, number: int) -> Kind:
        return self._reducer.layout.forms[number].kind

    def _empty(self, number: int) -> torch.Tensor:
        return self._splits[number].empty(*self._kind(number))

    def _in_its_form(self, number: int, whole: torch.Tensor) -> torch.Tensor:
        """With its parameter's strides, as fused optimizers assume."""
        is_right = whole.is_sparse or whole.stride() == self._splits[number].strides
        return whole if is_right else self._empty(number).copy_(whole)

    def _by_kind(self, numbers: Iterable[int]) -> Collection[list[int]]:
        kinds: dict[Kind, list[int]] = {}
        for number in sorted(numbers):
            kinds.setdefault(self._kind(number), []).append(number)
        return kinds.values()
