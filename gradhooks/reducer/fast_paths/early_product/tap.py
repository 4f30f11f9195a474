"""A hook makes the table's product before the output layer's node runs, and the node leaves it out."""

import torch
from torch.autograd.graph import Node

from gradhooks._torch import autograd, products
from gradhooks._torch.capture import never_compiled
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

    @never_compiled
    def _before(self, grads: Grads) -> None:
        table, node, grad, self._skip = self._table, autograd.current_node(), grads[0], None
        if grad is None or node is None or not (table.may_take(self._edge.accumulator) and table.has_room()):
            return
        operands = products.operands(node)
        if operands is None or self._is_watched(node, operands[1]):
            return
        source, weight = operands
        if not all(_can_multiply_into(table.parameter.dtype, tensor) for tensor in (grad, source, weight)):
            return
        self._multiply(*((source.t(), grad) if self._edge.transpose is None else (grad.t(), source)))
        self._skip = products.SkipWeightGradient(weight)
        self._skip.start()

    def _multiply(self, left: torch.Tensor, right: torch.Tensor) -> None:
        slot, beta, alpha = self._table.open_slot()
        rows = self._chunks.rows
        with self._chunks.writing:
            slot[:rows].addmm_(left[:rows], right, beta=beta, alpha=alpha)
            self._table.took_dense_part()
            slot[rows:].addmm_(left[rows:], right, beta=beta, alpha=alpha)

    def _after(self, grads: Grads, _: Grads) -> Grads | None:
        if self._skip is None:
            return None
        self._skip.stop()
        return without(grads, self._edge.position)

    def _is_watched(self, node: Node, weight: torch.Tensor) -> bool:
        """Whether something of the user's could see or change this part on its way to the parameter."""
        return (
            not products.dispatch_is_plain()
            or autograd.has_grad_hooks(weight)
            or weight.retains_grad
            or any(map(is_watched, filter(None, (node, self._edge.transpose))))
        )


def _can_multiply_into(dtype: torch.dtype, tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain and tensor.layout == torch.strided and tensor.dtype == dtype
