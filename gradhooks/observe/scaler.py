"""Find the GradScaler that scaled a wrapper's gradients. It skips the step if they overflow.

A scaler has no hooks, and leaves no mark on a loss or a gradient. So its `scale` and `step` are wrapped.
"""

import weakref
from collections.abc import Callable
from functools import partial, wraps
from inspect import unwrap
from typing import Any

import torch
from torch.amp import GradScaler

from gradhooks._torch.autograd import queue_callback
from gradhooks._torch.capture import hidden_from_dynamo, never_compiled
from gradhooks._torch.ddp import map_tensors
from gradhooks._torch.patches import Patch, patch


class _Loop:
    """What this process's scalers are doing."""

    def __init__(self) -> None:
        self.backward: weakref.ref[_ScaledBackward] | None = None
        # It has scaled something that has not reached a wrapper, so the script may pass that on by hand.
        self.unclaimed: weakref.ref[GradScaler] | None = None
        self.is_stepping = self.has_scaled = False


_loop = _Loop()


def has_scaled_a_loss() -> bool:
    return _loop.has_scaled


class _ScaledBackward:
    """Only the engine holds this, as a callback, so it lives as long as its backward, even if that raises."""

    def __init__(self, scaler: "weakref.ref[GradScaler]") -> None:
        self.scaler, self._has_waited = scaler, False

    @hidden_from_dynamo
    def __call__(self) -> None:
        if self._has_waited:
            _loop.backward = None
        else:  # go behind the reducer's callback, which looks at the last buckets
            self._has_waited = True
            queue_callback(self)


class ScalerWatch:
    """For one wrapper."""

    def __init__(self) -> None:
        self._is_stepped_without_scaler = False

    def optimizer_stepped(self) -> None:
        self._is_stepped_without_scaler = not _loop.is_stepping

    def current(self) -> "weakref.ref[GradScaler] | None":
        """In a backward that reaches the wrapper: the scaler that its gradients come from, if any."""
        if _loop.backward is not None and (backward := _loop.backward()) is not None:
            _loop.unclaimed = None
            return backward.scaler
        return None if self._is_stepped_without_scaler else _loop.unclaimed

    def scale_of(
        self, reference: "weakref.ref[GradScaler] | None", device: torch.device
    ) -> torch.Tensor | None:
        if reference is None or (scaler := reference()) is None:
            return None
        return unwrap(GradScaler.scale)(scaler, torch.ones((), device=device))


@patch("GradScaler")
def scaler_calls(changes: Patch) -> None:
    changes.wrap(GradScaler, "scale", _noticing_scale)
    changes.wrap(GradScaler, "step", _noticing_step)


def _noticing_scale(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def scale(self: GradScaler, outputs: Any) -> Any:
        scaled = original(self, outputs)
        if self.is_enabled():
            _mark(self, scaled)
        return scaled

    return scale


def _noticing_step(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def step(self: GradScaler, *args: Any, **kwargs: Any) -> Any:
        _loop.is_stepping, _loop.unclaimed = self.is_enabled(), None
        try:
            return original(self, *args, **kwargs)
        finally:
            _loop.is_stepping = False

    return step


@never_compiled
def _mark(scaler: GradScaler, scaled: Any) -> None:
    _loop.unclaimed = reference = weakref.ref(scaler)
    _loop.has_scaled = True

    def hook(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(partial(_backward_began, reference))
        return tensor

    map_tensors(hook, scaled)


@hidden_from_dynamo
def _backward_began(scaler: "weakref.ref[GradScaler]", grads: object) -> None:
    queue_callback(backward := _ScaledBackward(scaler))
    _loop.backward = weakref.ref(backward)
