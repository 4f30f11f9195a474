"""After a forward, hook the nodes of its graph that produce parts of the large gradients."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch.autograd.graph import Node

from gradhooks._torch import autograd, products
from gradhooks.backward_end import walk
from gradhooks.embedding_hook import EmbeddingHook
from gradhooks.matrix_hook import MatrixHook, OwnHook, ProductTap


def tap(matrices: Sequence[MatrixHook], tables: Sequence[EmbeddingHook], roots: Iterable[Node]) -> None:
    """Tap the products with these matrices, and whatever feeds these tables.

    A table needs the whole graph. Otherwise the search ends once each matrix has been met, and any further
    product with it takes the ordinary way.
    """
    by_id = {id(hook.parameter): hook for hook in matrices if hook.parameter.requires_grad}
    unmet = set(by_id)
    fed = {autograd.accumulator(hook.parameter): hook for hook in tables if hook.parameter.requires_grad}
    for node in walk(roots):
        if not unmet and not fed:
            return
        edge = products.weight_edge(node)
        if edge is not None and (hook := by_id.get(id(edge.leaf))):
            ProductTap(hook, node, edge)
            hook.multiplied = True
            unmet.discard(id(hook.parameter))
        if fed:
            _tap_tables(node, fed)


def _tap_tables(node: Any, fed: dict[Node, EmbeddingHook]) -> None:
    for position, (child, _) in enumerate(node.next_functions):
        if child in fed:
            if autograd.is_plain_lookup(node):
                node.register_prehook(OwnHook(fed[child].on_lookup, child))
            else:
                node.register_hook(OwnHook(fed[child].on_dense_part, position, child))
