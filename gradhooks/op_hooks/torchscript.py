"""Notices calls of TorchScript modules, whose ops never pass through a torch function mode.

A global module hook would notice them too, but it changes what Dynamo traces for every other module.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.jit import ScriptModule

_lock = threading.Lock()
_callbacks: list[Callable[[], None]] = []


@contextmanager
def on_torchscript_call(callback: Callable[[], None]) -> Iterator[None]:
    with _lock:
        _callbacks.append(callback)
        ScriptModule.__call__ = _call  # type: ignore[method-assign]
    try:
        yield
    finally:
        with _lock:
            _callbacks.remove(callback)
            if not _callbacks:
                del ScriptModule.__call__  # it inherits this from nn.Module


def _call(module: ScriptModule, *args: Any, **kwargs: Any) -> Any:
    for callback in set(_callbacks):
        callback()
    return super(ScriptModule, module).__call__(*args, **kwargs)
