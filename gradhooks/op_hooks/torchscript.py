"""Notices calls of TorchScript modules, whose ops never pass through a torch function mode.

A global module hook would notice them too, but it changes what Dynamo traces for every other module.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.jit import ScriptModule

from gradhooks._torch.patches import Holder, Patch, patch

_callbacks: list[Callable[[], None]] = []


@patch("TorchScript calls")
def _torchscript_calls(changes: Patch) -> None:
    changes.wrap(ScriptModule, "__call__", _in_place_of_call)


@contextmanager
def on_torchscript_call(callback: Callable[[], None]) -> Iterator[None]:
    holder = Holder(_torchscript_calls)
    _callbacks.append(callback)
    try:
        yield
    finally:
        _callbacks.remove(callback)
        holder.release()


def _in_place_of_call(_: object) -> Callable[..., Any]:
    return _call


def _call(module: ScriptModule, *args: Any, **kwargs: Any) -> Any:
    for callback in set(_callbacks):
        callback()
    return super(ScriptModule, module).__call__(*args, **kwargs)
