"""Reduce what did not travel in a bucket: late and sparse gradients, and the touched rows of an embedding."""

from collections.abc import Callable, Mapping, Sequence

import torch

from gradhooks._torch.autograd import sparse_parts
from gradhooks.buckets.buffer import as_real
from gradhooks.buckets.layout import Kind
from gradhooks.buckets.packing import Packer, gradient_of, with_gradients
from gradhooks.comm.stream import Job
from gradhooks.comm.transport import Transport
from gradhooks.plan import summarize
from gradhooks.reducer.module_reducer import ModuleReducer

_Pair = tuple[torch.Tensor, torch.Tensor]  # keys and values, with a row for each entry


class UnbucketedGradients:
    """Every rank makes the same calls. Results are there once the caller has waited for the transfers."""

    def __init__(self, reducer: ModuleReducer, packer: Packer, world: int) -> None:
        self.nbytes = 0
        self._reducer, self._packer, self._world, self._index = reducer, packer, world, len(reducer.queue)
        self._jobs: list[Job] = []  # they hold their inputs, which must outlive the transfers
        self._dense: list[tuple[int, torch.Tensor]] = []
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
            self._send_dense(numbers, kind)

    def send_rows(self, number: int, ids: torch.Tensor, rows: torch.Tensor) -> None:
        """Every rank gives as many."""
        self._rows.append((number, self._gather(f"the rows of {self._reducer.names[number]}", ids, rows)))

    def results(self, base: Callable[[int, bool], torch.Tensor | None]) -> dict[int, torch.Tensor]:
        """Each one's whole gradient. `base(number, dense)` gives the tensor to add to, if any."""
        whole: dict[int, torch.Tensor] = {}
        for number, part in self._dense:
            target = base(number, True)
            whole[number] = part if target is None else target.add_(part)
        for number, (ids, rows) in self._rows:
            target = whole[number] if number in whole else base(number, True)
            assert target is not None
            whole[number] = _add_rows(target, ids, rows)
        for number, (indices, values) in self._sparse:
            real, shape = indices[:, 0] >= 0, self._reducer.shards[number].shape
            part = torch.sparse_coo_tensor(
                indices[real].T, values[real], shape, check_invariants=False
            ).coalesce()
            target = whole[number] if number in whole else base(number, False)
            whole[number] = part if target is None else target.add_(part)
        return whole

    def _send_dense(self, numbers: Sequence[int], kind: Kind) -> None:
        reducer = self._reducer
        shapes = [reducer.shards[number].shape for number in numbers]
        flat = torch.zeros(sum(shape.numel() for shape in shapes), dtype=kind.dtype, device=kind.device)
        for number, shape, part in zip(numbers, shapes, flat.split([s.numel() for s in shapes]), strict=True):
            self._dense.append((number, part.view(shape)))
            if (grad := self._packer.take(number)) is not None:
                self._packer.stream(kind.device).before_reading((grad,))
                self._dense[-1][1].add_(grad, alpha=1 / self._world)
        label = f"the late gradients of {summarize([reducer.names[number] for number in numbers])}"
        self._submit(kind.device, lambda transport: transport.all_reduce(as_real(flat)), label, flat.nbytes)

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

        self._submit(values.device, exchange, label, keys.nbytes + values.nbytes)
        return everyone[0], everyone[1]

    def _submit(self, device: torch.device, job: Job, label: str, nbytes: int) -> None:
        self._reducer.channels[device].submit(job, label, self._index)
        self._jobs.append(job)
        self._index += 1
        self.nbytes += nbytes


def _add_rows(table: torch.Tensor, ids: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """In a fixed order, so that every rank gets the same bits. CUDA's index_add_ uses atomics."""
    return (
        table.index_put_((ids,), rows, accumulate=True) if table.is_cuda else table.index_add_(0, ids, rows)
    )
