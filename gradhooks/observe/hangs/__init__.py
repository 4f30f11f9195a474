"""Explain a long wait in any collective: where each rank is, and the first call at which the ranks differ.

This only ever warns, since a long barrier can be intended. One thread looks at the loop ten times a second.
A rank talks to the store only after its loop has stood still for half of `warn_after`.
"""

import atexit
import multiprocessing.util
import threading
import time
from collections.abc import Callable

import torch.distributed as dist

from gradhooks import telemetry
from gradhooks._torch.patches import Holder, Patch, patch
from gradhooks.observe import calls, loop
from gradhooks.observe.hangs.exchange import Exchange
from gradhooks.observe.hangs.standstill import Standstill
from gradhooks.telemetry import events

_TICK_SECONDS = 0.1
_observer: "_Observer | None" = None

before_warning: Callable[[], None] | None = None
"""A watched job sets this, to open its file in the run folder if it has not yet recorded a step."""


@patch("the search for hangs")
def hang_watch(changes: Patch) -> None:
    changes.on_removal(Holder(calls.collective_calls).release)
    changes.on_removal(stop)


def warn_after(seconds: float) -> None:
    """Watch the calling thread. The caller must hold `hang_watch`."""
    global _observer
    if _observer is None or not _observer.is_alive():  # a forked child has no threads
        _observer = _Observer(seconds)
        _observer.start()
    _observer.warn_after = seconds


@atexit.register
def stop() -> None:
    """A thread that is inside torch's C++ while Python shuts down would abort the process."""
    global _observer
    observer, _observer = _observer, None
    if observer is not None:
        observer.stop()


class _Observer(threading.Thread):
    def __init__(self, seconds: float) -> None:
        super().__init__(name="gradhooks-observer", daemon=True)
        self.warn_after, self._stopped = seconds, threading.Event()
        self._standstill = Standstill(threading.get_ident())
        self._exchange: Exchange | None = None
        self._has_warned = False
        # A child that multiprocessing forked skips atexit, and runs these.
        self._finalizer = multiprocessing.util.Finalize(None, stop, exitpriority=2)

    def stop(self) -> None:
        self._stopped.set()
        self._finalizer.cancel()
        if self.is_alive() and self is not threading.current_thread():
            self.join(2)

    def run(self) -> None:
        try:
            while not self._stopped.wait(_TICK_SECONDS):
                loop.sample()
                self._tick(time.monotonic())
        except Exception as error:
            events.report("warning", f"the search for hangs is off after {type(error).__name__}: {error}")
        finally:
            self._end_exchange()
        if self._has_warned and self._standstill.has_moved(time.monotonic()):
            self._resume()

    def _resume(self) -> None:
        """So that the report does not take a long barrier after the last step for a hang."""
        self._has_warned = False
        telemetry.emit_all({"kind": "resumed", "time": time.time()})
        telemetry.flush_all()

    def _tick(self, now: float) -> None:
        standstill = self._standstill
        if standstill.has_moved(now):
            self._end_exchange()
            if self._has_warned:
                self._resume()
        group = dist.group.WORLD
        if now - standstill.since < self.warn_after / 2 or group is None or group.size() == 1:
            return
        standstill.check_stack(now)
        exchange = self._exchange = self._exchange or Exchange(group)
        exchange.mine = standstill.describe(now, self.warn_after)
        if self._has_warned or not exchange.mine.is_overdue or events.last_stuck_at > standstill.since:
            return
        if (found := exchange.explanation(now - standstill.since)) is not None:
            self._has_warned = True
            if before_warning is not None:
                before_warning()
            events.report("warning", *found, stuck=True)

    def _end_exchange(self) -> None:
        exchange, self._exchange = self._exchange, None
        if exchange is not None:
            exchange.close()
