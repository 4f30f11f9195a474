"""CUDA's lane: a side stream. Nothing here makes the host wait for the device."""

from collections import deque
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

import torch

from gradhooks.transport.base import Transport
from gradhooks.transport.lane import Job, Lane, Stamp, Transfer


class StreamLane(Lane):
    """`cuda` is `torch.cuda`, or a stand-in with its streams and events."""

    runs_behind_host = True

    def __init__(self, device: torch.device, cuda: Any = torch.cuda) -> None:
        self._device, self._cuda = device, cuda
        # High priority, so that a transfer does not queue behind backward's large kernels.
        self._side = cuda.Stream(device, priority=-1)
        self._producers: set[Any] = set()
        self._unfinished: deque[Transfer] = deque()

    def before_fill(self, tensors: Iterable[torch.Tensor | None]) -> None:
        current = self._cuda.current_stream(self._device)
        self._producers.add(current)
        if len(self._producers) == 1:
            return
        for producer in self._producers - {current}:
            # Protects gradients, and earlier parts of the bucket, that another stream is still writing.
            current.wait_stream(producer)
        for tensor in tensors:
            if tensor is not None and not tensor.is_sparse:
                tensor.record_stream(current)  # or its own stream could reuse the memory while this one reads

    def share(self, buffer: torch.Tensor) -> None:
        buffer.record_stream(self._side)

    def submit(self, job: Job, transport: Transport, track: int, label: str) -> Transfer:
        transfer = Transfer(label, self.now())
        # Protects the job's input, which the caller's stream is still filling.
        self._side.wait_event(transfer.launched)
        with self._cuda.stream(self._side), torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            transfer.started = self.now()
            job(transport)
            transfer.finished = self.now()
        self._unfinished.append(transfer)
        return transfer

    def join(self, seconds: float) -> bool:
        # Protects the jobs' results, which the caller's stream reads next, and their inputs, which it frees.
        self._cuda.current_stream(self._device).wait_stream(self._side)
        self._producers.clear()
        while self._unfinished and self._unfinished[0].finished.query():
            self._unfinished.popleft()
        return True

    def oldest(self) -> Transfer | None:
        return next((transfer for transfer in self._unfinished.copy() if not transfer.finished.query()), None)

    def backlog(self) -> int:
        return sum(not transfer.launched.query() for transfer in self._unfinished.copy())

    def now(self) -> Stamp:
        event = self._cuda.Event(enable_timing=True)
        event.record(self._cuda.current_stream(self._device))
        return event

    def passed(self, stamp: Stamp) -> bool:
        return bool(stamp.query())

    def elapsed_ms(self, start: Stamp, end: Stamp) -> float:
        return float(start.elapsed_time(end))

    def arrival_clock(self, timed: bool) -> Callable[[], Stamp]:
        note, current_stream, device = self._producers.add, self._cuda.current_stream, self._device
        read = self.now if timed else perf_counter

        def clock() -> Stamp:
            note(current_stream(device))
            return read()

        return clock
