"""What op hooks need to know about autograd's nodes."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import Node

from gradhooks._torch.autograd import queue_callback
from gradhooks._torch.names import needs


@needs("torch.autograd:_get_sequence_nr")
def next_number() -> int:
    """The number of the next node that this thread makes. Nodes that accumulate into leaves have none."""
    return torch.autograd._get_sequence_nr()


@needs("torch._C:_functions.AccumulateGrad._sequence_nr")
def number(node: Node) -> int:
    return node._sequence_nr()


@needs("torch._C:_current_autograd_node")
def running_node() -> Node:
    """The node whose hook is running."""
    return torch._C._current_autograd_node()


@needs("torch._C:_current_graph_task_id")
def running_backward() -> int:
    """An id of the innermost backward pass on this thread, or -1."""
    return torch._C._current_graph_task_id()


@needs("torch._C:_will_engine_execute_node")
def will_run(node: Node) -> bool:
    """Whether the running backward pass reaches `node`."""
    return torch._C._will_engine_execute_node(node)


def after_backward(callback: Callable[[], None]) -> None:
    queue_callback(callback)


@needs("torch:Tensor._base")
def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that `tensor` is a view of."""
    return tensor._base


@needs("torch._C:_is_fwd_grad_enabled")
def inside_custom_function() -> bool:
    """Whether this is an `autograd.Function`'s forward, which unlike `no_grad` turns forward AD off too."""
    return not (
        torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


@needs("torch._C:_autograd._top_saved_tensors_default_hooks")
def inside_checkpoint() -> bool:
    """Whether this is the first forward of a non-reentrant `torch.utils.checkpoint`."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__qualname__", "").startswith("_checkpoint_hook.")
