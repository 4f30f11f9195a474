"""Reduce what no bucket carried: late and sparse gradients, an embedding's rows, and what a hop cut off."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from gradhooks._torch.autograd import foreach_add, foreach_copy, sparse_parts
from gradhooks.buckets.buffer import as_real
from gradhooks.buckets.layout import Kind
from gradhooks.buckets.narrowing import limit_magnitude
from gradhooks.buckets.packing import Packer, gradient_of, with_gradients
from gradhooks.comm.stream import Job
from gradhooks.comm.transport import Transport
from gradhooks.plan import summarize
from gradhooks.reducer.module_reducer import ModuleReducer

_PIECE_VALUES = 4 << 20  # dense gradients are gathered this many at a time, and freed on the way
_Pair = tuple[torch.Tensor, torch.Tensor]  # keys and values, with a row for each entry


class UnbucketedGradients:
    """Every rank makes the same calls. Results are there once the caller has waited for the transfers."""

    def __init__(self, reducer: ModuleReducer, packer: Packer, world: int) -> None:
        self.nbytes = self.repaired_bytes = 0
        self._reducer, self._packer, self._world, self._index = reducer, packer, world, len(reducer.queue)
        self._jobs: list[Job] = []  # they hold their inputs, which must outlive the transfers
        self._dense: list[dict[int, torch.Tensor]] = []  # for each transfer, its parts by number
        self._sparse: list[tuple[int, _Pair]] = []
        self._rows: list[tuple[int, _Pair]] = []

    def find(self) -> tuple[list[int], dict[str, int]]:
        """For a report, once the buckets are sealed: the dense gradients that are left, and the sparse."""
        parameters, dense, sparse = self._reducer.shards, [], {}
        for number in with_gradients(parameters):
            values = grad = gradient_of(parameters[number]).detach()
            if grad.is_sparse:
                values = sparse_parts(grad)[1]
                sparse[f"{number}/{grad.sparse_dim()}"] = len(values)
            else:
                dense.append(number)
            self._packer.stream(values.device).before_reading((values,))
            self._packer.show(number, values)
        return dense, sparse

    def send(self, dense: Sequence[int], sparse: Mapping[str, int]) -> None:
        """A gradient stays sparse if it is on every rank that has one, and with the same dimensions."""
        forms: dict[int, list[tuple[int, int]]] = {number: [(0, 0)] for number in dense}
        for key, entries in sparse.items():
            number, dimensions = map(int, key.split("/"))
            forms.setdefault(number, []).append((dimensions, entries))
        by_kind: dict[Kind, list[int]] = {}
        for number, ((dimensions, entries), *others) in sorted(forms.items()):
            if dimensions and not others:
                self._send_sparse(number, dimensions, entries)
            else:
                by_kind.setdefault(self._reducer.layout.forms[number].kind, []).append(number)
        for kind, numbers in by_kind.items():
            for piece in self._pieces(numbers):
                self._send_dense(piece, kind)

    def repair(self, numbers: Sequence[int], misfits: dict[int, torch.Tensor]) -> None:
        """Send what the compact hop has cut off these gradients. This rank's own are taken from `misfits`."""
        wanted, by_form = set(numbers), dict[tuple[Kind, torch.dtype], list[int]]()
        for bucket in self._reducer.queue if numbers else ():
            if dtype := bucket.narrow_dtype:
                by_form.setdefault((bucket.kind, dtype), []).extend(
                    filter(wanted.__contains__, bucket.numbers)
                )
        for (kind, dtype), members in by_form.items():
            for piece in self._pieces(members):
                flat, parts = self._flat(piece, kind)
                if own := [number for number in piece if number in misfits]:
                    self._packer.stream(kind.device).before_reading([misfits[number] for number in own])
                    foreach_copy([parts[number] for number in own], [misfits.pop(number) for number in own])
                    for values in flat.split(_PIECE_VALUES):
                        values.sub_(limit_magnitude(values.to(dtype), self._world)).mul_(1 / self._world)
                self._all_reduce(flat, f"the repair of {self._names(piece)}")
                self.repaired_bytes += flat.nbytes

    def send_rows(self, number: int, ids: torch.Tensor, rows: torch.Tensor) -> None:
        """Every rank gives as many."""
        self._rows.append((number, self._gather(f"the rows of {self._reducer.names[number]}", ids, rows)))

    def take_rows(self) -> list[tuple[int, _Pair]]:
        """Each table's number, with all ranks' ids and rows. `results` then leaves them out."""
        rows, self._rows = self._rows, []
        return rows

    def results(self, base: Callable[[int, bool], torch.Tensor | None]) -> dict[int, torch.Tensor]:
        """Each one's whole gradient. `base(number, dense)` gives the tensor to add to, if any."""
        whole: dict[int, torch.Tensor] = {}
        for parts in self._dense:
            targets = {n: whole[n] if n in whole else base(n, True) for n in parts}
            sums = {number: target for number, target in targets.items() if target is not None}
            if sums:
                foreach_add(list(sums.values()), [parts[number] for number in sums])
            whole |= parts | sums
        for number, (ids, rows) in self._rows:
            target = whole[number] if number in whole else base(number, True)
            assert target is not None
            whole[number] = add_rows(target, ids, rows)
        for number, (indices, values) in self._sparse:
            real, shape = indices[:, 0] >= 0, self._reducer.shards[number].shape
            part = torch.sparse_coo_tensor(
                indices[real].T, values[real], shape, check_invariants=False
            ).coalesce()
            target = whole[number] if number in whole else base(number, False)
            whole[number] = part if target is None else target.add_(part)
        return whole

    def _send_dense(self, numbers: Sequence[int], kind: Kind) -> None:
        flat, parts = self._flat(numbers, kind)
        for number in numbers:
            if (grad := self._packer.take(number)) is not None:
                self._packer.stream(kind.device).before_reading((grad,))
                parts[number].add_(grad, alpha=1 / self._world)
        self._all_reduce(flat, f"the late gradients of {self._names(numbers)}")
        self.nbytes += flat.nbytes

    def _pieces(self, numbers: Sequence[int]) -> Iterator[list[int]]:
        piece: list[int] = []
        room = _PIECE_VALUES
        for number in numbers:
            size = self._reducer.shards[number].numel()
            if piece and size > room:
                yield piece
                piece, room = [], _PIECE_VALUES
            piece.append(number)
            room -= size
        if piece:
            yield piece

    def _flat(self, numbers: Sequence[int], kind: Kind) -> tuple[torch.Tensor, dict[int, torch.Tensor]]:
        """Zeros for these gradients, and each one's part of them, which `results` adds to its slot."""
        shapes = [self._reducer.shards[number].shape for number in numbers]
        flat = torch.zeros(sum(shape.numel() for shape in shapes), dtype=kind.dtype, device=kind.device)
        parts = map(torch.Tensor.view, flat.split([shape.numel() for shape in shapes]), shapes)
        self._dense.append(dict(zip(numbers, parts, strict=True)))
        return flat, self._dense[-1]

    def _all_reduce(self, flat: torch.Tensor, label: str) -> None:
        self._submit(flat.device, lambda transport: transport.all_reduce(as_real(flat)), label)

    def _names(self, numbers: Sequence[int]) -> str:
        return summarize([self._reducer.names[number] for number in numbers])

    def _send_sparse(self, number: int, dimensions: int, entries: int) -> None:
        """A rank with fewer entries pads them with the index -1."""
        (dtype, device), shape, _ = self._reducer.layout.forms[number]
        indices = torch.full((entries, dimensions), -1, device=device)
        values = torch.zeros(entries, *shape[dimensions:], dtype=dtype, device=device)
        if (grad := self._packer.take(number)) is not None:
            own_indices, own_values = sparse_parts(grad)
            self._packer.stream(device).before_reading((own_indices, own_values))
            indices[: len(own_values)], values[: len(own_values)] = own_indices.T, own_values
        label = f"the sparse gradient of {self._reducer.names[number]}"
        self._sparse.append((number, self._gather(label, indices, values)))

    def _gather(self, label: str, keys: torch.Tensor, values: torch.Tensor) -> _Pair:
        mine = keys, values / self._world
        everyone = [part.new_empty(self._world * len(part), *part.shape[1:]) for part in mine]

        def exchange(transport: Transport) -> None:
            for out, part in zip(everyone, mine, strict=True):
                transport.all_gather(out, part)

        self._submit(values.device, exchange, label)
        self.nbytes += keys.nbytes + values.nbytes
        return everyone[0], everyone[1]

    def _submit(self, device: torch.device, job: Job, label: str) -> None:
        self._reducer.channels[device].submit(job, label, self._index)
        self._jobs.append(job)
        self._index += 1


def add_rows(table: torch.Tensor, ids: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """In a fixed order, so that every rank gets the same bits. CUDA's index_add_ uses atomics."""
    return (
        table.index_put_((ids,), rows, accumulate=True) if table.is_cuda else table.index_add_(0, ids, rows)
    )
