"""Reach the script's own optimizers, which know nothing of the wrapper.

Nothing here is installed until a wrapper needs it. An optimizer with none of that wrapper's parameters runs
as it always does.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial, wraps
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradhooks._torch import dtensor
from gradhooks._torch.capture import compiles_callees_only, never_compiled
from gradhooks._torch.optim import decorate_state_making, decorate_step
from gradhooks._torch.patches import Patch, patch
from gradhooks.errors import UnsupportedError
from gradhooks.hooks.optimizer_kinds import wraps_another
from gradhooks.hooks.optimizer_steps import parameters_of
from gradhooks.optim.checkpoint import load_own_share, on_their_devices, whole_state
from gradhooks.optim.early_load import STEPPER
from gradhooks.optim.partial_tensor import is_distributed_checkpoint
from gradhooks.optim.stepper import Stepper
from gradhooks.reducer.precision import NarrowGradients
from gradhooks.replica.replica import replica_of
from gradhooks.telemetry.places import frames

_stepping: set[int] = set()  # a subclass's step may call its base's


@patch("sharded and mixed-precision steps", runs_hooks=True)
def optimizer_steps(changes: Patch) -> None:
    changes.on_removal(register_optimizer_step_pre_hook(_before_step).remove)
    changes.on_removal(_intercept.cache_clear)
    # These have hooks only for each instance, and the first call may come before any step.
    changes.wrap(Optimizer, "state_dict", _for_a_checkpoint)
    changes.wrap(Optimizer, "__getstate__", _for_a_copy)
    changes.wrap(Optimizer, "load_state_dict", _load)


@patch("float32 gradients in checkpoints")
def wide_gradients(changes: Patch) -> None:
    """This is a patch of its own, since it imports torch.distributed.checkpoint."""
    decorate_state_making(changes, _with_narrow_gradients)


@patch("zero_grad with DTensors")
def mixed_tensors(changes: Patch) -> None:
    changes.wrap(Optimizer, "zero_grad", _with_mixed_tensors)


@never_compiled
def _before_step(optimizer: Optimizer, *_: object) -> None:
    kind: type = type(optimizer)
    _intercept(kind)


@cache
def _intercept(kind: type) -> None:
    decorate_step(optimizer_steps, kind, _step)


def _adopted(optimizer: Optimizer) -> Stepper | None:
    """Its stepper, if any of its parameters is sharded or has a master."""
    stepper = getattr(optimizer, STEPPER, None)
    if stepper is None and wraps_another(optimizer):
        return None
    stepper = stepper or Stepper(optimizer)
    stepper.adopt()
    if not stepper.is_needed:
        return None
    setattr(stepper.optimizer, STEPPER, stepper)
    stepper.patches.hold(optimizer_steps)  # its state must read as the whole after the wrapper is gone
    return stepper


def _step(body: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(body)
    @compiles_callees_only
    def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if _is_left_alone(optimizer):
            return body(optimizer, *args, **kwargs)
        return _step_ours(body, optimizer, args, kwargs)

    return step


@never_compiled
def _is_left_alone(optimizer: Optimizer) -> bool:
    if id(optimizer) in _stepping:
        return True
    if hasattr(optimizer, STEPPER):
        return False
    if wraps_another(optimizer):
        return True
    return not any(map(_concerns_us, parameters_of(optimizer)))


def _concerns_us(parameter: torch.Tensor) -> bool:
    if (replica := replica_of(parameter)) is None:
        return False
    config = replica.config
    is_special = config.optimizer.shard or config.optimizer.master_weights or config.reduce_dtype
    return bool(is_special) or dtensor.is_dtensor(parameter)


@never_compiled
def _step_ours(body: Callable[..., Any], optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    _stepping.add(id(optimizer))
    try:
        return _step_once(body, optimizer, _Arguments(args, kwargs))
    finally:
        _stepping.remove(id(optimizer))


class _Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.closure = args[0] if args and callable(args[0]) else kwargs.get("closure")

    def with_closure(self, closure: Callable[[], Any]) -> "_Arguments":
        if "closure" in self.kwargs:
            return _Arguments(self.args, self.kwargs | {"closure": closure})
        return _Arguments((closure, *self.args[1:]), self.kwargs)


def _step_once(body: Callable[..., Any], optimizer: Optimizer, arguments: _Arguments) -> Any:
    stepper = _adopted(optimizer)
    if stepper is None:
        return _run(body, optimizer, arguments)
    if arguments.closure is not None:  # it needs the groups whole, and makes the gradients
        with torch.enable_grad():
            loss = arguments.closure()
        arguments = arguments.with_closure(lambda: loss)
        stepper.adopt()
    return stepper.step(partial(_run, body, optimizer, arguments))


def _run(body: Callable[..., Any], optimizer: Optimizer, arguments: _Arguments) -> Any:
    parameters = parameters_of(optimizer)
    with NarrowGradients(parameters) as narrow, _mixing_dtensors(parameters):
        if arguments.closure is not None:
            arguments = arguments.with_closure(narrow.around(arguments.closure))
        return body(optimizer, *arguments.args, **arguments.kwargs)


def _mixing_dtensors(parameters: list[torch.Tensor]) -> AbstractContextManager[object]:
    """DDP shows the optimizer plain tensors, so a script may step both kinds in one `foreach` call."""
    if len(set(map(dtensor.is_dtensor, parameters))) < 2:
        return nullcontext()
    from torch.distributed.tensor.experimental import implicit_replication

    return implicit_replication()


def _with_narrow_gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        with NarrowGradients([] if optimizer.state else parameters_of(optimizer)):
            return function(optimizer, *args, **kwargs)

    return call


def _with_mixed_tensors(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    @never_compiled
    def call(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        with _mixing_dtensors(parameters_of(optimizer)):
            return method(optimizer, *args, **kwargs)

    return call


def _with_whole_state(method: Callable[[Optimizer], Any], for_a_copy: bool) -> Callable[[Optimizer], Any]:
    @wraps(method)
    def call(optimizer: Optimizer) -> Any:
        stepper = getattr(optimizer, STEPPER, None)
        if stepper is None:
            return method(optimizer)
        lazily = not for_a_copy and any(map(is_distributed_checkpoint, frames(sys._getframe())))
        with whole_state(stepper, lazily):
            result = method(stepper.optimizer)
            return on_their_devices(result) if for_a_copy else result

    return call


_for_a_checkpoint = partial(_with_whole_state, for_a_copy=False)
_for_a_copy = partial(_with_whole_state, for_a_copy=True)


def _load(method: Callable[[Optimizer, Any], None]) -> Callable[[Optimizer, Any], None]:
    @wraps(method)
    def load_state_dict(optimizer: Optimizer, state_dict: Any) -> None:
        stepper = None
        with suppress(UnsupportedError):  # its step will say so
            stepper = _adopted(optimizer) if hasattr(optimizer, "param_groups") else None
        if stepper is None:
            method(optimizer, state_dict)
        else:
            load_own_share(stepper, partial(method, stepper.optimizer, state_dict))

    return load_state_dict
