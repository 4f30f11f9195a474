"""CUDA's communication stream. Every wait between streams is here, and none makes the host wait."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from gradhooks._torch.cuda import StreamKey, relaxed_capture, stream_handle_reader, stream_key_reader
from gradhooks.comm.stream import Clock, CommStream, Job, Stamp, Work
from gradhooks.comm.transport import Transport

Event = Any


class _Streams(dict[StreamKey, torch.cuda.Stream]):
    """One device's streams by key, since torch takes microseconds to make the Python object anew."""

    def __init__(self, device: int) -> None:
        self.device, self._key = device, stream_key_reader()

    def __missing__(self, key: StreamKey) -> torch.cuda.Stream:
        stream = self[key] = torch.cuda.Stream(stream_id=key[0], device_index=key[1], device_type=key[2])
        return stream

    def current(self) -> torch.cuda.Stream:
        return self[self._key(self.device)]


class EventClock(Clock):
    runs_behind_host = True

    def __init__(self, streams: _Streams) -> None:
        self._streams = streams
        self._spare: deque[Event] = deque(maxlen=4096)

    def now(self) -> Stamp:
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record(self._streams.current())
        return event

    def passed(self, stamps: Iterable[Stamp]) -> bool:
        with relaxed_capture(self._streams.device):
            return all(stamp.query() for stamp in stamps)

    def elapsed_ms(self, start: Stamp, ends: Iterable[Stamp]) -> list[float]:
        with relaxed_capture(self._streams.device):
            return list(map(start.elapsed_time, ends))

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def recycle(self, stamps: Iterable[Stamp]) -> None:
        self._spare.extend(stamps)


def clock_of(device: torch.device) -> EventClock:
    return EventClock(_Streams(device.index))


@dataclass(slots=True, eq=False)
class _CudaWork(Work):
    events: tuple[Event, Event] | None = None
    """Its input is ready; it is done. None once the host knows that it is done."""


class CudaStream(CommStream):
    def __init__(self, device: torch.device) -> None:
        self._streams = _Streams(device.index)
        self.clock = EventClock(self._streams)
        # High priority, so that a transfer does not queue behind backward's large kernels.
        self._side = torch.cuda.Stream(device, priority=-1)
        self._producers: set[StreamKey] = set()  # the streams that have written gradients or buckets
        self._latest: _CudaWork | None = None  # until the caller has waited for it
        self._unfinished: deque[_CudaWork] = deque()
        self._spare: list[tuple[Event, Event]] = []
        self.device, self._current_key = device.index, stream_key_reader()
        self.current_handle: Callable[[int], int] = stream_handle_reader()

    def note_producer(self) -> None:
        self._producers.add(self._current_key(self.device))
        self.noted = self.current_handle(self.device)

    def before_reading(self, gradients: Iterable[torch.Tensor | None]) -> None:
        if self.current_handle(self.device) != self.noted:
            self.note_producer()
        if len(self._producers) == 1:
            return
        current = self._streams.current()
        for producer in {self._streams[key] for key in self._producers} - {current}:
            # Protects gradients, and earlier parts of the bucket, that another stream is still writing.
            current.wait_stream(producer)
        for gradient in gradients:
            if gradient is not None and not gradient.is_sparse:
                # Protects its memory, which its own stream could reuse while this one still reads it.
                gradient.record_stream(current)

    def submit(self, job: Job, transport: Transport, index: int, label: str, timed: bool) -> Work:
        self.before_reading(())  # another stream may have filled the job's input
        capturing = torch.cuda.is_current_stream_capturing()
        events = (
            self._spare.pop() if self._spare and not capturing else (torch.cuda.Event(), torch.cuda.Event())
        )
        work = self._latest = _CudaWork(self, label, self.clock.now() if timed else None, events=events)
        events[0].record(self._streams.current())
        # Protects the job's input, which the caller's stream is still filling.
        self._side.wait_event(events[0])
        with self._side:
            work.started = self.clock.now() if timed else None
            job(transport)
            work.finished = self.clock.now() if timed else None
        events[1].record(self._side)
        if capturing:
            transport.was_captured = True
        else:  # an event that a capture has recorded can never be queried
            self._unfinished.append(work)
        return work

    def wait(self, work: Work | None = None) -> None:
        work = work or self._latest
        if isinstance(work, _CudaWork) and work.events is not None:
            # Protects the jobs' results, which the caller's stream reads next, and the inputs that it frees.
            self._streams.current().wait_event(work.events[1])
        if work is self._latest:
            self._latest = self.noted = None
            self._producers.clear()
            self._reuse_events()

    def oldest(self) -> Work | None:
        return next(iter(self._not_past(1)), None)

    def backlog(self) -> int:
        return len(self._not_past(0))

    def current_key(self) -> StreamKey:
        return self._current_key(self.device)

    def produced_only_on(self, key: Hashable) -> bool:
        return self._producers | {self.current_key()} == {key}

    def callers_stream(self) -> torch.cuda.Stream:
        return self._streams.current()

    def _not_past(self, event: int) -> list[_CudaWork]:
        with relaxed_capture(self.device):
            pending = self._unfinished.copy()
            return [work for work in pending if (events := work.events) and not events[event].query()]

    def _reuse_events(self) -> None:
        with relaxed_capture(self.device):
            while self._unfinished and (events := self._unfinished[0].events) and events[1].query():
                self._unfinished.popleft().events = None
                self._spare.append(events)


@contextmanager
def in_order_with_default_streams(devices: Iterable[torch.device]) -> Iterator[None]:
    """Lightning wraps a model on a side stream, and then trains on the default stream with no wait."""
    gpus = {device for device in devices if device.type == "cuda"}
    pairs = [(torch.cuda.current_stream(each), torch.cuda.default_stream(each)) for each in gpus]
    pairs = [(side, default) for side, default in pairs if side != default]
    for side, default in pairs:
        # Protects the weights, which the default stream may still be initialising.
        side.wait_stream(default)
    yield
    for side, default in pairs:
        # Protects the gradient buffer and rank 0's weights, which the side stream is still writing.
        default.wait_stream(side)
