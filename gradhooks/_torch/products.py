"""The backward nodes of `input @ weight`, and how to make one leave out the weight's gradient."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import Node

from gradhooks._torch.names import find, needs

_MODE = "torch.utils._python_dispatch:TorchDispatchMode"
TorchDispatchMode: Any = find(_MODE) or object

# For each kind of node: the position of the weight among its outputs, and its name for the input.
_KINDS = {"MmBackward0": (1, "self"), "AddmmBackward0": (2, "mat1")}
_MM = torch.ops.aten.mm.default


@dataclass(frozen=True, slots=True)
class WeightEdge:
    """The way from a product's node to the leaf that is its right operand."""

    position: int
    transpose: Node | None
    accumulator: Any

    @property
    def leaf(self) -> torch.Tensor:
        return self.accumulator.variable


# With no edge, nothing else in this file is called.
@needs(
    _MODE,
    "torch._C:_len_torch_dispatch_stack",
    "torch._C:_push_on_torch_dispatch_stack",
    "torch._C:_pop_torch_dispatch_stack",
    "torch._C:_functions.AddmmBackward0._saved_alpha",
    *(
        f"torch._C:_functions.{kind}.{prefix}_{operand}"
        for kind, (_, source) in _KINDS.items()
        for operand in (source, "mat2")
        for prefix in ("_saved", "_raw_saved")
    ),
    otherwise=lambda node: None,
)
def weight_edge(node: Node) -> WeightEdge | None:
    """None unless `node` multiplies by a leaf or its transpose, as `F.linear`, `matmul` and `addmm` do."""
    kind = _KINDS.get(type(node).__name__)
    if kind is None:
        return None
    transpose, child = None, node.next_functions[kind[0]][0]
    if child is not None and type(child).__name__ == "TBackward0":
        transpose, child = child, child.next_functions[0][0]
    return WeightEdge(kind[0], transpose, child) if hasattr(child, "variable") else None


def operands(node: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The input and the weight of a running node, if both are at hand and the product was not scaled."""
    name = _KINDS[type(node).__name__][1]
    saved = getattr(node, f"_raw_saved_{name}"), node._raw_saved_mat2
    # Checkpointing lets a tensor be unpacked only once. A torch that does not show such hooks may have them.
    hooked = any(getattr(tensor, "unpack_hook", True) is not None for tensor in saved)
    if hooked or getattr(node, "_saved_alpha", 1) != 1:
        return None
    weight = node._saved_mat2  # not saved if the input needs no gradient
    return None if weight is None else (getattr(node, f"_saved_{name}"), weight)


class SkipWeightGradient(TorchDispatchMode):
    """Between `start` and `stop`, the product of `grad` and `source` is not computed, and any other is.

    The engine restores the thread's modes after each node, so a node that raises leaves nothing behind.
    """

    def __init__(self, grad: torch.Tensor, source: torch.Tensor, weight: torch.Tensor) -> None:
        addresses = {grad.data_ptr(), source.data_ptr()}
        self._addresses = None if weight.data_ptr() in addresses else addresses

    def start(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)  # `with` would also set flags that no one restores

    def stop(self) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _MM and self._addresses == {args[0].data_ptr(), args[1].data_ptr()}:
            return args[0].new_zeros(()).expand(args[0].shape[0], args[1].shape[1])
        return func(*args, **(kwargs or {}))
