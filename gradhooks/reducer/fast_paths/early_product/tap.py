"""A hook makes the table's product before the output layer's node runs, and the node leaves it out."""

import torch
from torch.autograd.graph import Node

from gradhooks._torch import autograd, products
from gradhooks._torch.capture import hidden_from_dynamo
from gradhooks.reducer.fast_paths.early_product.chunked import ChunkedAllReduce
from gradhooks.reducer.fast_paths.embedding import Grads, OwnHook, Table, is_watched, without


class ProductTap:
    """The two hooks on one product's node."""

    __slots__ = ("_chunks", "_edge", "_skip", "_table")

    def __init__(self, table: Table, chunks: ChunkedAllReduce, node: Node, edge: products.WeightEdge) -> None:
        self._table, self._chunks, self._edge = table, chunks, edge
        self._skip: products.SkipWeightGradient | None = None
        node.register_prehook(OwnHook(self._before))
        node.register_hook(OwnHook(self._after))

    @hidden_from_dynamo
    def _before(self, grads: Grads) -> None:
        table, node, grad, self._skip = self._table, autograd.current_node(), grads[0], None
        operands = products.operands(node) if grad is not None and table.may_write_slot() else None
        if grad is None or node is None or operands is None or self._is_watched(node, operands[1]):
            return
        source, weight = operands
        if not table.may_take(self._edge.accumulator, grad, source, weight):
            return
        self._multiply(*((source.t(), grad) if self._edge.transpose is None else (grad.t(), source)))
        self._skip = products.SkipWeightGradient(grad, source, weight)
        self._skip.start()

    def _multiply(self, left: torch.Tensor, right: torch.Tensor) -> None:
        slot, beta, alpha = self._table.open_slot()
        rows = self._chunks.rows
        with self._chunks.writing:
            self._table.show(slot[:rows].addmm_(left[:rows], right, beta=beta, alpha=alpha), alpha)
            self._table.took_dense_part()
            self._table.show(slot[rows:].addmm_(left[rows:], right, beta=beta, alpha=alpha), alpha)

    @hidden_from_dynamo
    def _after(self, grads: Grads, _: Grads) -> Grads | None:
        if self._skip is None:
            return None
        self._skip.stop()
        return without(grads, self._edge.position)

    def _is_watched(self, node: Node, weight: torch.Tensor) -> bool:
        """Whether something of the user's could see or change this part on its way to the parameter."""
        return (
            autograd.has_grad_hooks(weight)
            or weight.retains_grad
            or any(map(is_watched, filter(None, (node, self._edge.transpose))))
        )
