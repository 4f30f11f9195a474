"""Send a large embedding's gradient in parts, exactly.

A lookup's gradient is a few rows, and is ready last. If the table is tied to an output layer, that layer adds
a dense part, ready first. Autograd would sum the two and deliver them at the very end. Hooks on the nodes
that produce them take each part as it appears, and pass nothing on. The graph itself is not changed, so
whenever a part is left alone, as under `autograd.grad` or `no_sync`, autograd does what it always does.
"""

import torch
from torch.autograd.graph import Node

from gradhooks._torch import autograd
from gradhooks.matrix_hook import Grads, MatrixHook, is_large_matrix, without
from gradhooks.plan import SPLIT_FROM_BYTES
from gradhooks.reduce_hook import Owner
from gradhooks.transport.lane import Stamp


def is_large_table(module: torch.nn.Module) -> bool:
    if not isinstance(module, torch.nn.Embedding) or module.sparse:
        return False
    weight = autograd.module_tables(module)[0].get("weight")
    return weight is not None and is_large_matrix(weight, SPLIT_FROM_BYTES)


class EmbeddingHook(MatrixHook):
    """The reduce hook of a large table. Until its bucket is marked as split, it only observes."""

    __slots__ = ("dense_at", "ids", "missed", "most_rows", "row_count", "rows")

    def __init__(self, name: str, parameter: torch.Tensor, owner: Owner, world: int) -> None:
        super().__init__(name, parameter, owner)
        # Gathering this many rows from each rank moves half the bytes that reducing the table does.
        self.most_rows = len(parameter) // world
        self.clear()

    def clear(self) -> None:
        self.ids: list[torch.Tensor] = []
        self.rows: list[torch.Tensor] = []
        self.row_count = 0  # rows that lookups touched in this pass, taken or not
        self.dense_at: Stamp = None
        self.missed = False  # a part came the ordinary way, late and dense

    def __call__(self, parameter: torch.Tensor) -> None:
        if self.filled and self.bucket.split and parameter.grad is None:
            return  # autograd's empty sum of the parts that were taken
        dense = parameter.grad is not None
        super().__call__(parameter)
        if dense and self.owner.clock is not None:
            self.missed = True

    def on_lookup(self, accumulator: Node, grads: Grads) -> Grads | None:
        grad = grads[0]
        if grad is None or not self.may_take(accumulator):
            return None
        self.row_count += grad.numel() // self.parameter.shape[1]
        if not self.bucket.split or self.row_count > self.most_rows:
            return None
        ids, padding = autograd.lookup_indices(autograd.current_node())
        ids, rows = ids.reshape(-1).to(torch.int64, copy=True), grad.reshape(-1, self.parameter.shape[1])
        rows = rows.clone() if padding is None else rows.masked_fill((ids == padding).unsqueeze(1), 0)
        self.ids.append(ids)
        self.rows.append(rows)
        return (None,)

    def on_dense_part(self, position: int, accumulator: Node, grads: Grads, _: Grads) -> Grads | None:
        grad = grads[position]
        if grad is None or grad.is_sparse or not self.may_take(accumulator):
            return None
        if self.bucket.split != "tied" or self.bucket.sealed:
            self.dense_at = self.owner.clock()  # type: ignore[misc]
            return None
        self.bucket.fill(self.batch)  # whatever earlier passes left in .grad
        self.bucket.add(self, grad)
        self.took_dense_part()
        return without(grads, position)

    def took_dense_part(self) -> None:
        self.dense_at = self.owner.clock()  # type: ignore[misc]
        if self.bucket.split:
            super().__call__(self.parameter)
