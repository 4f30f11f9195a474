"""`use_hooks`, and the torch function mode that sees each op inside its block."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from gradhooks._torch import op_nodes
from gradhooks._torch.capture import recorder
from gradhooks._torch.trace_time import PassesThroughDynamo, runs_at_trace_time
from gradhooks.errors import HookError, UnsupportedError
from gradhooks.op_hooks.arguments import op_name, parameters_among, tensors_in
from gradhooks.op_hooks.backward import watch_backward
from gradhooks.op_hooks.hook import Op, ParamOpHook
from gradhooks.op_hooks.torchscript import on_torchscript_call


@contextmanager
def use_hooks(*hooks: ParamOpHook) -> Iterator[None]:
    """Call `hooks`, in order, around every op of this thread that takes a parameter.

    An inner block replaces the hooks of the outer one until it ends, and `use_hooks()` turns them off.
    Backward calls the hooks that were active in forward, even after the block has ended.
    """
    for hook in hooks:
        if not isinstance(hook, ParamOpHook):
            raise HookError(
                f"use_hooks takes instances of gradhooks.ParamOpHook, one to an argument, not {hook!r}"
            )
    if tool := recorder():
        if hooks:
            _warn_of_recording(tool)
        yield
        return
    if hooks and torch.compiler.is_dynamo_compiling():
        _refuse_compiled_code()
    outer = _thread.mode
    _thread.mode = _Mode(hooks) if hooks else None
    if outer is not None:
        outer.replaced = True
    try:
        with ExitStack() as stack:
            if _thread.mode is not None:
                stack.enter_context(_thread.mode)
                stack.enter_context(on_torchscript_call(_warn_of_torchscript))
            yield
    finally:
        _thread.mode = outer
        if outer is not None:
            outer.replaced = False


class _Mode(TorchFunctionMode):
    def __init__(self, hooks: tuple[ParamOpHook, ...]) -> None:
        super().__init__()
        self.hooks = hooks
        self.replaced = False
        self.began_in_function = op_nodes.inside_custom_function()
        self.began_in_checkpoint = op_nodes.inside_checkpoint()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = None if self.replaced else op_name(func)
        if name is None:
            return func(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        if tool := recorder():
            _warn_of_recording(tool)
        elif torch.compiler.is_dynamo_compiling():
            if any(isinstance(tensor, Parameter) for tensor in tensors):
                _refuse_compiled_code()
        elif parameters := parameters_among(tensors):
            self._warn_of_missed_backward(parameters)
            return _run(Op(name, parameters, self.hooks), func, args, kwargs, tensors)
        return func(*args, **kwargs)

    def _warn_of_missed_backward(self, parameters: list[Parameter]) -> None:
        if op_nodes.inside_custom_function() and not self.began_in_function:
            if any(parameter.requires_grad for parameter in parameters):
                _warn(
                    "op hooks get no backward callbacks for ops inside a custom autograd.Function, such as a "
                    "reentrant checkpoint. Put `use_hooks` inside the checkpointed function."
                )
        elif op_nodes.inside_checkpoint() and not self.began_in_checkpoint:
            _warn(
                "op hooks do not run when a checkpoint recomputes its forward. "
                "To have them there too, put `use_hooks` inside the checkpointed function."
            )


class _Thread(threading.local):
    mode: _Mode | None = None


_thread = _Thread()


def _run(
    op: Op, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor]
) -> Any:
    op.call("pre_forward")
    try:
        if not torch.is_grad_enabled():
            return func(*args, **kwargs)
        inputs = [tensor.grad_fn for tensor in tensors]
        first_number = op_nodes.next_number()
        result = func(*args, **kwargs)
        # An op that returns nothing, such as `x[0] = weight`, leaves its result in its first argument.
        watch_backward(op, tensors_in(args[:1] if result is None else (result,)), first_number, inputs)
        return result
    finally:
        op.call("post_forward")


class OpHooksUnsupportedError(UnsupportedError, PassesThroughDynamo):
    """Stops the compilation. A graph break would slow the model for good, even outside the block."""


@runs_at_trace_time
def _refuse_compiled_code() -> None:
    raise OpHooksUnsupportedError(
        "op hooks cannot run inside torch.compile: a compiled graph has no separate ops to surround. "
        'Call the uncompiled module, or run the block under torch.compiler.set_stance("force_eager").'
    )


@runs_at_trace_time
def _warn_of_recording(tool: str) -> None:
    _warn(f"op hooks do not run under {tool}, and are left out of its graph.")


def _warn_of_torchscript() -> None:
    if _thread.mode is not None:
        _warn("op hooks cannot see the ops inside a TorchScript module, and do not run for them.")


def _warn(message: str) -> None:
    warnings.warn(f"gradhooks: {message}", stacklevel=2)
