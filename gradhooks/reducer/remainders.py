"""Reduce what did not travel in a bucket: late and sparse gradients, and the touched rows of an embedding."""

from collections.abc import Callable, Mapping, Sequence

import torch

from gradhooks._torch.autograd import sparse_parts
from gradhooks.bucket import Slot, as_real, gradient_dtype
from gradhooks.embedding_hook import EmbeddingHook
from gradhooks.plan import summarize
from gradhooks.transport.base import Transport
from gradhooks.transport.lane import Route

Form = list[int] | None
"""How a rank holds a remainder: None for none, [] for dense, or a sparse one's [entries, dimensions]."""


def form_of(grad: torch.Tensor) -> Form:
    return [sparse_parts(grad)[0].shape[1], grad.sparse_dim()] if grad.is_sparse else []


class Remainders:
    """Every rank calls `send_*` with the same arguments. Results are there once the lanes are joined."""

    def __init__(self, routes: Mapping[torch.device, Route], world: int, first_turn: int) -> None:
        self._routes, self._world, self._turn = routes, world, first_turn
        self.nbytes = 0
        self._dense: list[tuple[Slot, torch.Tensor]] = []
        self._sparse: list[tuple[Slot, _Gathered]] = []
        self._rows: list[tuple[Slot, _Gathered]] = []

    def send_gradients(self, forms: dict[Slot, list[Form]]) -> None:
        """A gradient stays sparse if it is on every rank that has one, and with the same dimensions."""
        dense: dict[tuple[torch.dtype, torch.device], list[Slot]] = {}
        for slot, by_rank in forms.items():
            dimensions = {form[1] if form else 0 for form in by_rank if form is not None}
            if len(dimensions) == 1 and 0 not in dimensions:
                self._send_sparse(slot, [form[0] if form else 0 for form in by_rank], dimensions.pop())
            else:
                dense.setdefault((gradient_dtype(slot.parameter), slot.parameter.device), []).append(slot)
        for (dtype, device), slots in dense.items():
            self._send_dense(slots, dtype, device)

    def send_rows(self, hook: EmbeddingHook, counts: Sequence[int]) -> None:
        table = hook.parameter
        self._routes[table.device].lane.before_fill(hook.ids + hook.rows)
        ids = _joined(hook.ids) if hook.ids else table.new_empty(0, dtype=torch.int64)
        rows = _joined(hook.rows) if hook.rows else table.new_empty(0, table.shape[1])
        self._rows.append((hook, self._gather(f"the rows of {hook.name}", ids, rows, counts)))

    def results(self, base: Callable[[Slot, bool], torch.Tensor | None]) -> dict[Slot, torch.Tensor]:
        """Each slot's whole gradient. `base(slot, dense)` gives the tensor to add to, if any."""
        whole: dict[Slot, torch.Tensor] = {}
        for slot, part in self._dense:
            target = base(slot, True)
            whole[slot] = part if target is None else target.add_(part)
        for slot, gathered in self._rows:
            target = whole[slot] if slot in whole else base(slot, True)
            assert target is not None
            whole[slot] = _add_rows(target, *gathered.entries())
        for slot, gathered in self._sparse:
            indices, values = gathered.entries()
            part = torch.sparse_coo_tensor(
                indices.T, values, slot.parameter.shape, check_invariants=False
            ).coalesce()
            target = whole[slot] if slot in whole else base(slot, False)
            whole[slot] = part if target is None else target.add_(part)
        return whole

    def _send_dense(self, slots: Sequence[Slot], dtype: torch.dtype, device: torch.device) -> None:
        route = self._routes[device]
        sizes = [slot.parameter.numel() for slot in slots]
        flat = torch.zeros(sum(sizes), dtype=dtype, device=device)
        for slot, part in zip(slots, flat.split(sizes), strict=True):
            self._dense.append((slot, part.view(slot.parameter.shape)))
            if (grad := slot.remove_gradient()) is not None:
                route.lane.before_fill((grad,))
                self._dense[-1][1].add_(grad, alpha=1 / self._world)
        label = f"the late gradients of {summarize([slot.name for slot in slots])}"
        self._submit(route, lambda transport: transport.all_reduce(as_real(flat)), label, flat.nbytes)

    def _send_sparse(self, slot: Slot, counts: Sequence[int], dimensions: int) -> None:
        parameter, grad = slot.parameter, slot.remove_gradient()
        if grad is None:
            indices = parameter.new_empty(dimensions, 0, dtype=torch.int64)
            values = parameter.new_empty(0, *parameter.shape[dimensions:], dtype=gradient_dtype(parameter))
        else:
            indices, values = sparse_parts(grad)
        self._routes[parameter.device].lane.before_fill((indices, values))
        self._sparse.append(
            (slot, self._gather(f"the sparse gradient of {slot.name}", indices.T, values, counts))
        )

    def _gather(
        self, label: str, keys: torch.Tensor, values: torch.Tensor, counts: Sequence[int]
    ) -> "_Gathered":
        # Never scaled in place: a sparse gradient's values may be another's too.
        mine = [_padded(keys, max(counts)), _padded(values / self._world, max(counts))]
        gathered = _Gathered(counts, [part.new_empty(self._world, *part.shape) for part in mine], mine)
        self._submit(self._routes[values.device], gathered.exchange, label, mine[0].nbytes + mine[1].nbytes)
        return gathered

    def _submit(self, route: Route, job: Callable[[Transport], None], label: str, nbytes: int) -> None:
        route.submit(job, label, self._turn)
        self._turn += 1
        self.nbytes += nbytes


class _Gathered:
    """Every rank's keys and values, padded to the longest."""

    def __init__(self, counts: Sequence[int], everyone: list[torch.Tensor], mine: list[torch.Tensor]) -> None:
        self._counts, self._everyone, self._mine = counts, everyone, mine

    def exchange(self, transport: Transport) -> None:
        for out, part in zip(self._everyone, self._mine, strict=True):
            transport.all_gather(out, part)

    def entries(self) -> list[torch.Tensor]:
        if len(set(self._counts)) == 1:
            return [out.flatten(0, 1) for out in self._everyone]
        return [torch.cat([out[rank, :n] for rank, n in enumerate(self._counts)]) for out in self._everyone]


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _padded(tensor: torch.Tensor, length: int) -> torch.Tensor:
    if len(tensor) == length:
        return tensor.contiguous()
    return torch.cat([tensor, tensor.new_zeros(length - len(tensor), *tensor.shape[1:])])


def _add_rows(table: torch.Tensor, ids: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """In a fixed order, so that every rank gets the same bits. CUDA's index_add_ uses atomics."""
    return (
        table.index_put_((ids,), rows, accumulate=True) if table.is_cuda else table.index_add_(0, ids, rows)
    )
