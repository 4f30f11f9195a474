"""The inside of `Optimizer.step`, and what Dynamo knows of a parameter."""

import sys
from collections.abc import Callable
from inspect import unwrap
from types import FunctionType
from typing import Any

import torch

from gradhooks._torch.names import find, lacking, needs
from gradhooks._torch.patches import Decorator, Patch

_HOOKED = "Optimizer.profile_hook_step.<locals>.wrapper"


def decorate_step(changes: Patch, kind: type, decorator: Decorator) -> None:
    """Put `decorator` around the body of this class's `step`, once. A step's pre-hook may call this.

    torch wraps the body in a function that runs the step hooks, and the body is swapped inside that. So hooks
    see the optimizer as the user made it, and schedulers, which keep the function, are covered.
    """
    steps = [unwrap(vars(each)["step"], stop=_runs_hooks) for each in kind.__mro__ if "step" in vars(each)]
    hooked = [step for step in steps if _runs_hooks(step)]
    if not hooked:
        raise lacking("torch.optim:Optimizer.profile_hook_step")
    for step in hooked:
        cell = step.__closure__[step.__code__.co_freevars.index("func")]
        changes.wrap(cell, "cell_contents", decorator)


def _runs_hooks(step: object) -> bool:
    return type(step) is FunctionType and step.__code__.co_qualname == _HOOKED


def was_compiled(parameter: torch.Tensor) -> bool:
    """Dynamo marks each parameter that a graph of its own reads."""
    return "_dynamo_static_input_type" in vars(parameter)


def before_compiling(callback: Callable[[object], None]) -> None:
    """Have Dynamo call this before it traces a frame. `torch.compiler.reset()` makes it forget that."""
    import torch._dynamo

    handler = torch._dynamo.callback_handler
    if callback not in handler.start_callbacks:
        handler.register_start_callback(callback)


def no_longer_before_compiling(callback: Callable[[object], None]) -> None:
    dynamo = sys.modules.get("torch._dynamo")
    if dynamo is not None and callback in dynamo.callback_handler.start_callbacks:
        dynamo.callback_handler.remove_start_callback(callback)


@needs("torch:Tensor._use_count", otherwise=lambda parameter: True)
def is_held_in_cpp(parameter: torch.Tensor) -> bool:
    """By more than its AccumulateGrad node, such as a graph that has saved it, or a ScriptModule."""
    holders: int = parameter._use_count()  # type: ignore[attr-defined]
    return holders > 2


@needs("torch._C:_construct_storage_from_data_pointer")
def borrowed_view(tensor: torch.Tensor) -> torch.Tensor:
    """A view that does not keep the memory alive, or count as an alias. The caller watches the address."""
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


swapped_out: dict[int, torch.Tensor] = {}
"""By a parameter's id: the object that has its contents, while a stand-in without memory has their place."""
BOOKKEEPING = "_version", "_cdata"
"""A tensor's private attributes that gradhooks reads, and that must be those of the real contents."""


def decorate_state_making(changes: Patch, decorator: Decorator) -> None:
    """Of the function in torch.distributed.checkpoint that assigns zeros to `.grad`, and steps on them."""
    module = find("torch.distributed.checkpoint.state_dict")
    if hasattr(module, "_init_optim_state"):
        changes.wrap(module, "_init_optim_state", decorator)


def forget_scaled_step(scaler: Any) -> None:
    """A GradScaler remembers an `unscale_` until its `update`, and refuses a second."""
    getattr(scaler, "_per_optimizer_states", {}).clear()  # a disabled one has none
