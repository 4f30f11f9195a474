"""The reducer of one process group: it starts and ends the backward passes of all its wrappers."""

import threading
import weakref
from contextlib import ExitStack, suppress
from functools import partial
from typing import Protocol

import torch.distributed as dist

from gradhooks._torch.capture import never_compiled
from gradhooks._torch.ddp import compiled_autograd_is_on
from gradhooks.backward_end import at_end_of_backward
from gradhooks.config.schema import WatchdogConfig
from gradhooks.errors import GradhooksError, UnsupportedError
from gradhooks.reducer.backward_pass import BackwardPass
from gradhooks.reducer.replica import Replica
from gradhooks.reducer.schedule import Schedule
from gradhooks.session import Session
from gradhooks.tracing import trace


class JoinState(Protocol):
    """An open `Join` context."""

    divide_by_active: bool

    @property
    def enabled(self) -> bool: ...

    def announce_forward(self) -> None: ...

    def announce_step(self) -> None:
        """Wake the ranks that have run out of batches."""


_reducers: weakref.WeakKeyDictionary[dist.ProcessGroup, "Reducer"] = weakref.WeakKeyDictionary()


def refuse_compiled_autograd() -> None:
    if compiled_autograd_is_on():
        raise UnsupportedError(
            "compiled autograd would trace gradhooks' hooks away, and leave gradients unreduced. "
            "Turn it off; torch.compile works without it."
        )


class Reducer:
    @staticmethod
    def of(group: dist.ProcessGroup, config: WatchdogConfig) -> "Reducer":
        """Collective the first time for each group."""
        if group not in _reducers:
            _reducers[group] = Reducer(Session(group, config))
        return _reducers[group]

    def __init__(self, session: Session) -> None:
        self.session = session
        self.join_hooks: list[weakref.ref[JoinState]] = []
        self._replicas: dict[int, Replica] = {}
        self._enlisted = 0
        self._forward_thread = threading.get_ident()
        self._schedule = Schedule()
        self._pass: BackwardPass | None = None
        self._lock = threading.RLock()  # autograd has a thread for each device

    @property
    def join(self) -> JoinState | None:
        """The hook of the first wrapper in an open `Join` context."""
        hooks = (reference() for reference in self.join_hooks)
        return next((hook for hook in hooks if hook is not None and hook.enabled), None)

    def forward_began(self) -> None:
        """Wait for a failed backward that another thread is still winding up."""
        with self._lock:
            self._forward_thread = threading.get_ident()

    def enlist(self, replica: Replica) -> int:
        self._replicas[self._enlisted] = replica
        self._enlisted += 1
        self._schedule = Schedule()
        return self._enlisted - 1

    def enter(self, replica: Replica) -> None:
        """From a hook: make this replica part of the running backward."""
        with self._lock:
            if self._pass is None:
                self._begin()
            assert self._pass is not None
            self._pass.enter(replica)

    def advance(self) -> None:
        with self._lock:
            assert self._pass is not None
            self._pass.advance()

    def note_failure(self, message: str) -> None:
        assert self._pass is not None
        self._pass.failure = message

    def stand_in(self) -> None:
        """On a rank that has joined: take part in the peers' backward, with no gradients."""
        current = self._new_pass()
        current.standing_in = True
        self._finish(current)

    def _new_pass(self) -> BackwardPass:
        self.session.watchdog.raise_fault()
        self.session.control.close_offer()
        expected = self._schedule.expect(self._replicas)
        current = BackwardPass(self.session, self._replicas, expected, joining=self.join is not None)
        current.divide_by_active = self.join is not None and self.join.divide_by_active
        return current

    def _begin(self) -> None:
        refuse_compiled_autograd()
        current = self._pass = self._new_pass()
        if self.join is not None:
            self.join.announce_step()
        span = trace("gradhooks.backward")
        span.__enter__()
        at_end_of_backward(partial(self._end, current, span), partial(self._abort, current, span))

    @never_compiled
    def _end(self, current: BackwardPass, span: trace) -> None:
        with ExitStack() as spans:
            spans.push(span)
            self._finish(current)

    def _abort(self, current: BackwardPass, span: trace) -> None:
        # The user is about to get the original exception. A fault found here is raised by the next call.
        current.failure = current.failure or "see its traceback for the cause"
        # If a device's autograd thread let go of the callback last, the user's `except` is already running.
        current.delivers = threading.get_ident() == self._forward_thread
        with suppress(GradhooksError):
            self._end(current, span)

    def _finish(self, current: BackwardPass) -> None:
        with self._lock:
            try:
                current.finish()
            finally:
                self._pass = None
                if current.order:
                    self._schedule.record(current.order)
