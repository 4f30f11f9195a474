"""Tell each stopwatch what the rest of the loop does: optimizers, passes of models, waits, the collector."""

import gc
import os
import weakref
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradhooks._torch.autograd import in_backward
from gradhooks._torch.capture import hidden_from_dynamo
from gradhooks._torch.module_calls import listen_to_calls
from gradhooks._torch.patches import Patch, patch
from gradhooks.observe.stopwatch import Phase, Stopwatch, Waiting

_SHORTEST_COLLECTION = 0.001  # seconds
# Replaced and never changed, so that any thread may read it.
_followed: tuple[weakref.ref[Stopwatch], ...] = ()
_collecting_since = 0.0

announcements = 0
"""How often any timeline has entered a phase. Other threads read it to see whether the loop moves."""
passes = 0
"""How many passes of models have begun."""
wrappers_passes = 0
"""How many forwards and backwards of a `gradhooks.DataParallel` have begun."""
on_training_pass: Callable[[torch.nn.Module, object], None] | None = None
"""Is given the module and arguments of each outermost call with gradients on. Only a watched job sets it."""


@patch("timing of the loop", runs_hooks=True)
def loop_timing(changes: Patch) -> None:
    changes.on_removal(register_optimizer_step_pre_hook(_optimizer_began).remove)
    changes.on_removal(register_optimizer_step_post_hook(_optimizer_ended).remove)
    gc.callbacks.append(_collector_ran)
    changes.on_removal(lambda: gc.callbacks.remove(_collector_ran))


def time_passes(changes: Patch, kind: type[torch.nn.Module]) -> None:
    """Time the calls of this class's modules, which a script makes directly when it evaluates."""
    listen_to_calls(changes, kind, _pass_began)


def follow(stopwatch: Stopwatch) -> None:
    """The caller must hold `loop_timing`."""
    global _followed
    _followed = tuple(map(weakref.ref, {*_stopwatches(), stopwatch}))


def unfollow(stopwatch: Stopwatch) -> None:
    global _followed
    _followed = tuple(weakref.ref(each) for each in _stopwatches() if each is not stopwatch)


def announce(phase: Phase, source: Stopwatch | None = None) -> None:
    """A timeline has entered this phase. `source` knows that already."""
    global announcements
    announcements += 1
    for reference in _followed:
        if (stopwatch := reference()) is not None and stopwatch is not source:
            _tell(stopwatch, Stopwatch.follow, phase)


def sample() -> None:
    for stopwatch in _stopwatches():
        _tell(stopwatch, Stopwatch.sample)


@hidden_from_dynamo
def timed_wait(waiting: Waiting, wait: Callable[[], Any], site: str | None = None) -> Any:
    """Call `wait`, and count its time as communication."""
    timing = [each for each in _stopwatches() if _tell(each, Stopwatch.wait_began, waiting, site)]
    try:
        return wait()
    finally:
        _tell_each(timing, Stopwatch.wait_ended)


def _stopwatches() -> list[Stopwatch]:
    return [stopwatch for reference in _followed if (stopwatch := reference()) is not None]


def _tell(stopwatch: Stopwatch, news: Callable[..., Any], *arguments: object) -> Any:
    try:
        return news(stopwatch, *arguments)
    except Exception as error:
        if stopwatch.on_failure is None:
            raise
        stopwatch.on_failure(error)
        return None


@hidden_from_dynamo
def _tell_each(stopwatches: list[Stopwatch] | None, news: Callable[..., Any], *arguments: object) -> None:
    """None stands for all stopwatches."""
    for stopwatch in _stopwatches() if stopwatches is None else stopwatches:
        _tell(stopwatch, news, *arguments)


def _pass_began(module: torch.nn.Module, arguments: object) -> Callable[[], None] | None:
    """A module without parameters is no model. It may be a loss, or a transform inside a data loader."""
    global passes
    if not (_followed or on_training_pass) or in_backward() or next(module.parameters(), None) is None:
        return None
    passes, has_grad = passes + 1, torch.is_grad_enabled()
    if has_grad and on_training_pass is not None:
        on_training_pass(module, arguments)
    timing = [each for each in _stopwatches() if _tell(each, Stopwatch.pass_began, has_grad)]
    return partial(_tell_each, timing, Stopwatch.pass_ended) if timing else None


def _optimizer_began(optimizer: object, *_: object) -> None:
    if not torch.compiler.is_compiling():
        _tell_each(None, Stopwatch.optimizer_began, optimizer)


def _optimizer_ended(optimizer: object, *_: object) -> None:
    if not torch.compiler.is_compiling():
        _tell_each(None, Stopwatch.optimizer_ended, optimizer)


@hidden_from_dynamo
def _collector_ran(phase: str, _: object) -> None:
    global _collecting_since
    if phase == "start":
        _collecting_since = perf_counter()
    elif (seconds := perf_counter() - _collecting_since) > _SHORTEST_COLLECTION:
        for stopwatch in _stopwatches():
            stopwatch.laps.gc_seconds += seconds


def _forget_parent() -> None:
    """A data loader's worker may call a model, and must not touch its parent's device."""
    global _followed, on_training_pass
    _followed, on_training_pass = (), None


os.register_at_fork(after_in_child=_forget_parent)
