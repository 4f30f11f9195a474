"""Send a large embedding's gradient in parts, exactly.

A lookup's gradient is a few rows, and is ready last. If the table is tied to an output layer, that layer adds
a dense part, ready first. Autograd would sum the two and deliver them at the very end. Hooks on the nodes
that produce them take each part as it appears, and pass nothing on. The graph itself is not changed, so
whenever a part is left alone, as under `autograd.grad` or `no_sync`, autograd does what it always does.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import Node

from gradhooks._torch import autograd
from gradhooks.backward_end import walk
from gradhooks.reduce_hook import Owner, ReduceHook
from gradhooks.transport.lane import Stamp

_SMALLEST_BYTES = 1 << 20
_Grads = tuple[torch.Tensor | None, ...]


def is_large_table(module: torch.nn.Module) -> bool:
    """Half precision is left out: adding rows one by one would round more often than autograd does."""
    if not isinstance(module, torch.nn.Embedding) or module.sparse:
        return False
    weight = autograd.module_tables(module)[0].get("weight")
    return (
        weight is not None
        and weight.dtype in (torch.float32, torch.float64)
        and weight.nbytes >= _SMALLEST_BYTES
    )


class EmbeddingHook(ReduceHook):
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
        if self.filled and parameter.grad is None:
            return  # autograd's empty sum of the parts that were taken
        dense = parameter.grad is not None
        super().__call__(parameter)
        if dense and self.owner.clock is not None:
            self.missed = True

    def on_lookup(self, accumulator: Node, grads: _Grads) -> _Grads | None:
        grad = grads[0]
        if grad is None or not self._may_take(accumulator):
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

    def on_dense_part(self, position: int, accumulator: Node, grads: _Grads, _: _Grads) -> _Grads | None:
        grad = grads[position]
        if grad is None or grad.is_sparse or not self._may_take(accumulator):
            return None
        self.dense_at = self.owner.clock()  # type: ignore[misc]
        if self.bucket.split != "tied" or self.bucket.sealed:
            return None
        self.bucket.fill(self.batch)  # whatever earlier passes left in .grad
        self.bucket.add(self, grad)
        super().__call__(self.parameter)
        return (*grads[:position], None, *grads[position + 1 :])

    def _may_take(self, accumulator: Node) -> bool:
        """Only if the part is bound for `.grad`, needs no history, and no user's hook expects the whole."""
        return (
            not torch.is_grad_enabled()
            and not autograd.has_grad_hooks(self.parameter)
            and list(autograd.post_accumulate_hooks(self.parameter).values()) == [self]
            and autograd.will_accumulate(accumulator)
            and (self.owner.clock is not None or self.owner.begin())
            and not self.owner.stale
        )


def tap(hooks: Sequence[EmbeddingHook], roots: Iterable[Node]) -> None:
    """Hook the nodes of one forward's graph that feed these tables."""
    tables = {autograd.accumulator(hook.parameter): hook for hook in hooks if hook.parameter.requires_grad}
    node: Any
    for node in walk(roots):
        for position, (child, _) in enumerate(node.next_functions):
            if child in tables:
                if autograd.is_plain_lookup(node):
                    node.register_prehook(partial(tables[child].on_lookup, child))
                else:
                    node.register_hook(partial(tables[child].on_dense_part, position, child))
