"""The CPU's communication stream: side threads, each with a queue of its own."""

import threading
from collections.abc import Iterable
from queue import SimpleQueue
from time import perf_counter, thread_time

import torch

from gradhooks._torch.profiler import begin_profiler_span, profiler_is_on
from gradhooks.comm.stream import Clock, CommStream, Job, Work
from gradhooks.comm.transport import Transport
from gradhooks.comm.waits import Waits

_Item = tuple[Job, Transport, Work]


class HostClock(Clock):
    def now(self) -> float:
        return perf_counter()

    def passed(self, stamps: Iterable[float]) -> bool:
        return True

    def elapsed_ms(self, start: float, ends: Iterable[float]) -> list[float]:
        return [(end - start) * 1e3 for end in ends]


def _profiled(job: Job, name: str) -> Job:
    """torch.profiler does not follow side threads, so the span begins on the caller's."""
    end = begin_profiler_span(name)

    def run(transport: Transport) -> float | None:
        try:
            return job(transport)
        finally:
            end()

    return run


class SideThreads(CommStream):
    """Every job is timed, since that costs nothing here."""

    def __init__(self, count: int, waits: Waits) -> None:
        self.clock, self._waits = HostClock(), waits
        self._queues: list[SimpleQueue[_Item | None]] = [SimpleQueue() for _ in range(count)]
        self._unfinished: dict[Work, None] = {}
        self._awaited: Work | None = None
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self._threads = [
            threading.Thread(target=self._serve, args=(queue,), name=f"gradhooks-comm-{index}", daemon=True)
            for index, queue in enumerate(self._queues)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, job: Job, transport: Transport, index: int, label: str, timed: bool) -> Work:
        work = Work(self, label, perf_counter())
        if profiler_is_on():
            job = _profiled(job, f"gradhooks {transport.name}: {label}")
        self._unfinished[work] = None
        self._queues[index].put((job, transport, work))
        return work

    def wait(self, work: Work | None = None) -> None:
        self._awaited = work
        if not self._is_over() or self._error:
            self._waits.until(self._wait_a_little, "a transfer")

    def oldest(self) -> Work | None:
        return next(iter(self._unfinished.copy()), None)

    def close(self) -> None:
        for queue in self._queues:
            queue.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(2)

    def _is_over(self) -> bool:
        return self._awaited not in self._unfinished if self._awaited else not self._unfinished

    def _wait_a_little(self, seconds: float) -> bool:
        with self._changed:
            done = self._changed.wait_for(lambda: self._error or self._is_over(), seconds)
        if self._error is not None:
            raise self._error
        return bool(done)

    def _serve(self, queue: SimpleQueue[_Item | None]) -> None:
        torch.set_grad_enabled(False)
        while self._run(queue.get()):
            pass

    def _run(self, item: _Item | None) -> bool:
        if item is None:
            return False
        job, transport, work = item
        work.started, began = perf_counter(), thread_time()
        try:
            work.started += job(transport) or 0.0
        except BaseException as error:
            # This thread's later jobs would pair with the wrong ones on other ranks, so it stops here.
            with self._changed:
                self._error = self._error or error
                self._changed.notify_all()
            return False
        work.finished, work.cpu_seconds = perf_counter(), thread_time() - began
        with self._changed:
            del self._unfinished[work]
            if self._is_over():
                self._changed.notify_all()
        return True
