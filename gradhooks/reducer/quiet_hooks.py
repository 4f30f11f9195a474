"""The hook that autograd calls for each parameter. In a steady pass most of them run no Python.

Between backward's kernels the interpreter finds cold caches, so even a few lines take microseconds. A quiet
hook only puts its number in a dict, through builtins alone, for the next loud one to count.
"""

from collections.abc import Callable, Set
from functools import partial
from operator import setitem


class QuietHooks:
    def __init__(self, count: int, arrive: Callable[[int, object], None]) -> None:
        """A loud hook calls `arrive(number, parameter)`. All are loud between `wake` and `hush`."""
        self.hooks = [partial(arrive, number) for number in range(count)]
        self.quiet: list[int] = []
        self.uncounted: dict[int, object] = {}  # in order of arrival
        self._arrive, self._relay = arrive, partial(arrive)

    def keep_loud(self, loud: Set[int]) -> None:
        """Between passes. The others are quiet after each `hush`."""
        quiet = [number for number in range(len(self.hooks)) if number not in loud]
        for number in set(quiet).symmetric_difference(self.quiet):
            _redirect(self.hooks[number], self._arrive if number in loud else self._relay, number)
        self.quiet = quiet

    def hush(self) -> None:
        _redirect(self._relay, setitem, self.uncounted)

    def wake(self) -> None:
        _redirect(self._relay, self._arrive)


def _redirect(call: "partial[None]", target: Callable[..., object], *arguments: object) -> None:
    """A partial's function and arguments can be set only in the way that pickle does it."""
    call.__setstate__((target, arguments, {}, vars(call)))  # type: ignore[attr-defined]
