"""Tell the samplers what the training loop does.

A `DataLoader` with workers reads its sampler several batches ahead of the loop. So a sampler cannot tell from
its own iterator which batches have been trained on, or when the loop over them has ended.
"""

import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, Protocol

from torch.amp import GradScaler
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradhooks._torch.capture import hidden_from_dynamo, never_compiled
from gradhooks._torch.data_loader import batch_sampler_of, decorate_next_batch
from gradhooks._torch.patches import Holder, Patch, patch
from gradhooks.optim.partial_tensor import is_distributed_checkpoint
from gradhooks.telemetry.places import frames


class Listener(Protocol):
    def loader_fetching(self) -> AbstractContextManager[None]:
        """Surrounds the call with which the loop takes a batch from this sampler's `DataLoader`."""

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        """The optimizer has stepped, or a `GradScaler` has skipped its step."""

    def schedule_stepped(self, schedule: LRScheduler) -> None: ...


_listeners: weakref.WeakKeyDictionary[Any, Holder] = weakref.WeakKeyDictionary()
_stepping: set[int] = set()  # the ids of the optimizers whose step has begun and has not been reported
_schedule_depth = 0  # a schedule may step the schedules that it is made of


def listen(listener: Listener) -> None:
    """The patch stays installed for as long as any listener exists."""
    if listener not in _listeners:
        _listeners[listener] = Holder(_loop_events)


@patch("position of a BatchSampler", runs_hooks=True)
def _loop_events(changes: Patch) -> None:
    changes.on_removal(register_optimizer_step_pre_hook(_optimizer_began).remove)
    changes.on_removal(register_optimizer_step_post_hook(_optimizer_ended).remove)
    changes.wrap(GradScaler, "step", _reporting_skipped_steps)
    decorate_next_batch(changes, _reporting_fetches)
    for kind in vars(lr_scheduler).values():
        if isinstance(kind, type) and issubclass(kind, LRScheduler) and "step" in vars(kind):
            changes.wrap(kind, "step", _reporting_schedule_steps)


@never_compiled
def _optimizer_began(optimizer: Optimizer, *_: object) -> None:
    # `get_state_dict` makes an optimizer's state by a step that changes nothing.
    if not any(map(is_distributed_checkpoint, frames(sys._getframe()))):
        _stepping.add(id(optimizer))


@never_compiled
def _optimizer_ended(optimizer: Optimizer, *_: object) -> None:
    if id(optimizer) in _stepping:  # a subclass's step may call its base's, which runs the hooks again
        _stepping.remove(id(optimizer))
        for listener in list(_listeners):
            listener.optimizer_stepped(optimizer)


def _reporting_skipped_steps(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def step(self: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        _optimizer_began(optimizer)
        result = original(self, optimizer, *args, **kwargs)
        _optimizer_ended(optimizer)
        return result

    return step


def _reporting_fetches(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @wraps(original)
    @hidden_from_dynamo
    def next_batch(iterator: Any) -> Any:
        sampler: Any = batch_sampler_of(iterator)
        if not any(sampler is listener for listener in list(_listeners)):
            return original(iterator)
        with sampler.loader_fetching():
            return original(iterator)

    return next_batch


def _reporting_schedule_steps(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def step(self: LRScheduler, *args: Any, **kwargs: Any) -> Any:
        global _schedule_depth
        _schedule_depth += 1
        try:
            result = original(self, *args, **kwargs)
        finally:
            _schedule_depth -= 1
        if not _schedule_depth:
            _schedule_ended(self)
        return result

    return step


@never_compiled
def _schedule_ended(schedule: LRScheduler) -> None:
    for listener in list(_listeners):
        listener.schedule_stepped(schedule)
