"""The interface of an op hook, and one op as its hooks see it."""

import threading
from dataclasses import dataclass

from torch.nn import Parameter


class ParamOpHook:
    """Override any of the four callbacks. Each is given the parameters of one op, in argument order."""

    def pre_forward(self, params: list[Parameter]) -> None:
        """Before the op, and outside any autograd function: it may replace or refill `param.data`."""

    def post_forward(self, params: list[Parameter]) -> None:
        """After the op, even if the op raised."""

    def pre_backward(self, params: list[Parameter]) -> None:
        """Before the op's gradients are computed."""

    def post_backward(self, params: list[Parameter]) -> None:
        """After the op's gradients are computed, and before they are accumulated."""


class _Running(threading.local):
    op: str | None = None


_running = _Running()


def current_op() -> str | None:
    """Inside a callback, the name of its op, such as "linear". Elsewhere, None."""
    return _running.op


@dataclass(frozen=True, slots=True)
class Op:
    """One call of a torch function, with the hooks that were active then."""

    name: str
    parameters: list[Parameter]
    hooks: tuple[ParamOpHook, ...]

    def call(self, callback: str) -> None:
        outer, _running.op = _running.op, self.name
        try:
            for hook in self.hooks:
                getattr(hook, callback)(list(self.parameters))
        finally:
            _running.op = outer
