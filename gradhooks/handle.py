"""The handle that every hook registration returns."""

from collections.abc import Callable
from typing import Self


class Handle:
    """Undoes one registration, on `remove()` or at the end of a `with` block."""

    def __init__(self, undo: Callable[[], object]) -> None:
        self._undo: Callable[[], object] | None = undo

    def remove(self) -> bool:
        """Remove the hook, and say whether it was still registered. Safe twice, and inside the hook."""
        undo, self._undo = self._undo, None
        if undo is None:
            return False
        undo()
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
