"""Guess which wrappers the next backward will touch, and in what order.

Buckets of several wrappers share one queue, which every rank must order alike before backward starts. The
guess comes from earlier passes as all ranks saw them, so it is the same everywhere. A wrong guess costs one
pass its overlap, and nothing else.
"""

from collections.abc import Collection, Sequence

_DEPTH = 6  # long enough for a GAN that trains its critic five times for each generator step
_MOST_PATTERNS = 4096

_Pass = tuple[int, ...]


class Schedule:
    def __init__(self) -> None:
        self._recent: tuple[_Pass, ...] = ()
        self._followers: dict[tuple[_Pass, ...], _Pass] = {}

    def expect(self, known: Collection[int]) -> list[int]:
        """What followed the longest matching run of recent passes. At first, the newest wrapper first."""
        for start in range(len(self._recent) + 1):
            if (follower := self._followers.get(self._recent[start:])) is not None:
                return [number for number in follower if number in known]
        return sorted(known, reverse=True)

    def record(self, numbers: Sequence[int]) -> None:
        if len(self._followers) > _MOST_PATTERNS:
            self._followers.clear()
        for start in range(len(self._recent) + 1):
            self._followers[self._recent[start:]] = tuple(numbers)
        self._recent = (*self._recent, tuple(numbers))[-_DEPTH:]
