"""See the outermost calls of modules, and leave no mark on any module.

torch's forward hooks will not do for that. A hook on a module is pickled and copied with it, and turns off
some of its fused paths. A global hook slows every module down, and changes what Dynamo traces.

But each call of a module first reads `_compiled_call_impl`, which is None on the class unless
`module.compile()` has set it on the instance. A descriptor on the class takes the place of that None. Dynamo
goes straight to a module's `forward`, so it does not see the descriptor.
"""

from collections.abc import Callable
from functools import wraps
from threading import get_ident
from types import MethodType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from gradhooks._torch.capture import hidden_from_dynamo, skipped_by_dynamo
from gradhooks._torch.names import needs
from gradhooks._torch.patches import Patch

Listener = Callable[[Module, Any], Callable[[], None] | None]
"""It is given a module and its arguments as the call begins. What it returns is called as that call ends."""

_ATTRIBUTE = "_compiled_call_impl"
_inside: set[int] = set()  # the threads that are inside a module's call
_listener: Listener = lambda module, arguments: None  # noqa: E731


@needs("torch.nn:Module._compiled_call_impl", "torch.nn:Module._call_impl", otherwise=lambda *_: None)
def listen_to_calls(changes: Patch, kind: type[Module], listener: Listener) -> None:
    """For all modules of this class, apart from calls that are inside another such call."""
    global _listener
    _listener = listener
    changes.wrap(kind, _ATTRIBUTE, _in_place_of_none)
    changes.wrap(Module, "compile", _listening_after_compile)


def is_inside_a_call() -> bool:
    return get_ident() in _inside


class _OutermostCall:
    @hidden_from_dynamo
    def __get__(self, module: Module | None, kind: object = None) -> Any:
        # Nearly all calls are inner ones, so they get the two cheapest tests.
        if is_dynamo_compiling() or get_ident() in _inside:
            return None
        return None if module is None or torch.compiler.is_compiling() else MethodType(_call, module)


def _in_place_of_none(_: object) -> _OutermostCall:
    return _OutermostCall()


@skipped_by_dynamo
def _call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    return _around(module, module._call_impl, args, kwargs)


@skipped_by_dynamo
def _around(module: Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    ended = _begin(module, (args, kwargs))
    _inside.add(thread := get_ident())
    try:
        return call(*args, **kwargs)
    finally:
        _inside.discard(thread)
        if ended is not None:
            ended()


@hidden_from_dynamo
def _begin(module: Module, arguments: Any) -> Callable[[], None] | None:
    return _listener(module, arguments)


def _listening_after_compile(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def compile(module: Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        compiled: Any = vars(module).get(_ATTRIBUTE)

        @skipped_by_dynamo
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or get_ident() in _inside:
                return compiled(*args, **kwargs)
            return _around(module, compiled, args, kwargs)

        if compiled is not None:
            vars(module)[_ATTRIBUTE] = call

    return compile
