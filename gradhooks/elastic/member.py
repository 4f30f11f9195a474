"""This process as a member of an elastic job: its line to the driver, and the thread that obeys it."""

import os
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from gradhooks.comm.waits import Fault
from gradhooks.elastic import protocol
from gradhooks.elastic.generation import Generation
from gradhooks.elastic.notifier import Notifier, notify
from gradhooks.elastic.progress import Progress
from gradhooks.elastic.protocol import Cause, Order, Stage, Status, Verdict, View
from gradhooks.errors import RankLostError, StallError

# The time between two checks when no notification comes. The checks find a frozen driver, a fault that the
# watchdog has reported, and a first step.
_CALM_SECONDS, _BUSY_SECONDS = 1.0, 0.1
_STORE_TIMEOUT = timedelta(seconds=60)


class Member:
    """One thread talks to the store. It can stop and abort a generation whatever the training one does."""

    def __init__(self, progress: Progress) -> None:
        self.number = int(os.environ[protocol.MEMBER_VARIABLE])
        self._address, self._progress = os.environ[protocol.STORE_VARIABLE].rpartition(":"), progress
        self.store_port = int(self._address[2])
        self._store = self.open_store()
        self._view, self._verdict = View(), Verdict.STAY
        self._status = self._published = Status()
        self._generation: Generation | None = None
        self._changed, self._wake = threading.Condition(), threading.Event()
        self._notifier = Notifier(self._store, protocol.notifier_key(self.number), self._wake)
        self._is_closed = False
        self._thread = threading.Thread(target=self._watch, name="gradhooks-elastic", daemon=True)
        self._thread.start()

    def open_store(self) -> dist.Store:
        return dist.TCPStore(self._address[0], self.store_port, timeout=_STORE_TIMEOUT)

    def report(self, **fields: Any) -> None:
        with self._changed:
            self._status = self._status._replace(**fields)
        self._wake.set()

    def next_generation(self, steps: int, sampled: int, settled: bool) -> Generation | View:
        """Wait for a place in one. The view comes instead if the job fails. This exits if told to leave."""
        with self._changed:
            self._generation = None
            self.report(stage=Stage.WAITING, steps=steps, sampled=sampled, settled=settled)
            view = self._await(lambda view: view.order is Order.FAIL or self._is_invited(view))
            if view.order is Order.FAIL:
                return view
            self._generation = Generation(view, view.members.index(self.number))
            self.report(generation=view.generation, stage=Stage.FORMING, error="", blames=())
            return self._generation

    def began_training(self, steps: int) -> None:
        with self._changed:
            if self._status.stage is Stage.FORMING:
                self.report(stage=Stage.TRAINING, steps=steps)

    def finished(self) -> bool:
        """`train` has returned. True once it has on every rank, and False if they have to regroup."""
        with self._changed:
            if self._status.stage is Stage.TRAINING:
                self.report(stage=Stage.FINISHED)
            return (
                self._await(lambda view: view.order not in (Order.TRAIN, Order.PAUSE)).order is Order.FINISH
            )

    def stopped(self, error: Exception | None) -> Cause:
        """The training thread has left `train`. This returns once it may abort."""
        with self._changed:
            assert self._generation is not None
            cause = Cause.PEER if error is None else _cause_of(error, self._generation)
            if error is not None:
                self.report(error=f"{type(error).__name__}: {error}"[:500], cause=cause)
            self.report(stage=Stage.STOPPED, blames=_blamed(self._generation.fault))
            self._await(lambda view: view.order in (Order.ABORT, Order.FAIL, Order.FINISH))
            return cause

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._thread.join(1)

    def _is_new(self, view: View) -> bool:
        return view.generation > self._status.generation and self.number in view.members

    def _is_invited(self, view: View) -> bool:
        return self._is_new(view) and view.order in (Order.TRAIN, Order.PAUSE)

    def _await(self, condition: Callable[[View], bool]) -> View:
        self._changed.wait_for(lambda: self._verdict is Verdict.LEAVE or condition(self._view))
        if self._verdict is Verdict.LEAVE:
            raise SystemExit(0)
        return self._view

    def _watch(self) -> None:
        try:
            while not self._is_closed:
                status = self._look()
                is_calm = status.stage is Stage.TRAINING and status.has_stepped
                self._wake.wait(_CALM_SECONDS if is_calm else _BUSY_SECONDS)
                self._wake.clear()
            self._notifier.close()
        except dist.DistError as error:
            if not self._is_closed:
                _exit(f"this rank has lost the job's driver: {error}")

    def _look(self) -> Status:
        view, verdict = self._store.multi_get([protocol.VIEW_KEY, protocol.verdict_key(self.number)])
        with self._changed:
            self._view, self._verdict = protocol.read_view(view), Verdict(verdict.decode())
            self._obey(self._view)
            status = self._status
            self._changed.notify_all()
        if status != self._published:
            self._store.set(protocol.status_key(self.number), protocol.encode(status))
            notify(self._store, protocol.DRIVERS_NOTIFIER_KEY)
            self._published = status
        return status

    def _obey(self, view: View) -> None:
        generation, status = self._generation, self._status
        if self._verdict is Verdict.OUT:
            _exit("this rank was put out of the job, which has gone on without it")
        if generation is None:
            if self._is_new(view) and view.order in (
                Order.STOP,
                Order.ABORT,
            ):  # it ended before this rank came
                self._status = status._replace(generation=view.generation, error="", blames=())
            return
        self._progress.wants_pause = view.order is Order.PAUSE
        self._status = status = status._replace(has_stepped=self._progress.has_stepped)
        if (fault := generation.fault) is not None and status.stage is not Stage.STOPPED:
            cause = Cause.PEER if _is_loss(fault) else Cause.UNCLEAR
            error = f"{fault.kind.__name__}: {fault.message}"
            self._status = status._replace(
                stage=Stage.STOPPED, error=error, cause=cause, blames=_blamed(fault)
            )
        if view.order in (Order.STOP, Order.ABORT):
            generation.stop()
            self._status = self._status._replace(stage=Stage.STOPPED)
        if view.order is Order.ABORT or (view.order is Order.FAIL and fault is not None):
            generation.abort()


def _is_loss(fault: Fault | None) -> bool:
    return fault is not None and fault.kind in (RankLostError, StallError)


def _blamed(fault: Fault | None) -> list[int]:
    return fault.ranks if fault is not None and _is_loss(fault) else []


def _cause_of(error: Exception, generation: Generation) -> Cause:
    if isinstance(error, RankLostError | StallError) or generation.is_aborted:
        return Cause.PEER
    if isinstance(error, RuntimeError):
        return Cause.PEER if _is_loss(generation.fault) else Cause.UNCLEAR
    return Cause.OWN


def _exit(reason: str) -> NoReturn:
    """With no handler run: this process must not write a checkpoint over the job's."""
    print(f"gradhooks: {reason}", file=sys.stderr, flush=True)
    os._exit(1)
