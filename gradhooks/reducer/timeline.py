"""Turn one wrapper's time stamps into step records. CUDA's stamps can be read only some steps later."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gradhooks.bucket import Bucket
from gradhooks.telemetry.records import BucketTiming, StepRecord
from gradhooks.transport.lane import Lane, Stamp, Transfer


@dataclass
class Stamps:
    """One step's marks on the lane's clock."""

    origin: Stamp = None
    time: float = 0.0
    forward_start: Stamp = None
    forward_end: Stamp = None
    forward_wait: float = 0.0
    backward_start: Stamp = None
    backward_end: Stamp = None
    contention: float = 0.0
    end: Stamp = None
    step: int = 0
    plan: int = 0
    extra_bytes: int = 0
    buckets: list[tuple[int, int, Stamp, str, Transfer]] = field(default_factory=list)
    # Only in the steps that the planner profiles:
    arrivals: dict[str, Stamp] = field(default_factory=dict)
    dense_arrivals: dict[str, Stamp] = field(default_factory=dict)
    probe: Transfer | None = None


@dataclass(frozen=True)
class Sample:
    """A step's record, and what the planner wants besides, in ms after backward began."""

    record: StepRecord
    ready: dict[str, float]
    dense_ready: dict[str, float]
    latency: float | None


def _clocks() -> tuple[float, float, float]:
    return time.perf_counter(), time.thread_time(), time.process_time()


class Timeline:
    def __init__(self, model: int, lane: Lane) -> None:
        self.model, self.lane = model, lane
        self.stamps = Stamps()
        self._unread: deque[Stamps] = deque()
        self._clocks = _clocks()

    def mark(self) -> Stamp:
        stamp = self.lane.now()
        if self.stamps.origin is None:
            self.stamps.origin, self.stamps.time = stamp, time.time()
        return stamp

    def forward_began(self) -> None:
        if self.stamps.forward_start is None:
            self.stamps.forward_start = self.mark()

    def forward_ended(self) -> None:
        self.stamps.forward_end = self.mark()

    def backward_began(self) -> None:
        self.stamps.backward_start, self._clocks = self.mark(), _clocks()

    def backward_ended(self, buckets: Sequence[Bucket]) -> None:
        self.stamps.backward_end = self.mark()
        wall, own, process = (now - then for now, then in zip(_clocks(), self._clocks, strict=True))
        # Time off the CPU is the reduction's doing only as far as this process's other threads used it.
        displaced = max(min(wall - own, process - own), 0.0)
        self.stamps.contention = displaced + sum(bucket.fill_seconds for bucket in buckets)

    def step_ended(self, step: int, plan: int, buckets: Sequence[Bucket], extra_bytes: int) -> Stamps:
        stamps = self.stamps
        stamps.end, stamps.step, stamps.plan, stamps.extra_bytes = self.mark(), step, plan, extra_bytes
        stamps.buckets = [
            (
                bucket.index,
                bucket.nbytes,
                bucket.ready or bucket.transfer.launched,
                bucket.last,
                bucket.transfer,
            )
            for bucket in buckets
            if bucket.transfer is not None and bucket.route.lane is self.lane
        ]
        self._unread.append(stamps)
        self.stamps = Stamps(origin=stamps.end, time=time.time())
        return stamps

    def discard(self) -> None:
        self.stamps = Stamps()

    def read(self) -> Iterator[Sample]:
        """The steps whose stamps have become readable."""
        while self._unread:
            stamps = self._unread[0]
            if not self.lane.passed(stamps.end) or (
                stamps.probe and not self.lane.passed(stamps.probe.finished)
            ):
                return
            self._unread.popleft()
            ms, began, probe = self.lane.elapsed_ms, stamps.backward_start, stamps.probe
            yield Sample(
                self._record(stamps),
                {name: ms(began, stamp) for name, stamp in stamps.arrivals.items()},
                {name: ms(began, stamp) for name, stamp in stamps.dense_arrivals.items()},
                ms(probe.started, probe.finished) if probe else None,
            )

    def _record(self, stamps: Stamps) -> StepRecord:
        def at(stamp: Stamp) -> float:
            return round(self.lane.elapsed_ms(stamps.origin, stamp or stamps.backward_start), 3)

        buckets: list[BucketTiming] = [
            {
                "index": index,
                "bytes": nbytes,
                "ready": at(ready),
                "launched": at(transfer.launched),
                "started": at(transfer.started),
                "finished": at(transfer.finished),
                "last": last,
            }
            for index, nbytes, ready, last, transfer in stamps.buckets
        ]
        record: StepRecord = {
            "kind": "step",
            "model": self.model,
            "step": stamps.step,
            "plan": stamps.plan,
            "time": round(stamps.time, 6),
            "forward_start": at(stamps.forward_start),
            "forward_wait": round(stamps.forward_wait * 1e3, 3),
            "forward_end": at(stamps.forward_end),
            "backward_start": at(stamps.backward_start),
            "backward_end": at(stamps.backward_end),
            "end": at(stamps.end),
            "exposed_ms": round(self.lane.elapsed_ms(stamps.backward_end, stamps.end), 3),
            "extra_bytes": stamps.extra_bytes,
            "buckets": buckets,
        }
        if not self.lane.runs_behind_host:
            record["contention_ms"] = round(stamps.contention * 1e3, 3)
        return record
