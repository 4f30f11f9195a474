"""The watchdog's two threads.

One talks to the store, and can hang if the store's host is frozen. The other only keeps time, so the
warning and the abort come whatever else is stuck.
"""

import ctypes
import logging
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import torch.distributed as dist

from gradhooks import errors, telemetry
from gradhooks._torch.distributed import collectives_issued
from gradhooks.config.schema import WatchdogConfig
from gradhooks.errors import GradhooksError, RankLostError, StallError, UnevenInputsError, name_ranks
from gradhooks.transport.collective import POLL_SECONDS, ConnectionLost
from gradhooks.transport.lane import Lane, Transfer
from gradhooks.watchdog import diagnosis
from gradhooks.watchdog.diagnosis import Fault, Inquiry
from gradhooks.watchdog.presence import Presence, host_id, locate

_ASK_AFTER = 0.5  # seconds of waiting before the peers are asked where they are
_GRACE = 3.0  # seconds that a process gets to exit by its own exception, once it has to


def report(level: Literal["warning", "error"], message: str, ranks: Sequence[int] = ()) -> None:
    """Tell the user, and the run's telemetry."""
    getattr(logging.getLogger("gradhooks"), level)("gradhooks: %s", message)
    telemetry.emit_all(
        {"kind": "event", "time": time.time(), "level": level, "message": message, "ranks": [*ranks]}
    )


@dataclass
class _Wait:
    what: str
    optional: bool = False
    transfer: Transfer | None = None  # set if it is the device that waits, and not the host
    since: float = field(default_factory=time.monotonic)
    broken: str | None = None
    hopeless: bool = False
    warned: bool = False
    inquiry: Inquiry | None = None


class Watchdog:
    def __init__(self, store: dist.Store, group: dist.ProcessGroup, config: WatchdogConfig) -> None:
        self.config = config
        self.rounds = 0  # control rounds that this rank has entered
        self.steps = 0  # synchronised backward passes that it has finished
        self.lanes: list[Lane] = []
        self.fault: Fault | None = None
        self._rank, self._world = group.rank(), group.size()
        self._group = weakref.ref(group)
        self._trainer = threading.get_ident()
        self._identity = {"host": host_id(), "pid": os.getpid()}
        self._period = max(0.2, self._world / 1000)  # keeps the store's load flat in a large job
        self._presence = Presence(store, self._rank, self._world)
        self._presence.publish(self._state())
        self._departed: dict[int, dict[str, Any]] = {}
        self._host_wait: _Wait | None = None
        self._device_wait: _Wait | None = None
        self._store_seen = time.monotonic()
        self._store_lost = False
        self._announced = False
        self._exit_at: float | None = None
        self._farewell: dict[str, Any] | None = None
        self._lock = threading.Lock()
        self._wake, self._closed = threading.Event(), threading.Event()
        self._threads = [
            threading.Thread(target=target, name=f"gradhooks-{target.__name__[1:]}", daemon=True)
            for target in (self._listen, self._keep_time)
        ]
        for thread in self._threads:
            thread.start()

    def wait(self, done: Callable[[float], bool], what: str, optional: bool = False) -> bool:
        """Call `done(seconds)` until it is true, or raise why it never will be.

        An optional wait returns False instead if a peer has left or is blocked elsewhere.
        """
        self.raise_fault()
        wait = self._host_wait = _Wait(what, optional)
        try:
            while not wait.hopeless:
                try:
                    if wait.broken:
                        time.sleep(0.01)
                    elif done(POLL_SECONDS):
                        return True
                except ConnectionLost as error:
                    wait.broken = str(error)
                    self._wake.set()
                self.raise_fault()
            return False
        finally:
            self._host_wait = None

    def blocking(self, action: Callable[[], Any], what: str) -> Any:
        """Run a call that waits for peers and cannot be polled. Only the abort can end it."""
        self._host_wait = _Wait(what)
        try:
            return action()
        finally:
            self._host_wait = None

    def raise_fault(self) -> None:
        if self.fault is not None:
            raise self.fault.kind(self.fault.message)

    def fail(self, fault: Fault) -> None:
        """Record that the job cannot go on. The first fault stands, and the peers hear of it."""
        with self._lock:
            if self.fault is not None:
                return
            report("error", fault.message, fault.ranks)
            telemetry.flush_all()
            self.fault = fault
        if fault.kind is StallError:
            self._exit_at = time.monotonic() + _GRACE
        elif fault.kind is UnevenInputsError and self._rank in fault.ranks and self._state()["collective"]:
            _raise_in_thread(self._trainer, fault)
        self._wake.set()

    def close(self, error: BaseException | None) -> None:
        """Tell the peers that this rank has left, and with what error."""
        text = error and f"{type(error).__name__}: {error}"[:500]
        self._farewell = {"rounds": self.rounds, "steps": self.steps, "error": text}
        self._wake.set()
        if threading.current_thread() not in self._threads:
            self._threads[0].join(1 + 4 * self._period)
        self._closed.set()

    def issued(self) -> int:
        """How many collectives the user has called on their own group."""
        with suppress(RuntimeError, AttributeError):
            return collectives_issued(self._group())  # type: ignore[arg-type]
        return 0

    def _state(self) -> dict[str, Any]:
        line, collective = locate(self._trainer, self._group())
        progress = {"rounds": self.rounds, "steps": self.steps, "issued": self.issued()}
        backlog = sum(lane.backlog() for lane in self.lanes)
        where = {"line": line, "collective": collective, "backlog": backlog, "beat": time.monotonic()}
        return {**self._identity, **progress, **where}

    def _listen(self) -> None:
        try:
            while self._farewell is None:
                self._read_news()
                self._inquire()
                self._announce_fault()
                self._store_seen = time.monotonic()
                self._wake.wait(self._period)
                self._wake.clear()
            self._say_farewell(self._farewell)
        except RuntimeError:
            self._store_lost = True

    def _read_news(self) -> None:
        news, asked = self._presence.poll()
        if asked:
            self._presence.publish(self._state())
        for item in news:
            if "fault" not in item:
                self._departed[item["rank"]] = item
            elif self.fault is None:
                self._announced = True
                self.fail(Fault(getattr(errors, item["fault"]), item["message"], item["ranks"]))

    def _announce_fault(self) -> None:
        if self.fault is not None and not self._announced:
            self._announced = True
            self._presence.announce(
                fault=self.fault.kind.__name__, message=self.fault.message, ranks=self.fault.ranks
            )

    def _say_farewell(self, farewell: dict[str, Any]) -> None:
        self._announce_fault()
        self._presence.announce(**farewell)
        deadline = time.monotonic() + 3 * self._period
        while self._holds_store(self._rank) and time.monotonic() < deadline:  # it is about to vanish
            if sum("fault" not in item for item in self._presence.poll()[0]) >= self._world:
                break
            time.sleep(0.01)

    def _inquire(self) -> None:
        wait, now = self._device_wait or self._host_wait, time.monotonic()
        if self._host_wait is not None and self._host_wait.broken:
            wait = self._host_wait
        if self.fault or wait is None or (now - wait.since < _ASK_AFTER and not wait.broken):
            return
        inquiry = wait.inquiry or Inquiry(self._rank, self._world, now, patience=1 + 4 * self._period)
        inquiry.update(self._presence.ask(), self._state(), now)
        wait.inquiry = inquiry
        fault = inquiry.fault(self._departed, wait.broken)
        if fault is not None:
            self._read_news()  # a peer may have said goodbye, or found the first cause, just now
            self._conclude(wait, inquiry.fault(self._departed, wait.broken))

    def _conclude(self, wait: _Wait, fault: Fault | None) -> None:
        if fault is not None and wait.optional and fault.kind is UnevenInputsError:
            wait.hopeless = True
        elif fault is not None and wait in (self._host_wait, self._device_wait):
            self.fail(fault)

    def _keep_time(self) -> None:
        last = time.monotonic()
        while not self._closed.wait(POLL_SECONDS):
            self._watch_devices()
            now = time.monotonic()
            for wait in filter(None, (self._device_wait, self._host_wait)):
                if now - last > 2:  # this process was suspended itself, perhaps with the whole job
                    wait.since, wait.inquiry, self._store_seen = wait.since + now - last, None, now
                if self.fault is None:
                    self._judge(wait, now)
                elif (
                    self._exit_at is None
                ):  # an exception cannot reach a thread that is blocked in CUDA or C++
                    self._exit_at = now + _GRACE if now - wait.since > _GRACE + 1 else None
            last = now
            if self._exit_at is not None and now > self._exit_at and self._is_stuck():
                telemetry.flush_all()
                assert self.fault is not None
                print(f"{self.fault.kind.__name__}: {self.fault.message}", file=sys.stderr, flush=True)
                os._exit(1)

    def _is_stuck(self) -> bool:
        assert self.fault is not None
        return self.fault.kind is StallError or bool(self._host_wait or self._device_wait)

    def _watch_devices(self) -> None:
        """Under NCCL the host does not wait for transfers, so their events are watched instead."""
        transfer = next(filter(None, (lane.oldest() for lane in self.lanes if lane.runs_behind_host)), None)
        if transfer is None:
            self._device_wait = None
        elif self._device_wait is None or self._device_wait.transfer is not transfer:
            self._device_wait = _Wait(transfer.label, transfer=transfer)

    def _judge(self, wait: _Wait, now: float) -> None:
        waited = now - wait.since
        store_is_silent = self._store_lost or now - self._store_seen > 1 + 4 * self._period
        if self._store_lost and (wait.broken or wait.transfer) and (wait.broken or waited > _GRACE):
            self._conclude(wait, self._verdict_without_store(wait))
        elif wait.broken and store_is_silent:
            self.fail(
                Fault(RankLostError, f"a connection failed, and the store is silent: {wait.broken}", [])
            )
        elif waited > self.config.abort_after:
            ranks, text = self._explain(wait, waited, store_is_silent)
            self.fail(Fault(StallError, f"{text} That is past watchdog.abort_after, so the job ends.", ranks))
        elif waited > self.config.warn_after and not wait.warned:
            ranks, text = self._explain(wait, waited, store_is_silent)
            if ranks or waited > self.config.warn_after + 2 + 5 * self._period:  # give the inquiry time
                wait.warned = True
                report("warning", text, ranks)

    def _verdict_without_store(self, wait: _Wait) -> Fault:
        mine = self._state()
        inquiry = Inquiry(self._rank, self._world, 0.0, float("inf"), {self._rank: mine})
        fault = inquiry.fault(self._departed, wait.broken)
        if fault is None and self._holds_store(0):
            return diagnosis.lost([0], mine)
        return fault or Fault(
            RankLostError, "the launcher that holds the job's store is gone, with rank 0", [0]
        )

    def _explain(self, wait: _Wait, waited: float, store_is_silent: bool) -> tuple[list[int], str]:
        if store_is_silent:
            ranks, why = [0], f"holds the store, and {diagnosis.frozen(self._state())}"
        else:
            ranks, why = wait.inquiry.missing() if wait.inquiry else ([], "its peers have not answered yet")
        oldest = next(filter(None, (lane.oldest() for lane in self.lanes)), None)
        awaited = oldest.label if oldest else wait.what
        text = f"rank {self._rank} has waited {waited:.0f} s in step {self.steps} for {awaited}"
        if not ranks:
            return ranks, f"{text}: {why}."
        return ranks, f"{text}. Missing: {name_ranks(ranks)}. Rank {ranks[0]} {why}."

    @staticmethod
    def _holds_store(rank: int) -> bool:
        return rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def _raise_in_thread(thread: int, fault: Fault) -> None:
    """Make the user's blocked collective end with this fault, and not with "connection closed by peer"."""

    def initialize(error: GradhooksError) -> None:
        fault.kind.__init__(error, fault.message)

    kind = type(fault.kind.__name__, (fault.kind,), {"__init__": initialize, "__module__": errors.__name__})
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind))
