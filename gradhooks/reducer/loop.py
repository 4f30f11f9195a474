"""Tell each wrapper's stopwatch what the rest of the loop does: optimizers, collectives and the collector."""

import gc
import weakref
from collections.abc import Callable
from functools import cache, wraps
from time import perf_counter
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradhooks._torch.capture import hidden_from_dynamo
from gradhooks._torch.distributed import decorate_collectives
from gradhooks.reducer.stopwatch import Phase, Stopwatch, Waiting

_SHORTEST_COLLECTION = 0.001  # seconds
# Replaced and never changed, so that any thread may read it.
_watched: tuple[weakref.ref[Stopwatch], ...] = ()
_collecting_since = 0.0


def watch(stopwatch: Stopwatch) -> None:
    global _watched
    _watched = tuple(map(weakref.ref, {*_stopwatches(), stopwatch}))
    _install()


def announce(phase: Phase, source: Stopwatch | None = None) -> None:
    """A wrapper has entered this phase. `source` knows that already."""
    for reference in _watched:
        if (stopwatch := reference()) is not None and stopwatch is not source:
            stopwatch.follow(phase)


def sample() -> None:
    for stopwatch in _stopwatches():
        stopwatch.sample()


@hidden_from_dynamo
def timed_wait(waiting: Waiting, wait: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `wait`, and count its time as communication."""
    timing = [stopwatch for stopwatch in _stopwatches() if stopwatch.wait_began(waiting)]
    try:
        return wait(*args, **kwargs)
    finally:
        for stopwatch in timing:
            stopwatch.wait_ended()


def _stopwatches() -> list[Stopwatch]:
    return [stopwatch for reference in _watched if (stopwatch := reference()) is not None]


@cache
def _install() -> None:
    register_optimizer_step_pre_hook(_optimizer_began)
    register_optimizer_step_post_hook(_optimizer_ended)
    decorate_collectives(_timed)
    gc.callbacks.append(_collector_ran)


def _optimizer_began(optimizer: object, *_: object) -> None:
    if not torch.compiler.is_compiling():
        _tell(Stopwatch.optimizer_began, optimizer)


def _optimizer_ended(optimizer: object, *_: object) -> None:
    if not torch.compiler.is_compiling():
        _tell(Stopwatch.optimizer_ended, optimizer)


@hidden_from_dynamo
def _tell(news: Callable[[Stopwatch, object], None], optimizer: object) -> None:
    for stopwatch in _stopwatches():
        news(stopwatch, optimizer)


def _timed(collective: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(collective)
    @hidden_from_dynamo
    def timed(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or kwargs.get("async_op"):
            return collective(*args, **kwargs)
        return timed_wait("collective", collective, *args, **kwargs)

    return timed


@hidden_from_dynamo
def _collector_ran(phase: str, _: object) -> None:
    global _collecting_since
    if phase == "start":
        _collecting_since = perf_counter()
    elif (seconds := perf_counter() - _collecting_since) > _SHORTEST_COLLECTION:
        for stopwatch in _stopwatches():
            stopwatch.laps.gc_seconds += seconds
