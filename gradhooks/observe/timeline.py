"""Turn time stamps into a record for each backward pass. CUDA's stamps can be read only some steps later."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, MutableSequence, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from gradhooks.buckets.layout import Bucket
from gradhooks.comm.stream import Clock, Readback, Stamp, Work
from gradhooks.observe import loop
from gradhooks.observe.step_records import costliest_sites
from gradhooks.observe.stopwatch import Laps, Phase, Stopwatch
from gradhooks.planning.samples import Sample
from gradhooks.telemetry.records import BucketTiming, StepRecord

_LAST_WAIT = 1.0  # seconds


class Transfer(NamedTuple):
    bucket: Bucket
    work: Work
    ready: Stamp
    last: str  # the parameter that came last
    launch_seconds: float  # of the host


@dataclass
class Details:
    """What a sampled step keeps besides. The fields after `sink` are filled only in profiled steps."""

    transfers: Sequence[Transfer]
    sink: MutableSequence[Sample] | None  # where the planner wants the sample
    arrivals: Mapping[str, Stamp] = field(default_factory=dict)
    dense_arrivals: Mapping[str, Stamp] = field(default_factory=dict)
    row_bytes: Mapping[str, int] = field(default_factory=dict)
    walk_ms: float = 0.0
    probe: Work | None = None
    host_ms: float = 0.0
    largest: tuple[Sequence[str], Readback] | None = None  # gradients, and the magnitude of each
    is_accumulated: bool = False


@dataclass
class _Step:
    time: float = 0.0
    forward_start: Stamp = None
    forward_end: Stamp = None
    backward_start: Stamp = None
    backward_end: Stamp = None
    end: Stamp = None
    contention: float = 0.0
    step: int = 0
    plan: int = 0
    extra_bytes: int = 0
    cut_off_bytes: int = 0
    details: Details | None = None
    laps: Laps = field(default_factory=Laps)

    def starts(self) -> list[Stamp]:
        """Of its laps. The first is the step's own."""
        return [stamp for _, _, stamp in self.laps.begun]

    def moments(self) -> list[Stamp]:
        start = self.backward_start
        return [self.forward_start or start, self.forward_end or start, start, self.backward_end, self.end]


def _cpu_clocks() -> tuple[float, float, float]:
    return time.perf_counter(), time.thread_time(), time.process_time()


def _by_place(waits: Mapping[Phase, float]) -> list[float]:
    """Before forward, in forward, in backward."""
    before = waits["before_forward"] + waits["optimizer"] + waits["no_grad"]
    return [round(ms, 3) for ms in (before, waits["forward"], waits["backward"])]


class Timeline:
    """Every moment and every wait is on `clock`, so that the parts of a step add up."""

    def __init__(self, model: int, clock: Clock) -> None:
        self.clock, self._model = clock, model
        self.stopwatch = Stopwatch(clock)
        self._step = _Step()
        self._unread: deque[_Step] = deque()
        self._cpu = _cpu_clocks()

    def forward_began(self) -> None:
        stamp = self._enter("forward")
        self._step.forward_start = self._step.forward_start or stamp

    @contextmanager
    def waiting_in_forward(self) -> Iterator[None]:
        self._enter("forward_wait")
        yield
        self._enter("forward")

    def forward_ended(self) -> None:
        self._step.forward_end = self._enter("forward")

    def backward_began(self) -> None:
        self._step.backward_start = self._enter("backward")
        if not self.clock.runs_behind_host:
            self._cpu = _cpu_clocks()

    def backward_ended(self, packing_seconds: float) -> None:
        self._step.backward_end = self._enter("exposed")
        if not self.clock.runs_behind_host:
            wall, own, process = (now - then for now, then in zip(_cpu_clocks(), self._cpu, strict=True))
            # Time off the CPU is the reduction's doing only as far as this process's other threads used it.
            self._step.contention = max(min(wall - own, process - own), 0.0) + packing_seconds

    def step_ended(
        self, number: int, plan: int, extra_bytes: int, cut_off_bytes: int, details: Details | None
    ) -> None:
        step = self._step
        (step.laps, step.end), step.step, step.plan = self.stopwatch.next_step(), number, plan
        step.extra_bytes, step.cut_off_bytes, step.details = extra_bytes, cut_off_bytes, details
        self._unread.append(step)
        self._step = _Step(time.time())
        loop.announce("before_forward", self.stopwatch)

    def discard(self) -> None:
        self._step = _Step()
        self.stopwatch.reset()
        loop.announce("before_forward", self.stopwatch)

    def read(self) -> Iterator[StepRecord]:
        """The steps whose stamps have become readable. Their samples go to the planner."""
        while self._unread and self._is_readable(self._unread[0]):
            step = self._unread.popleft()
            record = self._record(step)
            if step.details is not None and step.details.sink is not None:
                step.details.sink.append(self._sample(record, step.backward_start, step.details))
            self.clock.recycle(step.starts())  # not the end, at which the next step starts
            yield record

    def await_device(self) -> None:
        """Once training is over, give the device a moment to finish the last step."""
        deadline = time.monotonic() + _LAST_WAIT
        while self._unread and not self._is_readable(self._unread[-1]) and time.monotonic() < deadline:
            time.sleep(0.001)

    def _enter(self, phase: Phase) -> Stamp:
        self._step.time = self._step.time or time.time()
        loop.announce(phase, self.stopwatch)
        return self.stopwatch.enter(phase)

    def _is_readable(self, step: _Step) -> bool:
        probe = [step.details.probe.finished] if step.details and step.details.probe else []
        return self.clock.passed(dict.fromkeys([step.end, *step.starts(), *step.moments(), *probe]))

    def _record(self, step: _Step) -> StepRecord:
        starts = step.starts()
        origin, stamps = starts[0], list({*starts, *step.moments()})
        times = dict(zip(stamps, self._after(origin, stamps), strict=True))
        forward_start, forward_end, backward_start, backward_end, end = map(times.__getitem__, step.moments())
        # A lap on another stream may seem to start before the one ahead of it.
        edges = accumulate([*(min(times[stamp], end) for stamp in starts), end], max)
        lengths = [ended - began for began, ended in pairwise(edges)]
        own, shared, gather, reduction = (defaultdict[Phase, float](float) for _ in range(4))
        by_wait = {None: own, "collective": shared, "gather": gather, "reduction": reduction}
        for (phase, waiting, _), length in zip(step.laps.begun, lengths, strict=True):
            by_wait[waiting][phase] += length
        record: StepRecord = {
            "kind": "step",
            "model": self._model,
            "step": step.step,
            "plan": step.plan,
            "time": round(step.time, 6),
            "forward_start": forward_start,
            "forward_wait": round(own["forward_wait"], 3),
            "forward_end": forward_end,
            "backward_start": backward_start,
            "backward_end": backward_end,
            "end": end,
            "exposed_ms": round(end - backward_end, 3),
            "extra_bytes": step.extra_bytes,
            "input_ms": own["before_forward"],
            "optimizer_ms": own["optimizer"],
            "buckets": [self._timing(origin, each) for each in step.details.transfers]
            if step.details
            else [],
        }
        if not self.clock.runs_behind_host:
            record["contention_ms"] = round(step.contention * 1e3, 3)
        if step.cut_off_bytes:
            record["cut_off_bytes"] = step.cut_off_bytes
        if shared:
            record["collective_ms"] = _by_place(shared)
        if gather:
            record["gather_ms"] = _by_place(gather)
        if reduction:
            record["reduction_ms"] = _by_place(reduction)
        if own["no_grad"]:
            record["no_grad_ms"] = own["no_grad"]
        if sites := step.laps.sites:
            record["sites"] = costliest_sites((site, 1, lengths[index]) for index, site in sites.items())
        if step.laps.gc_seconds:
            record["gc_ms"] = step.laps.gc_seconds * 1e3
        if places := step.laps.places:
            record["places"] = {phase: list(seen.most_common(1)[0][0]) for phase, seen in places.items()}
        return record

    def _timing(self, origin: Stamp, transfer: Transfer) -> BucketTiming:
        bucket, work = transfer.bucket, transfer.work
        ready, launched, started, finished = self._after(
            origin, [transfer.ready, work.launched, work.started, work.finished]
        )
        return {
            "index": bucket.index,
            "bytes": bucket.plan.nbytes,
            "ready": ready,
            "launched": launched,
            "started": started,
            "finished": finished,
            "last": transfer.last,
        }

    def _sample(self, record: StepRecord, began: Stamp, details: Details) -> Sample:
        ready, dense_ready = (
            dict(zip(stamps, self._after(began, list(stamps.values())), strict=True))
            for stamps in (details.arrivals, details.dense_arrivals)
        )
        probe = details.probe
        [latency] = self.clock.elapsed_ms(probe.started, [probe.finished]) if probe else [0.0]
        largest = (
            dict(zip(details.largest[0], details.largest[1].value() or (), strict=False))
            if details.largest
            else {}
        )
        return Sample(
            record,
            ready,
            dense_ready,
            details.row_bytes,
            details.walk_ms,
            latency,
            details.host_ms,
            largest,
            details.is_accumulated,
        )

    def _after(self, origin: Stamp, stamps: list[Stamp]) -> list[float]:
        return [round(ms, 3) for ms in self.clock.elapsed_ms(origin, stamps)]
