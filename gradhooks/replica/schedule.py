"""Guess which wrappers the next backward will touch, and in what order.

Buckets of several wrappers share one queue, which every rank must order alike before backward starts. The
guess comes from earlier passes as all ranks saw them, so it is the same everywhere. A wrapper that is wrongly
left out loses one pass's overlap. One that is wrongly put in has zeros sent for it, so the guess is cautious.
"""

from collections import deque
from collections.abc import Collection, Sequence

_DEPTH = 6  # long enough for a GAN that trains its critic five times for each generator step
_WITNESSES = 3
_MOST_PATTERNS = 4096

_Pass = tuple[int, ...]


class Schedule:
    def __init__(self) -> None:
        self._recent: tuple[_Pass, ...] = ()
        self._followers: dict[tuple[_Pass, ...], deque[_Pass]] = {}

    def expect(self, known: Collection[int]) -> list[int]:
        """The wrappers common to the last few passes that followed the longest matching run of passes."""
        if len(known) == 1:
            return list(known)
        for start in range(len(self._recent) + 1):
            if followers := self._followers.get(self._recent[start:]):
                return [n for n in followers[-1] if n in known and all(n in each for each in followers)]
        return []

    def record(self, numbers: Sequence[int]) -> None:
        if len(self._followers) > _MOST_PATTERNS:
            self._followers.clear()
        for start in range(len(self._recent) + 1):
            self._followers.setdefault(self._recent[start:], deque(maxlen=_WITNESSES)).append(tuple(numbers))
        self._recent = (*self._recent, tuple(numbers))[-_DEPTH:]
