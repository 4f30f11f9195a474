"""The one thread of a process that encodes and writes records, and the bounded queue that feeds it."""

import threading
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

from gradhooks.telemetry.rank_file import RankFile

PERIOD = 0.25
"""Seconds between writes. Each wake-up takes the GIL from training, and a killed rank loses this much."""
FLUSH_TIMEOUT = 5.0
LIMITS = {"span": 20_000, "step": 40_000}
"""A kind is dropped once the queue holds this many records and bucket timings. Spans give way first."""
LIMIT = 41_000


class Writer:
    def __init__(self) -> None:
        # Appending to a deque takes no lock, so `put` is safe in a signal handler or a finalizer.
        self._queue: deque[tuple[RankFile, Mapping[str, Any]] | threading.Event] = deque()
        self._weight = 0
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="gradhooks-telemetry", daemon=True)
        self._thread.start()

    def put(self, file: RankFile, record: Mapping[str, Any]) -> None:
        if self._weight >= LIMITS.get(record["kind"], LIMIT):
            file.dropped["queue"] += 1
            return
        self._weight += 1 + len(record.get("buckets", ()))
        self._queue.append((file, record))

    def flush(self) -> None:
        """Wait for what is queued, but not for ever: a disk may hang."""
        if self._thread.is_alive():
            done = threading.Event()
            self._queue.append(done)
            self._wake.set()
            done.wait(FLUSH_TIMEOUT)

    def _run(self) -> None:
        while True:
            self._wake.wait(PERIOD)
            self._wake.clear()
            self._drain()

    def _drain(self) -> None:
        self._weight = 0
        batches = defaultdict(list)
        waiting = []
        for _ in range(len(self._queue)):
            item = self._queue.popleft()
            if isinstance(item, threading.Event):
                waiting.append(item)
            else:
                batches[item[0]].append(item[1])
        for file, records in batches.items():
            file.write(records)
        for done in waiting:
            done.set()
