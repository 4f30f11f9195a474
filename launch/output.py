"""Reads a rank's output as it comes, so that a write never blocks, and keeps a bounded amount of it."""

import re
import threading
import time
from collections import deque
from typing import IO

from .events import Lines

BACKLOG_BYTES = 16 << 20  # for each stream; past it, the oldest lines go
LINE_BYTES = 1 << 20  # a longer line is cut into several
TAKE_BYTES = 1 << 20
TAIL_BYTES = 64 << 10
REDRAW_SECONDS = 5.0  # how often a progress bar that never ends its line is shown

_TORCH_PREFIX = re.compile(rb"^\[rank\d+\]: ?", re.MULTILINE)  # torch adds this to tracebacks


class Output:
    """One stream of one rank."""

    def __init__(self, rank: int, stderr: bool, stream: IO[bytes]) -> None:
        self._rank, self._stderr = rank, stderr
        self._lock = threading.Lock()
        self._chunks: deque[bytes] = deque()
        self._size = self._dropped = 0
        self._shown = time.monotonic()
        self.tail = b""
        self._thread = threading.Thread(target=self._read, args=(stream,), daemon=True)
        self._thread.start()

    def take(self) -> list[Lines]:
        """The oldest lines that wait, after a count of any that were dropped before them."""
        with self._lock:
            chunks, size = [], 0
            while self._chunks and size < TAKE_BYTES:
                chunks.append(self._chunks.popleft())
                size += len(chunks[-1])
            self._size -= size
            dropped, self._dropped = self._dropped, 0
        note = f"[{dropped} lines dropped: they came faster than they could be shown]\n".encode()
        data = (note if dropped else b"") + b"".join(chunks)
        return [Lines(self._rank, self._stderr, data)] if data else []

    def join(self) -> None:
        """Waits for the stream's end, which a child of the rank may hold off for good."""
        self._thread.join(1.0)

    def _read(self, stream: IO[bytes]) -> None:
        partial = b""
        with stream:
            while block := stream.read(1 << 16):
                whole, newline, partial = (partial + block).rpartition(b"\n")
                if newline:
                    self._keep(whole + newline)
                partial = self._shorten(partial)
        if partial:
            self._keep(partial + b"\n")

    def _shorten(self, partial: bytes) -> bytes:
        redrawn = b"\r" in partial[:-1]
        if len(partial) >= LINE_BYTES or (redrawn and time.monotonic() - self._shown > REDRAW_SECONDS):
            self._keep(partial + b"\n")
            return b""
        return partial

    def _keep(self, lines: bytes) -> None:
        if b"\r" in lines:  # show what a terminal would be left with
            lines = b"\n".join(line.rstrip(b"\r").rpartition(b"\r")[2] for line in lines.split(b"\n"))
        if self._stderr:
            lines = _TORCH_PREFIX.sub(b"", lines) if b"[rank" in lines else lines
            self.tail = (self.tail + lines)[-TAIL_BYTES:]
        self._shown = time.monotonic()
        with self._lock:
            if self._chunks and len(self._chunks[-1]) < 4096:  # a tiny object costs more than its bytes
                self._chunks[-1] += lines
            else:
                self._chunks.append(lines)
            self._size += len(lines)
            while self._size > BACKLOG_BYTES:
                oldest = self._chunks.popleft()
                self._size -= len(oldest)
                self._dropped += oldest.count(b"\n")
