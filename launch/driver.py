"""The driver runs a job's attempts, through Ray or torchrun's agent, and tells the caller what happens.

It is a process of its own. Ray reads its settings on import, takes over signals and exits the process when
it loses its cluster; none of that may happen to the caller.
"""

import os
import signal
import threading
import time
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection

from gradhooks.telemetry import encoding
from gradhooks.telemetry.folder import DRIVER

from .blame import Exit, LostNode, first_failure
from .collector import Collector
from .events import Failure, Finished, Notice, Started
from .node import Update
from .spec import Launch, LaunchError

POLL_SECONDS = 0.1
SETTLE_SECONDS = 3.0  # after a failure, for peers to notice it, flush their telemetry and exit by themselves


class Driver:
    """What the two launchers share: the line to the caller, and what is known of the current attempt."""

    def __init__(self, launch: Launch, caller: Connection) -> None:
        self.launch, self._caller, self.send = launch, caller, caller.send
        self.collector = Collector(launch.folder, self.notify)
        self.restarts = 0
        self.lost: list[LostNode] = []
        self._exits: list[Exit] = []
        self._signal: int | None = None
        self._frozen = False
        self._attempt = 0  # the one that the exits belong to

    def notify(self, text: str) -> None:
        self.send(Notice(text))

    def interrupt(self) -> int | None:
        """The user's signal, once there is one."""
        if self._signal is None and self._caller.poll():
            self._signal = self._caller.recv()
        return self._signal

    def begin_attempt(self) -> None:
        self.record(first_failure(self._exits, self.lost))
        self.lost, self._exits, self._frozen, self._attempt = [], [], False, self.restarts
        self.send(Started(True))

    def record(self, failure: Failure | None) -> None:
        """Tell the report why an attempt ended. A rank that was killed or aborted cannot say so."""
        if failure is None or self._signal is not None:
            return
        event = {"kind": "event", "time": time.time(), "level": "error", "message": failure.cause}
        event |= {"ranks": [] if failure.rank is None else [failure.rank], "attempt": self._attempt}
        with suppress(OSError), open(self.launch.folder / DRIVER, "a", encoding="utf-8") as file:
            file.write(encoding.line(event))

    def relay(self, update: Update) -> None:
        self.collector.add(update.telemetry)
        for lines in update.lines:
            self.send(lines)
        self._exits += update.exits
        self._frozen |= bool(update.frozen)
        if ranks := ", ".join(f"rank {ended.rank}" for ended in update.exits if ended.overdue):
            late = f"still running {self.launch.job.shutdown_timeout:g} s after the signal"
            self.notify(f"killed {ranks}: {late} (see --shutdown-timeout)")

    def stop_order(self) -> tuple[int, float] | None:
        """Once the attempt is over: which signal its ranks get, and in how many seconds."""
        if received := self.interrupt():
            return received, 0.0
        failed = self.lost or self._frozen or any(ended.failed for ended in self._exits)
        return (int(signal.SIGTERM), SETTLE_SECONDS) if failed else None

    def outcome(self) -> Finished:
        results = tuple(ended.result for ended in sorted(self._exits, key=lambda ended: ended.rank))
        return Finished(first_failure(self._exits, self.lost), self.restarts, results)


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    caller = Connection(descriptor)
    launch = caller.recv()
    try:
        launcher = import_module(f"{__package__}.{launch.job.launcher}_driver")
        finished = launcher.run(driver := Driver(launch, caller))
        driver.record(finished.failure)
        caller.send(finished)
    except LaunchError as error:
        caller.send(error)
    threading.Event().wait()  # the caller now kills this process
