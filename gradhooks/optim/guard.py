"""Make whatever reads a parameter wait for its new values, while those are still being gathered.

For that time the parameter has a subclass, whose `__torch_function__` waits. Some reads cannot be seen that
way: those of an alias, a compiled graph, TorchScript or a C++ extension. So a parameter is left to its guard
only if it has no alias, and a forward has been seen to set that off first. `step()` waits for all others.
"""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache, wraps
from typing import Any

import torch
from torch.nn import Parameter

from gradhooks._torch import optim as internals
from gradhooks._torch.autograd import has_alias
from gradhooks._torch.capture import hidden_from_dynamo
from gradhooks.comm.stream import Work
from gradhooks.optim.first_reads import FirstReads
from gradhooks.reducer import loop

_ATTRIBUTES = "grad grad_dtype grad_fn requires_grad is_leaf dtype device shape ndim layout is_cuda is_sparse"
_METHODS = "size dim numel stride element_size is_floating_point is_complex"
_READS_NO_VALUE = {
    *(
        getattr(getattr(torch.Tensor, name), way)
        for name in _ATTRIBUTES.split()
        for way in ("__get__", "__set__")
    ),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
}
_guards: dict[int, "Guard"] = {}  # by the parameter's id


class Guard:
    """Over the parameters of one bucket, from the launch of its gather until `lift`."""

    def __init__(self, work: Work, first_reads: FirstReads) -> None:
        self._work, self._first_reads = work, first_reads
        self._parameters: list[torch.Tensor] = []
        self._has_waited: set[object] = set()  # streams

    def watch(self, parameters: Sequence[torch.Tensor]) -> bool:
        """Guard these. True if a forward has been seen to read each."""
        internals.before_compiling(_lift_all)  # Dynamo would trace the subclass
        _lift_before_graphs_and_forks()
        for parameter in parameters:
            parameter.__class__, _guards[id(parameter)] = _Guarded, self
        self._parameters += parameters
        return all(id(parameter) in self._first_reads.order for parameter in parameters)

    def wait(self) -> None:
        """Put the caller's next work after the gather."""
        if (key := self._work.stream.current_key()) not in self._has_waited:
            loop.timed_wait("gather", self._work.wait)
            self._has_waited.add(key)

    def lift(self) -> None:
        self.wait()
        while self._parameters:
            _unguard(self._parameters.pop())

    def before_read(self, parameter: torch.Tensor) -> bool:
        """The parameter has its own class just now. True if its guard is to go back on."""
        self.wait()
        self._first_reads.note(parameter)
        # Only this stream has waited, and the next read may be on another.
        return self._work.stream.clock.runs_behind_host


def can_guard(parameter: torch.Tensor) -> bool:
    """Before the gather takes views of its own."""
    return type(parameter) is Parameter and not (
        internals.was_compiled(parameter) or has_alias(parameter) or internals.is_held_in_cpp(parameter)
    )


class _Guarded(Parameter):
    @classmethod
    @hidden_from_dynamo
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        guarded: list[torch.Tensor] = list(dict.fromkeys(_guarded_in((args, kwargs))))
        for parameter in guarded:
            parameter.__class__ = Parameter
        again = guarded
        try:
            if function not in _READS_NO_VALUE:
                again = [each for each in guarded if _before_read(each)]
            return function(*args, **(kwargs or {}))
        finally:
            for parameter in again:
                if id(parameter) in _guards:
                    parameter.__class__ = _Guarded

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Parameter's own would make the copy of this class."""
        _guards[id(self)].lift()
        return copy.deepcopy(self, memo)


def _before_read(parameter: torch.Tensor) -> bool:
    guard = _guards.get(id(parameter))
    return guard is not None and guard.before_read(parameter)


def _unguard(parameter: Any) -> None:
    _guards.pop(id(parameter), None)
    if type(parameter) is _Guarded:
        parameter.__class__ = Parameter  # type: ignore[assignment]


def _guarded_in(value: Any) -> Iterator[torch.Tensor]:
    if type(value) is _Guarded:
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _guarded_in(part)


def _lift_all(*_: object) -> None:
    for guard in dict.fromkeys(list(_guards.values())):
        guard.lift()


@cache
def _lift_before_graphs_and_forks() -> None:
    """A capture cannot wait for earlier work, no guard sees a replay, and a child gathers nothing."""
    os.register_at_fork(before=_lift_all)
    for name in ("capture_begin", "replay"):
        setattr(torch.cuda.CUDAGraph, name, _after_lifting(getattr(torch.cuda.CUDAGraph, name)))


def _after_lifting(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        _lift_all()
        return method(*args, **kwargs)

    return call
