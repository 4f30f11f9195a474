"""The watchdog's two threads, which look at a communicator's waits from outside.

One talks to the store, and can hang if the store's host is frozen. The other only keeps time, so the
warning and the fault come whatever else is stuck.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from gradhooks import errors
from gradhooks._torch.cuda import can_relax_capture
from gradhooks.comm.communicator import Communicator
from gradhooks.comm.stream import Work
from gradhooks.comm.transport import POLL_SECONDS
from gradhooks.comm.waits import Excuse, Fault, Wait
from gradhooks.config.schema import WatchdogConfig
from gradhooks.errors import GradhooksError, RankLostError, StallError, UnevenInputsError, name_ranks
from gradhooks.observe.watchdog import diagnosis
from gradhooks.observe.watchdog.diagnosis import Inquiry
from gradhooks.observe.watchdog.heartbeat import Heartbeat, State, locate
from gradhooks.observe.watchdog.survey import Surveyor
from gradhooks.telemetry.events import report

_ASK_AFTER = 0.5  # seconds of waiting before the peers are asked where they are
_GRACE = 3.0  # seconds that a process gets to end by its own exception, once it has to
_BACKSTOP = 60.0  # seconds after `abort_after` at which NCCL's own time-out ends the process


class Responder(Protocol):
    """Decides what follows from the watchdog's findings. It is called on the watchdog's threads."""

    def on_fault(self, fault: Fault, state: State) -> None:
        """The job cannot go on as it is. `state` is this rank's."""

    def on_stuck(self, fault: Fault) -> None:
        """Seconds after that fault, this rank has still not got out."""


@dataclass(eq=False)
class _Case:
    """The watchdog's notes on one wait: the host's, or a device's for `work`."""

    wait: Wait
    since: float
    work: Work | None = None
    warned: bool = False
    inquiry: Inquiry | None = None


class Watchdog:
    def __init__(
        self,
        comm: Communicator,
        config: WatchdogConfig,
        steps: Callable[[], int],
        responder: Responder,
    ) -> None:
        """Watches the thread that makes it. `steps` counts the steps that this rank has completed."""
        self._comm, self._waits, self._steps, self._responder = comm, comm.waits, steps, responder
        self.configure(config)
        self._trainer = threading.get_ident()
        self._period = max(0.2, comm.world / 1000)  # keeps the store's load flat in a large job
        self._patience = 1 + 4 * self._period
        self._departed: dict[int, dict[str, Any]] = {}
        self._on_host: _Case | None = None
        self._on_device: _Case | None = None
        self._store_seen = time.monotonic()
        self.has_lost_store = self._announced = False
        self._farewell: dict[str, Any] | None = None
        self._closed = threading.Event()
        self._timer = _start(self._keep_time, "gradhooks-watchdog")
        self._listener: threading.Thread | None = None

    def connect(self) -> None:
        """Time is kept already, so even this first touch of the store ends in an error if that is frozen."""
        comm, store = self._comm, self._comm.store

        def greet() -> Heartbeat:
            heartbeat = Heartbeat(store, comm.rank, comm.world)
            heartbeat.publish(self._state())
            return heartbeat

        heartbeat = self._waits.call(greet, "the job's store")
        self._listener = _start(lambda: self._listen(heartbeat), "gradhooks-heartbeat")

    def configure(self, config: WatchdogConfig) -> None:
        self._config = config
        self._comm.set_timeout(config.abort_after + _BACKSTOP)

    def say_farewell(self, error: BaseException | None) -> None:
        """Tell the peers that this rank has left, and with what error."""
        text = error and f"{type(error).__name__}: {error}"[:500]
        self._farewell = {"rounds": self._comm.traffic.rounds, "steps": self._steps(), "error": text}
        self._waits.news.set()
        self._join(self._listener)

    def close(self) -> None:
        self._closed.set()
        self._join(self._timer)

    def _join(self, thread: threading.Thread | None) -> None:
        if thread and threading.current_thread() not in (self._timer, self._listener):
            thread.join(self._patience)

    def _state(self) -> State:
        comm, backlog = self._comm, 0
        with suppress(RuntimeError):  # the other thread reports a device that has failed
            backlog = sum(stream.backlog() for stream in comm.streams) if can_relax_capture() else 0
        progress = comm.traffic.rounds, comm.traffic.backward_after, self._steps(), comm.issued()
        return State(*progress, *locate(self._trainer, comm.group()), backlog, comm.traffic.issued_before)

    def _found(self, fault: Fault) -> None:
        if self._waits.fault is None:
            self._responder.on_fault(fault, self._state())

    # The thread that talks to the store.

    def _listen(self, heartbeat: Heartbeat) -> None:
        surveyor = Surveyor(heartbeat, self._comm.world, self._patience)
        try:
            while self._farewell is None:
                if surveyor.notice(self._read_news(heartbeat), time.monotonic()):
                    heartbeat.publish(self._state())
                self._inquire(heartbeat, surveyor)
                self._announce_fault(heartbeat)
                self._store_seen = time.monotonic()
                self._waits.news.wait(self._period)
                self._waits.news.clear()
            surveyor.stop()
            self._leave(heartbeat, self._farewell)
        except RuntimeError:
            self.has_lost_store = True

    def _read_news(self, heartbeat: Heartbeat) -> bytes:
        """Returns the survey that came with it."""
        news, survey = heartbeat.poll()
        for item in news:
            if "fault" not in item:
                self._departed[self._comm.members[item["rank"]]] = item
            elif self._waits.fault is None:
                self._announced = True
                self._found(Fault(getattr(errors, item["fault"]), item["message"], item["ranks"]))
        return survey

    def _announce_fault(self, heartbeat: Heartbeat) -> None:
        if (fault := self._waits.fault) is not None and not self._announced:
            self._announced = True
            heartbeat.announce(fault=fault.kind.__name__, message=fault.message, ranks=fault.ranks)

    def _leave(self, heartbeat: Heartbeat, farewell: dict[str, Any]) -> None:
        self._announce_fault(heartbeat)
        heartbeat.announce(**farewell)
        deadline = time.monotonic() + 3 * self._period
        while _holds_store(self._comm.global_rank) and time.monotonic() < deadline:  # it is about to vanish
            if sum("fault" not in item for item in heartbeat.poll()[0]) >= self._comm.world:
                break
            time.sleep(0.01)

    def _inquire(self, heartbeat: Heartbeat, surveyor: Surveyor) -> None:
        comm, case, now = self._comm, self._on_host, time.monotonic()
        if case is None or not (case.wait.broken or case.wait.accepts):
            case = self._on_device or case
        if self._waits.fault or case is None or (now - case.since < _ASK_AFTER and not case.wait.broken):
            surveyor.stop()
            return
        mine = self._state()
        heartbeat.publish(mine)
        inquiry = case.inquiry or Inquiry(comm.global_rank, comm.members, mine, now, self._patience)
        inquiry.update(surveyor.ask(inquiry.began, now), mine, now)
        case.inquiry = inquiry
        peer = case.wait.peer
        if Excuse.PASSED in case.wait.accepts and (peer in self._departed or inquiry.has_passed(peer)):
            case.wait.excuse = Excuse.PASSED
        elif Excuse.WENT_ON in case.wait.accepts and inquiry.a_peer_went_on():
            case.wait.excuse = Excuse.WENT_ON
        elif Excuse.ELSEWHERE in case.wait.accepts and inquiry.blocked():
            case.wait.excuse = Excuse.ELSEWHERE
        elif inquiry.fault(self._departed, comm.neighbours, case.wait.broken):
            self._read_news(heartbeat)  # a peer may have said goodbye, or found the first cause, just now
            self._conclude(case, inquiry.fault(self._departed, comm.neighbours, case.wait.broken))

    def _conclude(self, case: _Case, fault: Fault | None) -> None:
        if fault is None or not (case.wait is self._waits.current or case is self._on_device):
            return
        if fault.kind is UnevenInputsError and Excuse.ELSEWHERE in case.wait.accepts:
            case.wait.excuse = Excuse.ELSEWHERE
        else:
            self._found(fault)

    # The thread that keeps time.

    def _keep_time(self) -> None:
        last, overdue_at = time.monotonic(), None
        while not self._closed.wait(POLL_SECONDS):
            cases, now, fault = self._open_cases(), time.monotonic(), self._waits.fault
            for case in cases:
                if now - last > 2:  # this process was suspended itself, perhaps with the whole job
                    case.since, case.inquiry, self._store_seen = case.since + now - last, None, now
                if fault is None:
                    self._judge(case, now)
            last = now
            if fault is None:
                continue
            # An exception cannot reach a thread that is blocked in CUDA or C++, or stuck in the user's code.
            if fault.kind is StallError or any(now - case.since > _GRACE + 1 for case in cases):
                overdue_at = overdue_at or now + _GRACE
                if now > overdue_at:
                    self._responder.on_stuck(fault)

    def _open_cases(self) -> list[_Case]:
        wait = self._waits.current
        if wait is None or self._on_host is None or self._on_host.wait is not wait:
            self._on_host = _Case(wait, wait.since) if wait else None
        work = self._oldest(on_device=True)  # the host does not wait for these, so their events are watched
        if work is None or self._on_device is None or self._on_device.work is not work:
            self._on_device = _Case(Wait(work.label), time.monotonic(), work) if work else None
        return [case for case in (self._on_device, self._on_host) if case]

    def _oldest(self, on_device: bool) -> Work | None:
        streams = [s for s in self._comm.streams if s.clock.runs_behind_host == on_device]
        try:
            queried = streams if can_relax_capture() or not on_device else []
            return next(filter(None, (stream.oldest() for stream in queried)), None)
        except RuntimeError as error:  # as every event query does after a device-side assert
            rank, cause = self._comm.global_rank, str(error).partition("\n")[0]
            self._found(Fault(GradhooksError, f"the device of rank {rank} has failed: {cause}", [rank]))
            return None

    def _judge(self, case: _Case, now: float) -> None:
        waited, broken, config = now - case.since, case.wait.broken, self._config
        if self.has_lost_store and Excuse.PASSED in case.wait.accepts:
            case.wait.excuse = Excuse.PASSED  # rank 0 has exited, and its store with it
            return
        store_is_silent = self.has_lost_store or now - self._store_seen > self._patience
        certain = bool(broken or (case.work and waited > _GRACE))
        if self.has_lost_store and (fault := self._verdict_without_store(broken, certain)):
            self._conclude(case, fault)
        elif broken and store_is_silent:
            self._found(Fault(RankLostError, f"a connection failed, and the store is silent: {broken}", []))
        elif waited > config.abort_after:
            ranks, text = self._explain(case, waited, store_is_silent)
            self._found(
                Fault(StallError, f"{text} That is past watchdog.abort_after, so the job ends.", ranks)
            )
        elif waited > config.warn_after and not self._has_warned():
            ranks, text = self._explain(case, waited, store_is_silent)
            if ranks or waited > config.warn_after + 2 + 5 * self._period:  # give the inquiry time
                case.warned = True
                report("warning", text, ranks, stuck=True)

    def _has_warned(self) -> bool:
        """The host and its device often wait for the same rank."""
        return any(case.warned for case in (self._on_host, self._on_device) if case)

    def _verdict_without_store(self, broken: str | None, certain: bool) -> Fault | None:
        """Other ranks can no longer say why they leave, so they are not blamed for what rank 0 began."""
        comm, mine = self._comm, self._state()
        suspects = {rank: pid for rank, pid in comm.neighbours.items() if rank == 0 or not _holds_store(0)}
        fault = Inquiry(comm.global_rank, comm.members, mine, 0.0, float("inf")).fault(
            self._departed, suspects, broken
        )
        if fault is not None or not certain:
            return fault
        if _holds_store(0):
            return diagnosis.lost([0], mine)
        return Fault(RankLostError, "the launcher that holds the job's store is gone, with rank 0", [0])

    def _explain(self, case: _Case, waited: float, store_is_silent: bool) -> tuple[list[int], str]:
        ranks: list[int]
        if store_is_silent and self._waits.is_recoverable:
            ranks, why = [], "the job's driver does not answer either, so this rank may be cut off"
        elif store_is_silent:
            ranks, why = [0], f"holds the store, and {diagnosis.frozen(self._state())}"
        else:
            inquiries = [
                each.inquiry for each in (self._on_device, case, self._on_host) if each and each.inquiry
            ]
            ranks, why = inquiries[0].missing() if inquiries else ([], diagnosis.NO_ANSWER)
        oldest = self._oldest(on_device=True) or self._oldest(on_device=False)
        awaited = oldest.label if oldest else case.wait.what
        text = (
            f"rank {self._comm.global_rank} has waited {waited:.0f} s in step {self._steps()} for {awaited}"
        )
        if not ranks:
            return ranks, f"{text}: {why}."
        return ranks, f"{text}. Missing: {name_ranks(ranks)}. Rank {ranks[0]} {why}."


def _start(function: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=function, name=name, daemon=True)
    thread.start()
    return thread


def _holds_store(rank: int) -> bool:
    return rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
