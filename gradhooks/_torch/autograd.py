"""The autograd engine's and tensors' private names."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge

from gradhooks._torch.names import find, needs, private

Tensors = Sequence[torch.Tensor]


def _copy_each(targets: Tensors, sources: Tensors) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _zero_each(tensors: Tensors) -> None:
    for tensor in tensors:
        tensor.zero_()


def _multiply_each(tensors: Tensors, factor: torch.Tensor) -> None:
    for tensor in tensors:
        tensor.mul_(factor)


def _add_each(targets: Tensors, sources: Tensors) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.add_(source)


def _norm_each(tensors: Tensors, *, ord: float, dtype: torch.dtype | None = None) -> Tensors:
    return [torch.linalg.vector_norm(tensor, ord, dtype=dtype) for tensor in tensors]


def _max_each(tensors: Tensors) -> Tensors:
    return [tensor.max() for tensor in tensors]


def _concatenate(tensors: Tensors) -> torch.Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _split_like(flat: torch.Tensor, tensors: Tensors) -> list[torch.Tensor]:
    sizes = [tensor.numel() for tensor in tensors]
    parts = flat[: sum(sizes)].split(sizes)
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


foreach_copy: Callable[[Tensors, Tensors], object] = find("torch:foreach.copy_") or private(
    "torch:_foreach_copy_", _copy_each
)
foreach_zero: Callable[[Tensors], object] = find("torch:foreach.zero_") or private(
    "torch:_foreach_zero_", _zero_each
)
foreach_mul: Callable[[Tensors, torch.Tensor | float], object] = find("torch:foreach.mul_") or private(
    "torch:_foreach_mul_", _multiply_each
)
foreach_add: Callable[[Tensors, Tensors], object] = find("torch:foreach.add_") or private(
    "torch:_foreach_add_", _add_each
)
foreach_max: Callable[[Tensors], Tensors] = find("torch:foreach.max") or private(
    "torch:_foreach_max", _max_each
)
foreach_norm: Callable[..., Tensors] = find("torch:foreach.norm") or private(
    "torch:_foreach_norm", _norm_each
)
unflatten: Callable[[torch.Tensor, list[torch.Tensor]], list[torch.Tensor]] = private(
    "torch._utils:_unflatten_dense_tensors", _split_like
)
_queue_callback = find("torch.autograd.graph:queue_callback") or private(
    "torch.autograd:Variable._execution_engine.queue_callback"
)


@needs("torch._utils:_flatten_dense_tensors", otherwise=_concatenate)
def flatten(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The tensors' values one after another, in new memory. `unflatten` gives views of it in their shapes."""
    flat = torch._utils._flatten_dense_tensors(tensors)
    return flat.clone() if len(tensors) == 1 else flat


def walk(roots: Iterable[Node]) -> Iterator[Node]:
    """The nodes of an autograd graph, nearest first."""
    seen = set(roots)
    queue = deque(seen)
    while queue:
        node = queue.popleft()
        yield node
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                queue.append(child)


def queue_callback(callback: Callable[[], None]) -> None:
    """Run `callback` when the innermost running backward ends. It is dropped if that backward raises."""
    _queue_callback(callback)


@needs("torch._C:_current_autograd_node")
def current_node() -> Node | None:
    """The node being run. In an end callback, the node of an outer backward that started this one."""
    return torch._C._current_autograd_node()


@needs("torch._C:_current_graph_task_id")
def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@needs("torch._C:_will_engine_execute_node")
def will_accumulate(node: Node) -> bool:
    """Whether the innermost running backward will add to this leaf's `.grad`."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # the leaf is an input of autograd.grad
        return False


@needs("torch._C:_will_engine_execute_node")
def will_all_accumulate(nodes: Iterable[Any]) -> bool:
    """`will_accumulate` for many, with no Python call for each. False if one is None."""
    try:
        return all(map(torch._C._will_engine_execute_node, nodes))
    except RuntimeError:
        return False


@needs("torch._C:DisableTorchFunction")
def accumulator(parameter: torch.Tensor) -> Node:
    """The node that adds to this leaf's `.grad`. Finding it takes an op, which op hooks must not see."""
    with torch._C.DisableTorchFunction():
        return get_gradient_edge(parameter).node


without_subclasses = private("torch._C:DisableTorchFunctionSubclass")


@needs("torch._C:_functions.AccumulateGrad")
def is_accumulator(node: Node) -> bool:
    return isinstance(node, torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def is_reentrant_checkpoint(node: Node) -> bool:
    """torch's, DeepSpeed's and Megatron's all keep the function to recompute under this name."""
    return isinstance(node, BackwardCFunction) and hasattr(node, "run_function")


def node_hooks(node: Node) -> list[object]:
    """The Python hooks that run before and after this node. Only a handle leads to their tables."""
    hooks: list[object] = []
    for handle in (node.register_prehook(print), node.register_hook(print)):
        # A table that cannot be read may hold anything, so it counts as one hook of the user's.
        table: Any = handle.hooks_dict_ref() if hasattr(handle, "hooks_dict_ref") else {0: print}
        handle.remove()
        hooks += table.values()
    return hooks


@needs("torch:Tensor._post_accumulate_grad_hooks")
def post_accumulate_hooks(parameter: torch.Tensor) -> dict[int, Any]:
    """The live table of the tensor's post-accumulate hooks, which run in insertion order."""
    hooks = parameter._post_accumulate_grad_hooks
    return {} if hooks is None else hooks


@needs("torch:Tensor._backward_hooks", otherwise=lambda tensor: True)
def has_grad_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


@needs("torch._C:_storage_Use_Count", "torch:UntypedStorage._cdata")
def storage_owners(tensor: torch.Tensor) -> int:
    """How many tensors share this one's memory, plus a constant."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


@needs("torch:Tensor._version")
def version(tensor: torch.Tensor) -> int:
    """A counter that in-place operations raise."""
    return 0 if tensor.is_inference() else tensor._version


@needs("torch:Tensor._version")
def versions(parameters: Iterable[torch.Tensor]) -> int:
    """The sum of their counters, with no Python call for each."""
    return sum(map(attrgetter("_version"), parameters))


@needs("torch:Tensor._indices", "torch:Tensor._values")
def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A COO tensor's indices and values, coalesced or not."""
    return tensor._indices(), tensor._values()


@needs(
    *(
        f"torch._C:_functions.EmbeddingBackward0._saved_{name}"
        for name in ("sparse", "scale_grad_by_freq", "indices", "padding_idx")
    ),
    "torch._C:_functions.EmbeddingBackward0._raw_saved_indices",
    "torch._C:_autograd.SavedTensor.unpack_hook",
    otherwise=lambda node: False,
)
def is_plain_lookup(node: Any) -> bool:
    """Whether `node` is a lookup whose gradient is just its rows, and whose indices are at hand."""
    return (
        node.name() == "EmbeddingBackward0"
        and not node._saved_sparse
        and not node._saved_scale_grad_by_freq
        and node._raw_saved_indices.unpack_hook is None  # checkpointing lets a tensor be unpacked only once
    )


def lookup_indices(node: Any) -> tuple[torch.Tensor, int | None]:
    """The indices of an embedding lookup, and its padding index."""
    padding = node._saved_padding_idx  # "none" is -1, read as unsigned
    return node._saved_indices, padding if 0 <= padding < 1 << 63 else None


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The live tables of a module's own parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


@needs("torch:Tensor._use_count")
def is_shared(tensor: torch.Tensor) -> bool:
    """Whether a graph has saved this tensor, or another one shares its memory."""
    holders: int = tensor._use_count()  # type: ignore[attr-defined]
    return holders > 1 or has_alias(tensor)


def has_alias(tensor: torch.Tensor) -> bool:
    """Whether another tensor shares its memory."""
    return storage_owners(tensor) > _owners_of_a_lone_tensor()


@cache
def _owners_of_a_lone_tensor() -> int:
    return storage_owners(torch.empty(1, device="cpu"))


@needs("torch:Tensor._cdata")
def identity(tensor: torch.Tensor) -> int:
    """Changes under `torch.utils.swap_tensors`, which leaves the tensor's hooks with the other one."""
    return tensor._cdata


@needs("torch:Tensor._post_accumulate_grad_hooks")
def reattach_post_accumulate_hooks(parameter: torch.Tensor) -> None:
    parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks


@needs(
    "torch._C:_len_torch_dispatch_stack",
    "torch._C:_len_torch_function_stack",
    "torch._C:_are_functorch_transforms_active",
    "torch.autograd.forward_ad:_current_level",
    otherwise=lambda device_type: False,
)
def modes_are_plain(device_type: str) -> bool:
    """Whether nothing stands between a backward node and its kernels, or inspects what it returns."""
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.is_autocast_enabled(device_type)
        or torch.is_anomaly_enabled()
        or torch.is_grad_enabled()
    )
