"""The hook that autograd calls for each parameter. In a steady pass most of them run no Python.

Between backward's kernels the interpreter finds cold caches, so even a few lines take microseconds. A fast
hook only puts its number in a dict, through builtins alone. The next full hook counts those numbers.
"""

from collections.abc import Callable, Set
from functools import partial
from operator import setitem


class FastHooks:
    def __init__(self, count: int, arrive: Callable[[int, object], None]) -> None:
        """A full hook calls `arrive(number, parameter)`. All hooks are full until `use_fast_hooks`."""
        self.hooks = [partial(arrive, number) for number in range(count)]
        self.fast: list[int] = []
        self.uncounted: dict[int, object] = {}  # in order of arrival
        self._arrive, self._relay = arrive, partial(arrive)

    def choose_full_hooks(self, full: Set[int]) -> None:
        """Call this between passes. The hooks that are not in `full` become fast at `use_fast_hooks`."""
        fast = [number for number in range(len(self.hooks)) if number not in full]
        for number in set(fast).symmetric_difference(self.fast):
            _redirect(self.hooks[number], self._arrive if number in full else self._relay, number)
        self.fast = fast

    def use_fast_hooks(self) -> None:
        _redirect(self._relay, setitem, self.uncounted)

    def use_full_hooks(self) -> None:
        _redirect(self._relay, self._arrive)


def _redirect(call: "partial[None]", target: Callable[..., object], *arguments: object) -> None:
    """A partial's function and arguments can be set only in the way that pickle does it."""
    call.__setstate__((target, arguments, {}, vars(call)))  # type: ignore[attr-defined]
