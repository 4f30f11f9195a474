"""One wrapper's figures on this rank, over its latest steps."""

from collections import deque
from math import ceil
from statistics import fmean, median

from gradhooks.telemetry.records import BucketTiming, StepRecord

WINDOW = 100
START_UP_STEPS = 2
"""The first steps compile and allocate, which no later one does, so means leave them out."""
PHASES = ("step_ms", "before_forward_ms", "forward_ms", "backward_ms", "exposed_ms")
SAMPLED = ("grad_norm", "own_grad_norm", "memory_bytes")
MEANS = ("mean_step_ms", "input_ms", "optimizer_ms", "collective_ms", "gather_ms")


def exposed_ms(record: StepRecord) -> float:
    """All of communication that backward did not hide: the waiting, and the CPU that it took."""
    waited = record["exposed_ms"] + record["forward_wait"] + sum(record.get("reduction_ms", ()))
    return waited + record.get("contention_ms", 0.0)


def phases(record: StepRecord) -> tuple[float, float, float, float, float]:
    """A step's length, and the four parts that add up to it, in the order of `PHASES`."""
    before, in_forward, in_backward = record.get("reduction_ms", (0.0, 0.0, 0.0))
    return (
        record["end"],
        record["forward_start"] - before,
        record["backward_start"] - record["forward_start"] - record["forward_wait"] - in_forward,
        record["backward_end"] - record["backward_start"] - record.get("contention_ms", 0.0) - in_backward,
        exposed_ms(record),
    )


def _averaged(record: StepRecord) -> tuple[float, ...]:
    """In the order of `MEANS`."""
    own = record.get("input_ms", record["forward_start"]), record.get("optimizer_ms", 0.0)
    return record["end"], *own, sum(record.get("collective_ms", ())), sum(record.get("gather_ms", ()))


class Stats:
    def __init__(self) -> None:
        self.model = 0
        self.steps = self.nonfinite = self.overflows = 0
        self.total_step_ms = self.total_exposed_ms = self.total_input_ms = 0.0
        self._settled: deque[tuple[float, ...]] = deque(maxlen=WINDOW)
        self._recent: deque[tuple[float, ...]] = deque(maxlen=WINDOW)
        self._buckets: list[BucketTiming] = []  # of the latest step that timed them
        self._extra_bytes, self._latest = 0, -1
        self.sampled: dict[str, float] = dict.fromkeys(SAMPLED, 0.0)  # the latest of each

    def add(self, record: StepRecord) -> None:
        """A record replaces any earlier records of its own step, and of later steps."""
        times, averaged = phases(record), _averaged(record)
        self._forget(self._latest + 1 - record["step"])
        self._latest = record["step"]
        self._buckets, self._extra_bytes = record["buckets"] or self._buckets, record["extra_bytes"]
        self._recent.append(times)
        if self.steps <= START_UP_STEPS:
            self._settled.clear()
        self._settled.append(averaged)
        self.total_input_ms += averaged[1]
        self.model = record["model"]
        self.steps += 1
        self.total_step_ms += times[0]
        self.total_exposed_ms += times[-1]

    def _forget(self, steps: int) -> None:
        """The totals stay as they are, since a counter must not go down."""
        self.steps -= min(max(steps, 0), self.steps)
        for window in (self._recent, self._settled):
            for _ in range(min(steps, len(window))):
                window.pop()

    def add_nonfinite(self, overflow: bool) -> bool:
        """False for what only follows from an earlier fault."""
        is_news = not self.nonfinite
        self.overflows += overflow
        self.nonfinite += not overflow
        return is_news

    def figures(self) -> dict[str, float]:
        """Flat and numeric, with the same keys before the first step, so that any logger takes it."""
        recent = self._recent.copy() or [(0.0,) * len(PHASES)]
        medians = {
            name: round(median(column), 3)
            for name, column in zip(PHASES, zip(*recent, strict=True), strict=True)
        }
        columns = list(zip(*(self._settled.copy() or [(0.0,) * len(MEANS)]), strict=True))
        buckets, lengths = self._buckets, sorted(columns[0])
        return {
            "steps": self.steps,
            **medians,
            **{name: round(fmean(column), 3) for name, column in zip(MEANS, columns, strict=True)},
            "p99_step_ms": lengths[ceil(0.99 * len(lengths)) - 1],
            **self.sampled,
            "nonfinite": self.nonfinite,
            "overflows": self.overflows,
            "exposed_share": medians["exposed_ms"] / medians["step_ms"] if medians["step_ms"] else 0.0,
            "buckets": len(buckets),
            "bytes": sum(b["bytes"] for b in buckets) + self._extra_bytes,
        }
