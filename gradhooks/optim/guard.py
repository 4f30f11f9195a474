"""Make whatever reads a parameter wait for its new values, while those are still being gathered.

For that time the parameter has no memory (see `stand_in.py`), so whatever goes through it waits. What reaches
its memory another way cannot be made to wait: an alias, a compiled graph, or C++ code that holds it already.
`step()` waits for those parameters itself. It also waits for one whose first read in a forward sets off no
torch function, since that read may well be one that takes its address.
"""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch.nn import Parameter

from gradhooks._torch import optim as internals
from gradhooks._torch.autograd import has_alias, without_subclasses
from gradhooks._torch.capture import hidden_from_dynamo
from gradhooks.comm.stream import Work
from gradhooks.observe import loop
from gradhooks.optim import stand_in
from gradhooks.optim.first_reads import FirstReads

# A stand-in has the first of these alike. The others are forwarded to the real contents.
_OF_FORM = "dtype device shape ndim layout is_cuda is_cpu is_sparse"
_OF_AUTOGRAD = "grad grad_dtype grad_fn requires_grad is_leaf"
_METHODS = "size dim numel stride element_size is_floating_point is_complex"
_READS_NO_VALUE = {
    *(getattr(torch.Tensor, name).__get__ for name in f"{_OF_FORM} {_OF_AUTOGRAD}".split()),
    *(getattr(torch.Tensor, name).__set__ for name in _OF_AUTOGRAD.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
}
_guards: dict[int, "Guard"] = {}  # by the parameter's id


class Guard:
    """Over the parameters of one bucket, from the launch of its gather until `lift`."""

    def __init__(self, work: Work, first_reads: FirstReads, stand_ins: stand_in.StandIns) -> None:
        self._work, self._first_reads, self._stand_ins = work, first_reads, stand_ins
        self._parameters: list[torch.Tensor] = []
        self._has_waited: set[object] = set()  # streams

    def watch(self, parameters: Sequence[torch.Tensor]) -> bool:
        """Guard these. True if all have stand-ins. The rest are watched, to learn how they are read."""
        internals.before_compiling(lift_all)  # Dynamo would trace the subclass
        _lift_before_forks()
        stream, are_hidden = self._work.stream.current_key(), True
        for parameter in parameters:
            _guards[id(parameter)], stand_in.waits[id(parameter)] = self, self.wait
            is_known = id(parameter) in self._first_reads.order
            if not (is_known and self._stand_ins.swap_in(parameter, _Hidden, stream)):
                parameter.__class__, are_hidden = _Watched, False
        self._parameters += parameters
        return are_hidden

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
        """Give the parameter its contents and its own class. True if it is to be watched again afterwards."""
        self.wait()
        stand_in.swap_back(parameter)
        parameter.__class__ = Parameter
        self._first_reads.note(parameter)
        # Only this stream has waited, and the next read may be on another.
        return self._work.stream.clock.runs_behind_host


def can_guard(parameter: torch.Tensor) -> bool:
    return type(parameter) is Parameter and not (
        internals.was_compiled(parameter) or has_alias(parameter) or internals.is_held_in_cpp(parameter)
    )


class _Watched(Parameter):
    """It has its own contents, and a torch function waits for the gather before it reads them."""

    @classmethod
    @hidden_from_dynamo
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _READS_NO_VALUE:
            with without_subclasses():
                return function(*args, **(kwargs or {}))
        watched = [each for each in dict.fromkeys(_watched_in((args, kwargs))) if _before_read(each)]
        try:
            return function(*args, **(kwargs or {}))
        finally:
            for parameter in watched:
                if id(parameter) in _guards:
                    parameter.__class__ = _Watched

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Parameter's own would make the copy of this class."""
        _guards[id(self)].lift()
        return copy.deepcopy(self, memo)


class _Hidden(_Watched, stand_in.StandIn):
    """It has a stand-in's contents."""


def _forwarded(name: str) -> property:
    return property(
        lambda self: getattr(internals.swapped_out[id(self)], name),
        lambda self, value: setattr(internals.swapped_out[id(self)], name, value),
    )


for _name in (*_OF_AUTOGRAD.split(), *internals.BOOKKEEPING):
    setattr(_Hidden, _name, _forwarded(_name))


def _before_read(parameter: torch.Tensor) -> bool:
    if (guard := _guards.get(id(parameter))) is None:
        parameter.__class__ = Parameter
    return guard is not None and guard.before_read(parameter)


def _unguard(parameter: Any) -> None:
    _guards.pop(id(parameter), None)
    stand_in.waits.pop(id(parameter), None)
    stand_in.swap_back(parameter)
    if isinstance(parameter, _Watched):
        parameter.__class__ = Parameter  # type: ignore[assignment]


def _watched_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _watched_in(part)
    elif type(value) is _Hidden or type(value) is _Watched:
        yield value


def lift_all(*_: object) -> None:
    for guard in dict.fromkeys(list(_guards.values())):
        guard.lift()


@cache
def _lift_before_forks() -> None:
    """A child gathers nothing."""
    os.register_at_fork(before=lift_all)
