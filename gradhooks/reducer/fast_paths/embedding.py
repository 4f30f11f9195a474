"""Send a large embedding's gradient in parts, exactly.

A lookup's gradient is a few rows, and is ready last. If the table is tied to an output layer, that layer adds
a dense part, ready first. Autograd would sum the two and deliver them at the very end. Hooks on the nodes
that produce them take each part as it appears, and pass nothing on. The graph itself is not changed, so
whenever a part is left alone, as under `autograd.grad` or `no_sync`, autograd does what it always does.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch.autograd.graph import Node

from gradhooks._torch import autograd, dtensor
from gradhooks._torch.capture import hidden_from_dynamo
from gradhooks.buckets.layout import Bucket, Kind, gradient_form
from gradhooks.buckets.packing import Packer
from gradhooks.comm.stream import Stamp
from gradhooks.reducer.readiness import Readiness
from gradhooks.strategies.cost import SMALLEST_TABLE_BYTES

Grads = tuple[torch.Tensor | None, ...]


class OwnHook(partial[Grads | None]):
    """Marks a node's hook as ours. Any other may expect the gradient, so a fast path falls back."""


def is_watched(node: Node) -> bool:
    return not all(isinstance(hook, OwnHook) for hook in autograd.node_hooks(node))


def _is_plain(tensor: torch.Tensor, kind: Kind) -> bool:
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
    return (
        ordinary
        and tensor.numel() > 0
        and tensor.layout == torch.strided
        and (tensor.dtype, tensor.device) == kind
    )


def without(grads: Grads, position: int) -> Grads:
    return (*grads[:position], None, *grads[position + 1 :])


def is_large_table(module: torch.nn.Module) -> bool:
    """Half precision is left out: adding parts one by one would round more often than autograd does."""
    if not isinstance(module, torch.nn.Embedding) or module.sparse:
        return False
    weight = autograd.module_tables(module)[0].get("weight")
    if (
        weight is None
        or dtensor.is_dtensor(weight)
        or weight.dim() != 2
        or weight.nbytes < SMALLEST_TABLE_BYTES
    ):
        return False
    own_dtype = not weight.requires_grad or weight.grad_dtype == weight.dtype
    return own_dtype and weight.dtype in (torch.float32, torch.float64)


class Table:
    """One large embedding. Until a plan splits it, its hooks only observe."""

    def __init__(self, number: int, parameter: torch.Tensor, world: int, readiness: Readiness) -> None:
        self.number, self.parameter, self._readiness = number, parameter, readiness
        self._bucket: Bucket | None = None  # its own, while it is split
        self._world, self._is_tied = world, False
        self.start(None, None)

    @property
    def split(self) -> str | None:
        return self._bucket.plan.split if self._bucket else None

    @property
    def _most_rows(self) -> int:
        """Gathering a table's worth of rows from all ranks moves half the bytes that reducing the table does.

        A tied table may gather twice that: its dense part then leaves early, and DDP holds it twice too.
        """
        return (1 + (self._is_tied or self.split == "tied")) * len(self.parameter) // self._world

    def use(self, bucket: Bucket | None) -> None:
        self._bucket = bucket

    def start(self, packer: Packer | None, clock: Callable[[], Stamp] | None) -> None:
        """At the start of a pass, and with no packer at its end."""
        self._packer, self._clock = packer, clock
        self._ids: list[torch.Tensor] = []
        self._rows: list[torch.Tensor] = []
        self._row_count = 0  # rows that lookups touched in this pass, taken or not
        self._took_dense = False
        self.dense_at: Stamp = None

    def tap(self, node: Node, position: int, accumulator: Node) -> None:
        """Hook a node that feeds this table."""
        if autograd.is_plain_lookup(node):
            node.register_prehook(OwnHook(self._on_lookup, accumulator))
        else:
            node.register_hook(OwnHook(self._on_dense_part, position, accumulator))

    # During backward.

    def may_take(self, accumulator: Node, *parts: torch.Tensor) -> bool:
        """Only in the one state that is known to be safe.

        That is: autograd would do no more than add these plain tensors' part to `.grad`, the table is as it
        was planned, and nothing of the user's could see the part on its way.
        """
        table, packer = self.parameter, self._packer
        if packer is None or not autograd.modes_are_plain(table.device.type) or not table.requires_grad:
            return False
        form = packer.buffer.layout.forms[self.number]
        return (
            type(table) is torch.nn.Parameter
            and gradient_form(table) == form
            and all(_is_plain(tensor, form.kind) for tensor in (table, *parts))
            and not autograd.has_grad_hooks(table)
            and len(autograd.post_accumulate_hooks(table)) == 1
            and autograd.will_accumulate(accumulator)
            and not is_watched(accumulator)
        )

    def has_room(self) -> bool:
        """Whether a dense part can still go into its bucket."""
        packer, bucket = self._packer, self._bucket
        return (
            packer is not None
            and bucket is not None
            and self.split == "tied"
            and packer.is_open(bucket.batches[0])
        )

    def may_write_slot(self) -> bool:
        """Whether a dense part can be computed straight into its bucket, which a compact one cannot take."""
        has_slot = self._packer is not None and self._packer.has_slots
        return has_slot and self.has_room() and self._bucket is not None and not self._bucket.plan.compact

    def open_slot(self) -> tuple[torch.Tensor, int, float]:
        """To write a dense part directly: the slot, and the factors for its contents and for the part."""
        assert self._packer is not None and self._bucket is not None
        packer = self._packer
        packer.add_gradient(self._bucket.batches[0])  # whatever earlier passes left in .grad
        return packer.buffer.views[self.number], int(not packer.begin(self.number)), packer.scale

    def show(self, part: torch.Tensor, scale: float = 1.0) -> None:
        assert self._packer is not None
        self._packer.show(self.number, part, scale)

    def took_dense_part(self) -> None:
        self.dense_at, self._took_dense = self._clock and self._clock(), True
        self._readiness.arrive_early(self.number)

    @hidden_from_dynamo
    def _on_lookup(self, accumulator: Node, grads: Grads) -> Grads | None:
        grad, node, width = grads[0], autograd.current_node(), self.parameter.shape[1]
        if grad is None or node is None or not self.may_take(accumulator, grad) or is_watched(node):
            return None
        self._row_count += grad.numel() // width
        if not self.split or self._row_count > self._most_rows:
            return None
        ids, padding = autograd.lookup_indices(node)
        ids, rows = ids.reshape(-1).to(torch.int64, copy=True), grad.reshape(-1, width)
        if padding is None:
            rows = rows.clone()
        else:
            rows, ids = rows.masked_fill((ids == padding).unsqueeze(1), 0), self._spread(ids, ids == padding)
        self._ids.append(ids)
        self._rows.append(rows)
        self.show(rows)
        return (None,)

    @hidden_from_dynamo
    def _on_dense_part(self, position: int, accumulator: Node, grads: Grads, _: Grads) -> Grads | None:
        grad, node = grads[position], autograd.current_node()
        if grad is None or node is None or not self.may_take(accumulator, grad) or is_watched(node):
            return None
        assert self._packer is not None
        self._is_tied = True
        if self._bucket is None or not self.has_room():
            self._packer.sample(self.number, grad)
            self.dense_at = self._clock and self._clock()
            if self.split == "tied":  # too late for its bucket, which will wait for it next time
                self._readiness.arrive_early(self.number)
            return None
        self._packer.add_gradient(self._bucket.batches[0])  # whatever earlier passes left in .grad
        self._packer.add_part(self._bucket.batches[0], grad)
        self.took_dense_part()
        self._packer.inspector.catch_up()
        return without(grads, position)

    # After backward.

    def rows_taken(self) -> int:
        return sum(map(len, self._ids))

    def row_bytes(self) -> int | None:
        """Of the rows that this pass touched, if there were some, and few enough to send."""
        each = self.parameter.shape[1] * self.parameter.element_size() + 8
        return self._row_count * each if 0 < self._row_count <= self._most_rows else None

    def was_missed(self) -> bool:
        """Whether a part came the ordinary way, late and dense, though the table is split."""
        if not self.split or self._packer is None:
            return False
        came_whole = self.split == "tied" and not self._took_dense and self.number not in self._packer.absent
        return self.parameter.grad is not None or came_whole

    def rows_to_send(self, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """This rank's ids and rows, padded with zero rows to `count`."""
        assert self._packer is not None
        table, missing = self.parameter, count - self.rows_taken()
        self._packer.stream(table.device).before_reading(self._ids + self._rows)
        ids, rows = self._ids, self._rows
        if missing:
            ids = [*ids, torch.arange(missing, device=table.device)]
            rows = [*rows, table.new_zeros(missing, table.shape[1])]
        return (ids[0], rows[0]) if len(ids) == 1 else (torch.cat(ids), torch.cat(rows))

    def _spread(self, ids: torch.Tensor, empty: torch.Tensor) -> torch.Tensor:
        """Zero rows go to different ids, since CUDA adds the rows of one id in turn."""
        return torch.where(empty, torch.arange(len(ids), device=ids.device), ids)
