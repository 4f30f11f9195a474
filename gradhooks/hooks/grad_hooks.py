"""Hooks on a tensor's gradient, before it is accumulated or passed on."""

import warnings
from collections.abc import Callable

import torch

from gradhooks._torch.capture import never_compiled, recorder
from gradhooks._torch.trace_time import runs_at_trace_time
from gradhooks.errors import HookError
from gradhooks.handle import Handle

GradHook = Callable[[torch.Tensor], torch.Tensor | None]


def register_grad_hook(tensor: torch.Tensor, fn: GradHook) -> Handle:
    """Call `fn(grad)` whenever a gradient of `tensor`, a leaf or an intermediate, has been computed.

    A tensor that `fn` returns replaces the gradient. Hooks run in the order of registration, each on the
    result of the one before. `fn` should not change its argument in place: other tensors may share it.
    """
    if tool := recorder():
        _warn_of_recording(tool)
        return Handle(lambda: None)
    if torch.compiler.is_dynamo_compiling():
        return _register_between_graphs(tensor, fn)
    return _register(tensor, fn)


def _register(tensor: torch.Tensor, fn: GradHook) -> Handle:
    if not isinstance(tensor, torch.Tensor):
        raise HookError(f"register_grad_hook takes a tensor first, not {type(tensor).__name__}")
    if not callable(fn):
        raise HookError(f"register_grad_hook takes a function second, not {type(fn).__name__}")
    if not tensor.requires_grad:
        raise HookError(
            f"gradient hook {_name(fn)} would never run: its tensor, of shape {tuple(tensor.shape)}, has "
            "requires_grad=False. It is frozen, detached, or was computed under no_grad."
        )
    registered = True

    def checked(grad: torch.Tensor | None) -> torch.Tensor | None:
        # Autograd copies the list of hooks before it calls them, and so misses a removal by one of them.
        if grad is None or not registered:
            return None
        result = fn(grad)
        if result is not None:
            _check(fn, grad, result)
        return result

    def undo() -> None:
        nonlocal registered
        registered = False
        torch_handle.remove()

    torch_handle = tensor.register_hook(checked)
    return Handle(undo)


_register_between_graphs = never_compiled(_register)


def _check(fn: GradHook, grad: torch.Tensor, result: object) -> None:
    if not isinstance(result, torch.Tensor):
        raise HookError(f"gradient hook {_name(fn)} returned {type(result).__name__}, not a tensor or None")
    for what in ("dtype", "device", "layout") if grad.is_nested else ("shape", "dtype", "device", "layout"):
        expected, got = getattr(grad, what), getattr(result, what)
        if got != expected:
            raise HookError(
                f"gradient hook {_name(fn)} returned {what} {got} for a gradient of {what} {expected}"
            )


def _name(fn: object) -> str:
    return getattr(fn, "__qualname__", None) or repr(fn)


@runs_at_trace_time
def _warn_of_recording(tool: str) -> None:
    warnings.warn(
        f"gradhooks: a gradient hook registered under {tool} is left out of the graph, and will not run. "
        "Register it on a parameter, an input or an output of the traced module.",
        stacklevel=3,
    )
