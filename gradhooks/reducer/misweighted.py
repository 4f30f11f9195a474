"""Refuse an optimizer's step on a gradient that `model.weighted` could not give the right size.

A weighted accumulation divides every gradient that it reaches by one total count. That is wrong for a
gradient that holds something from before the accumulation, for one that was cleared in the middle of it, and
for one whose accumulation has not ended. Such gradients are often never used, as when a generator's loss
reaches a discriminator. So they are only marked, and the error comes if an optimizer is about to step on one.
"""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from gradhooks._torch.capture import hidden_from_dynamo
from gradhooks._torch.ddp import plain_torch
from gradhooks._torch.patches import Holder, Patch, patch
from gradhooks.errors import UnsupportedError
from gradhooks.hooks.optimizer_steps import parameters_of
from gradhooks.hooks.reduce_hooks import find_wrapper_hook

LEFT_OVER = "it was not cleared before the weighted accumulation began"
CLEARED_EARLY = "it was cleared, or stepped on, in the middle of the weighted accumulation"
UNFINISHED = "the last weighted backward was inside no_sync, so the total count is not yet known"
Flag = bool | torch.Tensor
"""Whether a mark holds. A tensor is read, with a wait for its device, only if an optimizer needs it."""


class _Mark(NamedTuple):
    parameter: "weakref.ref[torch.Tensor]"
    reason: str
    holds: Flag


_all: "weakref.WeakSet[MisweightedGradients]" = weakref.WeakSet()


class MisweightedGradients:
    """The marks of one wrapper's weighting. Another loss's backward takes a parameter's marks away."""

    def __init__(self) -> None:
        self._by_owner: dict[int, dict[tuple[int, str], _Mark]] = {}  # by the id of the reducing wrapper
        self._handles: dict[int, RemovableHandle] = {}  # on the parameters of no wrapper
        self.is_in_backward = False  # that of its own weighting
        _all.add(self)
        self._patches = Holder(_steps_on_weighted_gradients)

    def mark(self, parameters: Iterable[torch.Tensor], reason: str, flags: Iterable[Flag]) -> None:
        for parameter, holds in zip(parameters, flags, strict=False):
            hook, key = find_wrapper_hook(parameter), id(parameter)
            marks = self._by_owner.setdefault(id(hook.owner if hook else None), {})
            earlier = marks.get((key, reason))
            if earlier is not None and earlier.parameter() is parameter:
                holds = holds | earlier.holds
            marks[key, reason] = _Mark(weakref.ref(parameter), reason, holds)
            if hook is None and key not in self._handles:
                self._handles[key] = parameter.register_hook(partial(_reached, weakref.ref(self), key))

    def unmark(self, reason: str | None = None) -> None:
        """Remove the marks with this reason, or all."""
        for owner, marks in self._by_owner.items():
            self._by_owner[owner] = {key: m for key, m in marks.items() if reason not in (None, m.reason)}
        while reason is None and self._handles:
            self._handles.popitem()[1].remove()

    def check(self, optimizer: Optimizer) -> None:
        marks = [mark for marks in self._by_owner.values() for mark in marks.values()]
        stepped = set(map(id, parameters_of(optimizer))) if marks else set()
        for mark in marks:
            parameter = mark.parameter()
            if parameter is not None and id(parameter) in stepped and mark.holds and _is_used(parameter):
                hook = find_wrapper_hook(parameter)
                name = repr(hook.name) if hook else f"a parameter of shape {tuple(parameter.shape)}"
                raise UnsupportedError(
                    f"the gradient of {name} has the wrong size, because {mark.reason}. Clear and step all "
                    "the parameters that a weighted loss reaches together, once for each accumulation."
                )


def _is_used(parameter: torch.Tensor) -> bool:
    grad = parameter.grad
    return grad is not None and (grad.is_sparse or bool(grad.any()))


def another_backward_reached(owner: object) -> None:
    """The script has presumably cleared that wrapper's gradients, to train it on another loss."""
    for each in _all:
        if not each.is_in_backward:
            each._by_owner.pop(id(owner), None)


@hidden_from_dynamo
def _reached(reference: "weakref.ref[MisweightedGradients]", key: int, grad: object) -> None:
    """The same, for a parameter of no wrapper."""
    if (own := reference()) is not None and not own.is_in_backward:
        marks = own._by_owner.get(id(None), {})
        for reason in (LEFT_OVER, CLEARED_EARLY, UNFINISHED):
            marks.pop((key, reason), None)


@patch("the check of weighted gradients", runs_hooks=True)
def _steps_on_weighted_gradients(changes: Patch) -> None:
    def before_step(optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            with plain_torch():
                for each in list(_all):
                    each.check(optimizer)

    changes.on_removal(register_optimizer_step_pre_hook(before_step).remove)
