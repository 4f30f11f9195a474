"""One wrapper's figures on this rank, over its latest steps."""

from collections import deque
from statistics import median

from gradhooks.telemetry.records import BucketTiming, StepRecord

WINDOW = 100
PHASES = ("step_ms", "before_forward_ms", "forward_ms", "backward_ms", "exposed_ms")


def exposed_ms(record: StepRecord) -> float:
    """All of communication that backward did not hide: the waiting, and the CPU that it took."""
    return record["exposed_ms"] + record["forward_wait"] + record.get("contention_ms", 0.0)


def phases(record: StepRecord) -> tuple[float, float, float, float, float]:
    """A step's length, and the four parts that add up to it, in the order of `PHASES`."""
    return (
        record["end"],
        record["forward_start"],
        record["backward_start"] - record["forward_start"] - record["forward_wait"],
        record["backward_end"] - record["backward_start"] - record.get("contention_ms", 0.0),
        exposed_ms(record),
    )


class Stats:
    def __init__(self) -> None:
        self.model = 0
        self.steps = 0
        self.total_step_ms = self.total_exposed_ms = 0.0
        self._recent: deque[tuple[float, ...]] = deque(maxlen=WINDOW)
        self._buckets: list[BucketTiming] = []  # of the latest step that timed them
        self._extra_bytes = 0

    def add(self, record: StepRecord) -> None:
        times = phases(record)
        self._buckets, self._extra_bytes = record["buckets"] or self._buckets, record["extra_bytes"]
        self._recent.append(times)
        self.model = record["model"]
        self.steps += 1
        self.total_step_ms += times[0]
        self.total_exposed_ms += times[-1]

    def figures(self) -> dict[str, float]:
        """Flat and numeric, with the same keys before the first step, so that any logger takes it."""
        recent = self._recent.copy() or [(0.0,) * len(PHASES)]
        medians = {
            name: round(median(column), 3)
            for name, column in zip(PHASES, zip(*recent, strict=True), strict=True)
        }
        buckets = self._buckets
        return {
            "steps": self.steps,
            **medians,
            "exposed_share": medians["exposed_ms"] / medians["step_ms"] if medians["step_ms"] else 0.0,
            "buckets": len(buckets),
            "bytes": sum(b["bytes"] for b in buckets) + self._extra_bytes,
        }
