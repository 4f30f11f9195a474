"""The cost model that the planner and the report's predictions share. Times are ms."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

SMALLEST_TABLE_BYTES = 1 << 20  # a smaller embedding is never worth splitting
# The new weights of a sharded optimizer travel in buckets of this size. The layers of the last bucket are
# computed only after the whole gather, and a CPU takes long over them.
GATHER_BUCKET_BYTES = {"cpu": 4 << 20, "cuda": 32 << 20}


@dataclass(frozen=True)
class Link:
    """One all-reduce among the job's ranks takes `latency_ms + nbytes * ms_per_byte`."""

    latency_ms: float
    ms_per_byte: float
    host_ms: float = 0.0
    """What each all-reduce takes from the host, whatever its size. No overlap hides that."""
    ranks: int = 2
    scatters: bool = False
    """Whether buckets are reduce-scattered. The times are then those of a reduce-scatter."""

    def time(self, nbytes: int) -> float:
        return self.latency_ms + nbytes * self.ms_per_byte

    def capacity(self, ms: float) -> float:
        """The bytes that one all-reduce can move in that time. Negative if not even an empty one fits."""
        return (ms - self.latency_ms) / max(self.ms_per_byte, 1e-18)


def compact_share(ranks: int, scatters: bool = False) -> float:
    """The bytes that a bucket with a compact first hop sends, as a share of what it would without."""
    return 0.5 if ranks == 2 or scatters else 0.75


def wire_bytes(nbytes: int, compact: str | None, ranks: int, scatters: bool = False) -> int:
    """The size of the plain bucket that sends as much as these gradients do."""
    return round(nbytes * compact_share(ranks, scatters)) if compact else nbytes


def gather_bytes(nbytes: float, ranks: int, scatters: bool = False) -> float:
    """The size of the plain bucket that sends as much as a gather of `nbytes` from each rank.

    A gather sends each byte to ranks - 1 peers. That is `ranks` times what a reduce-scatter does, and an
    all-reduce sends twice as much as a reduce-scatter.
    """
    return nbytes * ranks / (1 if scatters else 2)


def finish_time(buckets: Iterable[tuple[float, int]], link: Link) -> float:
    """When the last of these (ready time, bytes) ends, if the link takes them one by one in order."""
    free = 0.0
    for ready, nbytes in buckets:
        free = max(free, ready) + link.time(nbytes)
    return free


def step_cost(buckets: Sequence[tuple[float, int]], link: Link) -> float:
    """The part of a step that bucket edges decide: when the last bucket ends, plus the host time of all."""
    return finish_time(buckets, link) + link.host_ms * len(buckets)
