"""Run a function once torch has been imported, without importing it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType


def after_torch_is_imported(callback: Callable[[], object]) -> None:
    """If one of our modules imports torch, the call waits until that module is complete and can be used."""
    if "torch" in sys.modules and _finder not in sys.meta_path:
        callback()
        return
    _finder.callbacks.append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder:
    """It lets the other finders find torch and our modules, and notices when they have been executed."""

    def __init__(self) -> None:
        self.callbacks: list[Callable[[], object]] = []
        self._is_finding, self._executing = False, 0

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if self._is_finding or not (name == "torch" or name.startswith("gradhooks.")):
            return None
        self._is_finding = True
        try:
            spec = find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._execute(execute, module)  # type: ignore[method-assign]
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        self._executing += 1
        try:
            execute(module)
        finally:
            self._executing -= 1
        if not self._executing and "torch" in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            while self.callbacks:
                self.callbacks.pop(0)()


_finder = _Finder()
