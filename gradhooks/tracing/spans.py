"""`trace` opens a span, and every `Tracer` given to `add_tracer` receives it."""

import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import TracebackType
from typing import Any, TypeVar, cast

from gradhooks._torch.trace_time import runs_at_trace_time
from gradhooks.errors import HookError
from gradhooks.handle import Handle

F = TypeVar("F", bound=Callable[..., Any])


class Tracer:
    """Receives spans. Override `trace`, and give the class itself to `add_tracer`."""

    @classmethod
    @contextmanager
    def trace(cls, event_name: str, arg: Any) -> Iterator[None]:
        """Surround one span. An exception in the span is raised at the `yield`, and cannot be swallowed."""
        yield


_lock = threading.Lock()
_registrations: list[type[Tracer]] = []
_tracers: tuple[type[Tracer], ...] = ()  # replaced and never changed, so that spans need no lock
_compiled_away: dict[str, bool] = {}  # the spans met in compiled code, and whether the user was told


def add_tracer(tracer: type[Tracer]) -> Handle:
    """Send every span that opens from now on, on any thread, to `tracer`.

    The first tracer added is the outermost. A class that is added twice still gets each span once.
    """
    if not (isinstance(tracer, type) and issubclass(tracer, Tracer)):
        raise HookError(f"add_tracer takes a subclass of gradhooks.Tracer, the class itself, not {tracer!r}")
    if not isinstance(inspect.getattr_static(tracer, "trace"), classmethod | staticmethod):
        raise HookError(f"{tracer.__name__}.trace needs @classmethod, above @contextlib.contextmanager")
    if inspect.isgeneratorfunction(tracer.trace):
        raise HookError(f"{tracer.__name__}.trace needs @contextlib.contextmanager, below @classmethod")
    _update(_registrations.append, tracer)
    _warn_of_compiled_spans()
    return Handle(lambda: _update(_registrations.remove, tracer))


def _update(change: Callable[[type[Tracer]], None], tracer: type[Tracer]) -> None:
    global _tracers
    with _lock:
        change(tracer)
        _tracers = tuple(dict.fromkeys(_registrations))


class trace:
    """A span: `with trace("load", batch_number):`, or `@trace("load")` on a function.

    A span may close on another thread than it opened on. Compiled code leaves spans out, with a warning
    if a tracer misses them.
    """

    __slots__ = ("_open", "arg", "event_name")

    def __init__(self, event_name: str, arg: Any = None) -> None:
        if not isinstance(event_name, str):
            raise HookError(
                f'trace takes the name of the span first, as in @trace("load"), not {event_name!r}'
            )
        self.event_name = event_name
        self.arg = arg
        self._open: Any = None  # a linked stack of (ExitStack or None, the rest), so that a span can nest

    def __enter__(self) -> None:
        # Asked first, so that compiled code has no guard on the tracers and survives a change to them.
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            _note_compiled(self.event_name)
            self._open = (None, self._open)
        else:
            self._open = (_open(self.event_name, self.arg) if _tracers else None, self._open)

    def __exit__(
        self,
        kind: type[BaseException] | None = None,
        error: BaseException | None = None,
        traceback: TracebackType | None = None,
    ) -> None:
        if self._open is not None:
            stack, self._open = self._open
            if stack is not None:
                stack.__exit__(kind, error, traceback)

    def __call__(self, function: F) -> F:
        event_name, arg = self.event_name, self.arg

        def plain(*args: Any, **kwargs: Any) -> Any:
            with trace(event_name, arg):
                return function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            with trace(event_name, arg):
                return (yield from function(*args, **kwargs))

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with trace(event_name, arg):
                return await function(*args, **kwargs)

        wrapper: Callable[..., Any] = plain
        if inspect.isgeneratorfunction(function):
            wrapper = generator
        elif inspect.iscoroutinefunction(function):
            wrapper = coroutine
        return cast(F, functools.wraps(function)(wrapper))


def _open(event_name: str, arg: Any) -> ExitStack:
    """Enter every tracer. If one raises, those before it are closed."""
    with ExitStack() as stack:
        for tracer in _tracers:
            manager = tracer.trace(event_name, arg)
            manager.__enter__()
            stack.push(functools.partial(_close, manager))
        return stack.pop_all()


def _close(manager: AbstractContextManager[None], *exception: Any) -> None:
    manager.__exit__(*exception)  # its answer is dropped: watching a span must not hide its exception


@runs_at_trace_time
def _note_compiled(event_name: str) -> None:
    _compiled_away.setdefault(event_name, False)
    _warn_of_compiled_spans()


def _warn_of_compiled_spans() -> None:
    untold = [name for name, told in list(_compiled_away.items()) if not told]
    if untold and _tracers:
        _compiled_away.update(dict.fromkeys(untold, True))
        warnings.warn(
            f"gradhooks: tracers do not receive spans inside compiled code ({', '.join(map(repr, untold))}). "
            "Open the span around the call of the compiled function.",
            stacklevel=3,
        )
