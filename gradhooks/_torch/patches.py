"""The owner of every process-wide change to torch. docs/architecture.md lists the changes.

A `Patch` is a named set of changes. It is installed when the first `Holder` takes it, and removed when the
last holder lets go of it or is collected.

Another library may wrap a function that we have wrapped. Our wrapper cannot be taken out from under theirs,
so it stays until theirs is gone. Every wrapper must therefore do no harm while nothing uses it.
"""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from gradhooks.telemetry.places import frames, stacks

Decorator = Callable[[Any], Any]

_INHERITED = object()  # in place of the earlier value, where a class had none of its own
# These functions of torch loop over a table of global hooks, and raise if the table changes meanwhile.
_HOOK_LOOPS = {
    "Optimizer.profile_hook_step.<locals>.wrapper",
    "Module.register_parameter",
    "Module.add_module",
    "Module.__setattr__",
}
_RETRY_SECONDS = 0.05
_lock = threading.RLock()  # reentrant, since the collector may end a holder at any moment
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

every: list["Patch"] = []
"""All patches that the imported modules define."""


@dataclass
class _Layer:
    """One wrapper around an attribute."""

    owner: object
    decorator: Decorator
    earlier: object
    value: object
    is_wanted: bool = True


_layers: dict[tuple[int, str], list[_Layer]] = {}  # by the owner's id and the attribute, innermost first


class Patch:
    def __init__(self, name: str, install: Callable[["Patch"], None], runs_hooks: bool) -> None:
        self.name, self._install, self._runs_hooks = name, install, runs_hooks
        self._holders = 0
        self._undo: ExitStack | None = None
        every.append(self)

    @property
    def is_installed(self) -> bool:
        return self._undo is not None

    def wrap(self, owner: object, name: str, decorator: Decorator) -> None:
        """Replace an attribute with what `decorator` makes of it. Repeating the call does nothing."""
        with _lock:
            layers = _layers.setdefault((id(owner), name), [])
            layer = next((each for each in layers if each.decorator is decorator), None)
            if layer is None:
                is_own = not isinstance(owner, type) or name in vars(owner)
                earlier = _own_value(owner, name) if is_own else _INHERITED
                layer = _Layer(owner, decorator, earlier, decorator(getattr(owner, name)))
                setattr(owner, name, layer.value)
                layers.append(layer)
            elif layer.is_wanted:
                return
            layer.is_wanted = True
            self.on_removal(lambda: _unwrap(layer, name))

    def on_removal(self, undo: Callable[[], object]) -> None:
        assert self._undo is not None, f"the patch {self.name!r} is not installed"
        self._undo.callback(undo)

    def _take(self) -> None:
        with _lock:
            self._holders += 1
            if self._undo is None:
                self._undo = ExitStack()
                try:
                    self._install(self)
                except BaseException:
                    self._let_go()
                    raise

    def _let_go(self) -> None:
        with _lock:
            self._holders -= 1
        self._remove_if_unused()

    def _remove_if_unused(self) -> None:
        if self._holders:
            return
        if self._runs_hooks and _is_any_thread_running_hooks():
            retry = threading.Timer(_RETRY_SECONDS, self._remove_if_unused)
            retry.daemon = True
            retry.start()
            return
        with _lock:
            if not self._holders and self._undo is not None:
                undo, self._undo = self._undo, None
                undo.close()


def patch(name: str, runs_hooks: bool = False) -> Callable[[Callable[[Patch], None]], Patch]:
    """Make a `Patch` of the function that installs it. `runs_hooks` says that it registers global hooks."""
    return lambda install: Patch(name, install, runs_hooks)


class Holder:
    """Keeps patches installed until it is released or collected."""

    def __init__(self, *patches: Patch) -> None:
        self._held: list[Patch] = []
        weakref.finalize(self, _let_go_of, self._held).atexit = False
        self.hold(*patches)

    def hold(self, *patches: Patch) -> None:
        for each in patches:
            if each not in self._held:
                each._take()
                self._held.append(each)

    def take_over(self, other: "Holder") -> None:
        self.hold(*other._held)
        other.release()

    def release(self) -> None:
        _let_go_of(self._held)


def installed() -> list[str]:
    """The names of the patches that are in place."""
    return [each.name for each in every if each.is_installed]


def _own_value(owner: object, name: str) -> object:
    """For a class, the descriptor itself and not what it gives."""
    return vars(owner).get(name) if isinstance(owner, type) else getattr(owner, name)


def _unwrap(layer: _Layer, name: str) -> None:
    layer.is_wanted, owner = False, layer.owner
    layers = _layers[id(owner), name]
    while layers and not layers[-1].is_wanted and _own_value(owner, name) is layers[-1].value:
        earlier = layers.pop().earlier
        if earlier is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, earlier)
    if not layers:
        del _layers[id(owner), name]


def _let_go_of(held: list[Patch]) -> None:
    while held:
        held.pop()._let_go()


def _is_any_thread_running_hooks() -> bool:
    with stacks() as innermost:
        starts = *innermost.values(), sys._getframe(1)  # this thread's entry is a generator's lone frame
        return any(frame.f_code.co_qualname in _HOOK_LOOPS for each in starts for frame in frames(each))


since_import = Holder()
"""Holds what `import gradhooks` installs, until a wrapper or a watch takes that over."""
