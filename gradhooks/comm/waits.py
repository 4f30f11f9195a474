"""Every wait of the host for a peer goes through here, where a watchdog can see it and a fault can end it."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeVar

from gradhooks.comm.transport import POLL_SECONDS, ConnectionLost
from gradhooks.errors import GradhooksError
from gradhooks.telemetry import flush_all
from gradhooks.telemetry.events import report
from gradhooks.text import escaped_lines

_Result = TypeVar("_Result")
_SHORT_POLL_SECONDS = 50e-6


@dataclass
class Fault:
    """Why the job cannot go on, and the global ranks to blame."""

    kind: type[GradhooksError]
    message: str
    ranks: list[int]

    def __post_init__(self) -> None:
        self.message = escaped_lines(self.message)  # it may quote names, or a peer's error


class Excuse(Enum):
    """Why a wait for peers may end without them. See `ControlPlane.start_optional_round`."""

    ELSEWHERE = auto()
    """One has left, or waits for this rank in a collective of the user's. It may still come."""
    WENT_ON = auto()
    """One has begun its backward, so it will never enter this optional round."""
    PASSED = auto()
    """The one rank that is awaited has left, or is further on in the script than this one."""


@dataclass(eq=False)
class Wait:
    what: str
    accepts: tuple[Excuse, ...] = ()
    peer: int | None = None  # the global rank that is awaited, if it is only one
    since: float = field(default_factory=time.monotonic)
    broken: str | None = None  # the error of a connection that failed
    excuse: Excuse | None = None  # one that it accepts, once the watchdog has found it


class Waits:
    def __init__(self, recoverable: bool = False) -> None:
        self.is_recoverable = recoverable  # a fault ends only this group, and its owner will form another
        self.current: Wait | None = None
        self.fault: Fault | None = None
        self.news = threading.Event()  # set when there is something that a watchdog should see at once
        self.stopped = threading.Event()  # tells side threads to give up their own waits
        self._lock = threading.RLock()

    def until(
        self,
        done: Callable[[float], bool],
        what: str,
        accepts: tuple[Excuse, ...] = (),
        peer: int | None = None,
    ) -> Excuse | None:
        """Call `done(seconds)` until it is true or there is an excuse, or raise why it never will be."""
        self.raise_fault()
        wait = self.current = Wait(what, accepts, peer)
        try:
            while wait.excuse is None:
                try:
                    if wait.broken:
                        time.sleep(0.01)
                    elif done(POLL_SECONDS):
                        return None
                except ConnectionLost as error:
                    wait.broken = str(error)
                    self.news.set()
                self.raise_fault()
            return wait.excuse
        finally:
            self.current = None

    def poll(self, is_done: Callable[[], bool], what: str) -> None:
        """Wait for something that comes soon and sends no signal, such as a device's answer."""

        def has_come(seconds: float) -> bool:
            time.sleep(_SHORT_POLL_SECONDS)
            return is_done()

        self.until(has_come, what)

    def call(self, function: Callable[[], _Result], what: str) -> _Result:
        """For a call that can neither be polled nor ended, such as one to a store whose host is frozen."""
        future: futures.Future[_Result] = futures.Future()

        def run() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="gradhooks-call", daemon=True).start()
        self.until(lambda seconds: bool(futures.wait([future], seconds).done), what)
        return future.result()

    @contextmanager
    def blocking(self, what: str) -> Iterator[None]:
        """Around a call that waits for peers and cannot be polled. Only the process's exit can end it."""
        self.current = Wait(what)
        try:
            yield
        finally:
            self.current = None

    def fail(self, fault: Fault) -> None:
        """Make this wait, and every later one, raise. The first fault stands."""
        with self._lock:
            if self.fault is not None:
                return
            if not self.is_recoverable:
                report("error", fault.message, fault.ranks)
                flush_all()
            self.fault = fault
        self.news.set()

    def raise_fault(self) -> None:
        if self.fault is not None:
            raise self.fault.kind(self.fault.message)
        if self.stopped.is_set():
            raise GradhooksError("the process group of this DataParallel has been destroyed")
