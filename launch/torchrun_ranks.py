"""Follows the ranks that torchrun starts: their output, their restarts, and when each one ends."""

import os
import signal
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from io import FileIO
from pathlib import Path

import psutil

from .blame import Exit
from .guard import Guard
from .output import Output

# torchrun's own --tee tears lines and keeps all output on disk. So each rank begins as this shell command,
# which makes two named pipes in the folder $0, and then becomes the script.
REDIRECT = (
    'p="$0/$TORCHELASTIC_RESTART_COUNT-$RANK-$$"; mkfifo "$p.out" "$p.err" && exec "$@" >"$p.out" 2>"$p.err"'
)
_POLL_SECONDS = 0.05
_LATE_SECONDS = 5.0  # a SIGKILL this long after another rank's end is torchrun's own


@dataclass
class _Rank:
    pid: int
    stderr: Output
    ended: float | None = None
    frozen: bool = False


class RankWatcher:
    """Has a thread of its own: a new rank waits until its pipes are opened, however busy the terminal is."""

    def __init__(self, guard: Guard, folder: Path) -> None:
        self._guard, self._folder = guard, folder
        self._ranks: dict[int, _Rank] = {}  # of the latest attempt
        self._seen: set[Path] = set()
        self._closed = threading.Event()
        self.outputs: list[Output] = []
        self.restarts = 0
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def exits(self, codes: Mapping[int, int]) -> list[Exit]:
        """`codes` are those that torchrun lists as failures, which include the ranks that it ended itself."""
        ends = {number: rank.ended or time.time() for number, rank in self._ranks.items()}
        others = any(code != -signal.SIGTERM for code in codes.values())
        exits = []
        for number, rank in self._ranks.items():
            code, when = codes.get(number, 0), ends[number]
            late = code == -signal.SIGKILL and when > min(ends.values()) + _LATE_SECONDS
            stopped = late or (others and code == -signal.SIGTERM)
            host, frozen = socket.gethostname(), rank.frozen and bool(codes)
            exits.append(Exit.of(number, host, code, rank.stderr, when=when, stopped=stopped, frozen=frozen))
        return exits

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            with suppress(FileNotFoundError):  # the guard has removed the folder
                for path in sorted(set(self._folder.glob("*.err")) - self._seen):
                    self._add(path)
            for rank in self._ranks.values():
                self._look_at(rank)

    def _add(self, path: Path) -> None:
        self._seen.add(path)
        attempt, number, pid = map(int, path.stem.split("-"))
        self._guard.own_session(pid)
        if attempt > self.restarts:
            self.restarts, self._ranks = attempt, {}
        for pipe in (path.with_suffix(".out"), path):
            self.outputs.append(Output(number, pipe == path, partial(FileIO, pipe)))
        self._ranks[number] = _Rank(pid, self.outputs[-1])

    def _look_at(self, rank: _Rank) -> None:
        if rank.ended:
            return
        try:
            status = psutil.Process(rank.pid).status()
            if status == psutil.STATUS_STOPPED and any(peer.ended for peer in self._ranks.values()):
                rank.frozen = True
                os.kill(rank.pid, signal.SIGKILL)  # torchrun would wait 30 s for it to handle SIGTERM
        except (psutil.Error, ProcessLookupError):
            status = psutil.STATUS_ZOMBIE
        if status == psutil.STATUS_ZOMBIE:
            rank.ended = time.time()
