"""The one thread of a process that encodes and writes records, and the bounded queue that feeds it."""

import os
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gradhooks.telemetry.rank_file import RankFile

PERIOD = 0.25
"""Seconds between writes. Each wake-up takes the GIL from training, and a killed rank loses this much."""
FLUSH_TIMEOUT = 5.0
LIMITS = {"span": 20_000, "step": 40_000}
"""A kind is dropped once the queue holds this many records and bucket timings. Spans give way first."""
LIMIT = 41_000


@dataclass
class _Flush:
    """A place in the queue. `done` is set once all that is ahead of it is written."""

    stop: bool
    done: threading.Event = field(default_factory=threading.Event)
    thread: threading.Thread | None = None  # the one that got this far


class Writer:
    """Its thread runs from a `put` to the next `stop`."""

    def __init__(self) -> None:
        self._queue: deque[tuple[RankFile, Mapping[str, Any]] | _Flush] = deque()
        self._weight = 0
        self._wake = threading.Event()
        self._running = threading.Lock()  # held for the thread, so that there is one. Nobody waits for it.
        self._pid = os.getpid()

    def put(self, file: RankFile, record: Mapping[str, Any]) -> None:
        """Waits for no lock that its caller could hold, so it is safe in a signal handler or a finalizer."""
        if self._weight >= LIMITS.get(record["kind"], LIMIT):
            file.dropped["queue"] += 1
            return
        self._weight += 1 + len(record.get("buckets", ()))
        self._queue.append((file, record))
        self._start()

    def flush(self) -> None:
        """Wait for what is queued, but not for ever: a disk may hang."""
        self._wait_for(_Flush(stop=False))

    def stop(self) -> None:
        """Flush and end the thread. If the disk outlasts the wait, the thread ends once it has written."""
        deadline = time.monotonic() + FLUSH_TIMEOUT
        flush = _Flush(stop=True)
        self._wait_for(flush)
        if flush.thread is not None:
            flush.thread.join(max(deadline - time.monotonic(), 0))

    def _wait_for(self, flush: _Flush) -> None:
        if sys.is_finalizing() or not (self._queue or self._running.locked()):
            return
        self._queue.append(flush)
        self._wake.set()
        if self._start():
            flush.done.wait(FLUSH_TIMEOUT)
        elif self._running.acquire(blocking=False):
            try:
                self._drain()
            finally:
                self._running.release()

    def _start(self) -> bool:
        """Start the thread unless it runs. False if it cannot be, which leaves the writing to a flush."""
        if not self._running.acquire(blocking=False):
            return True
        # A forked child must not write to its parent's files, and a thread started in shutdown never runs.
        if os.getpid() == self._pid and not sys.is_finalizing():
            with suppress(RuntimeError):  # no thread is to be had, as in an exit handler from Python 3.12
                threading.Thread(target=self._run, name="gradhooks-telemetry", daemon=True).start()
                return True
        self._running.release()
        return False

    def _run(self) -> None:
        try:
            flushes: list[_Flush] = []
            while not any(flush.stop for flush in flushes):
                self._wake.wait(PERIOD)
                self._wake.clear()
                flushes = self._drain(threading.current_thread())
        finally:
            self._running.release()
        if self._queue:  # put behind the stop, while this thread still counted as running
            self._start()

    def _drain(self, thread: threading.Thread | None = None) -> list[_Flush]:
        self._weight = 0
        batches = defaultdict(list)
        flushes = []
        for _ in range(len(self._queue)):
            item = self._queue.popleft()
            if isinstance(item, _Flush):
                flushes.append(item)
            else:
                batches[item[0]].append(item[1])
        for file, records in batches.items():
            file.write(records)
        for flush in flushes:
            flush.thread = thread
            flush.done.set()
        return flushes
