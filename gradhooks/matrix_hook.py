"""Compute a large matrix's gradient straight into its bucket.

Autograd would allocate the gradient of `input @ weight`, and the reduce hook would then copy it. Here a hook
on the product's node makes the same multiplication with the bucket as its output, before the node runs, and
the node leaves its own out. The graph is not changed, so whenever the hook stands back, as under
`autograd.grad` or `no_sync`, autograd does what it always does.
"""

from functools import partial

import torch
from torch.autograd.graph import Node

from gradhooks._torch import autograd, products
from gradhooks._torch.capture import never_compiled
from gradhooks.reduce_hook import Owner, ReduceHook

Grads = tuple[torch.Tensor | None, ...]
_SMALLEST_BYTES = 4 << 20  # a tap takes about as long as copying this much


def is_large_matrix(parameter: torch.Tensor, smallest_bytes: int = _SMALLEST_BYTES) -> bool:
    """Half precision is left out: adding parts one by one would round more often than autograd does."""
    return (
        parameter.dim() == 2
        and parameter.dtype in (torch.float32, torch.float64)
        and parameter.nbytes >= smallest_bytes
    )


class OwnHook(partial[Grads | None]):
    """Marks a node's hook as ours. Any other makes a tap stand back, since it may expect the gradient."""


class MatrixHook(ReduceHook):
    """The reduce hook of a large matrix, which can take parts of the gradient before autograd sums them."""

    __slots__ = ("multiplied",)

    def __init__(self, name: str, parameter: torch.Tensor, owner: Owner) -> None:
        super().__init__(name, parameter, owner)
        self.multiplied = False  # some forward has used it in a product that could be tapped

    def may_take(self, accumulator: Node) -> bool:
        """Only if the part is bound for `.grad`, needs no history, and no user's hook expects the whole."""
        return (
            not torch.is_grad_enabled()
            and not autograd.has_grad_hooks(self.parameter)
            and list(autograd.post_accumulate_hooks(self.parameter).values()) == [self]
            and autograd.will_accumulate(accumulator)
            and (self.owner.clock is not None or self.owner.begin())
            and not self.owner.stale
        )

    def has_room(self) -> bool:
        """Whether a dense part can still go into the bucket."""
        return not self.bucket.sealed and self.bucket.split != "rows"

    def took_dense_part(self) -> None:
        """Autograd still delivers its empty sum, and that counts as the arrival."""


class ProductTap:
    """The two hooks on one product's node."""

    __slots__ = ("_edge", "_hook", "_skip")

    def __init__(self, hook: MatrixHook, node: Node, edge: products.WeightEdge) -> None:
        self._hook, self._edge = hook, edge
        self._skip: products.SkipWeightGradient | None = None
        node.register_prehook(OwnHook(self._before))
        node.register_hook(OwnHook(self._after))

    @never_compiled
    def _before(self, grads: Grads) -> None:
        hook, node, grad, self._skip = self._hook, autograd.current_node(), grads[0], None
        if grad is None or node is None or not hook.may_take(self._edge.accumulator) or not hook.has_room():
            return
        operands = products.operands(node)
        if operands is None or self._is_watched(node, operands[1]):
            return
        source, weight = operands
        if not all(_can_multiply_into(hook.bucket.dtype, tensor) for tensor in (grad, source, weight)):
            return
        left, right = (source.t(), grad) if self._edge.transpose is None else (grad.t(), source)
        hook.bucket.fill(hook.batch)  # whatever earlier passes left in .grad
        hook.bucket.add_product(hook, left, right, hook.took_dense_part)
        self._skip = products.SkipWeightGradient(weight)
        self._skip.start()

    def _after(self, grads: Grads, _: Grads) -> Grads | None:
        if self._skip is None:
            return None
        self._skip.stop()
        return without(grads, self._edge.position)

    def _is_watched(self, node: Node, weight: torch.Tensor) -> bool:
        """Whether something of the user's could see or change this part on its way to the parameter."""
        nodes = filter(None, (node, self._edge.transpose))
        return (
            not products.dispatch_is_plain()
            or autograd.has_grad_hooks(weight)
            or weight.retains_grad
            or not all(isinstance(hook, OwnHook) for each in nodes for hook in products.node_hooks(each))
        )


def without(grads: Grads, position: int) -> Grads:
    return (*grads[:position], None, *grads[position + 1 :])


def _can_multiply_into(dtype: torch.dtype, tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain and tensor.layout == torch.strided and tensor.dtype == dtype
