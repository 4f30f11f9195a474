"""The CPU's lane: one thread for each track."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from time import perf_counter

import torch

from gradhooks.transport.base import Transport
from gradhooks.transport.lane import Job, Lane, Transfer


class ThreadLane(Lane):
    def __init__(self, tracks: int) -> None:
        self._queues: list[SimpleQueue[tuple[Job, Transport, Transfer] | None]] = []
        self._threads = []
        self._unfinished: dict[int, Transfer] = {}
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        for track in range(tracks):
            self._queues.append(SimpleQueue())
            name = f"gradhooks-lane-{track}"
            self._threads.append(threading.Thread(target=self._work, args=(track,), name=name, daemon=True))
            self._threads[-1].start()

    def submit(self, job: Job, transport: Transport, track: int, label: str) -> Transfer:
        transfer = Transfer(label, perf_counter())
        self._unfinished[id(transfer)] = transfer
        self._queues[track].put((job, transport, transfer))
        return transfer

    def join(self, seconds: float) -> bool:
        with self._changed:
            done = self._changed.wait_for(lambda: self._error or not self._unfinished, seconds)
        if self._error is not None:
            raise self._error
        return bool(done)

    def oldest(self) -> Transfer | None:
        return next(iter(self._unfinished.copy().values()), None)

    def now(self) -> float:
        return perf_counter()

    def passed(self, stamp: float) -> bool:
        return True

    def elapsed_ms(self, start: float, end: float) -> float:
        return (end - start) * 1e3

    def arrival_clock(self, timed: bool) -> Callable[[], float]:
        return perf_counter

    def close(self) -> None:
        for queue in self._queues:
            queue.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(2)

    def _work(self, track: int) -> None:
        torch.set_grad_enabled(False)
        while self._run(self._queues[track].get()):
            pass

    def _run(self, item: tuple[Job, Transport, Transfer] | None) -> bool:
        if item is None:
            return False
        job, transport, transfer = item
        transfer.started = perf_counter()
        try:
            job(transport)
        except BaseException as error:
            # The track's later jobs would pair with the wrong ones on other ranks, so it stops here.
            with self._changed:
                self._error = self._error or error
                self._changed.notify_all()
            return False
        transfer.finished = perf_counter()
        with self._changed:
            del self._unfinished[id(transfer)]
            if not self._unfinished:
                self._changed.notify_all()
        return True
