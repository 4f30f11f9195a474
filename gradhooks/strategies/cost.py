"""The cost model that the planner and the report's predictions share. Times are ms."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Link:
    """One all-reduce among the job's ranks takes `latency_ms + nbytes * ms_per_byte`."""

    latency_ms: float
    ms_per_byte: float

    def time(self, nbytes: int) -> float:
        return self.latency_ms + nbytes * self.ms_per_byte

    def capacity(self, ms: float) -> float:
        """The bytes that one all-reduce can move in that time. Negative if not even an empty one fits."""
        return (ms - self.latency_ms) / max(self.ms_per_byte, 1e-18)


def finish_time(buckets: Iterable[tuple[float, int]], link: Link) -> float:
    """When the last of these (ready time, bytes) ends, if the link takes them one by one in order."""
    free = 0.0
    for ready, nbytes in buckets:
        free = max(free, ready) + link.time(nbytes)
    return free
