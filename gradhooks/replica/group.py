"""The reducer of one process group. It owns the connections, and starts and ends each backward pass."""

import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist

from gradhooks import telemetry
from gradhooks._torch.autograd import in_backward
from gradhooks._torch.capture import never_compiled
from gradhooks._torch.ddp import compiled_autograd_is_on
from gradhooks._torch.distributed import destroy_may_raise, on_destroy, raise_from_destroy
from gradhooks._torch.patches import Holder
from gradhooks.comm.communicator import Communicator, interrupt_together
from gradhooks.config.schema import WatchdogConfig
from gradhooks.errors import DriftError, GradhooksError, UnsupportedError, ending_error
from gradhooks.observe import calls, hangs
from gradhooks.observe.watchdog.limits import describe_conflict, shared_limits
from gradhooks.observe.watchdog.threads import Watchdog
from gradhooks.reducer.backward_end import at_end_of_backward, end_in_order
from gradhooks.reducer.backward_pass import BackwardPass, Role
from gradhooks.reducer.weighting import forget_failed_backward
from gradhooks.replica import final_check
from gradhooks.replica.capture import check_capturable
from gradhooks.replica.faults import EndTheJob
from gradhooks.replica.replica import Replica, Wrapper
from gradhooks.replica.review import Review
from gradhooks.replica.schedule import Schedule
from gradhooks.telemetry import events
from gradhooks.tracing import trace


class JoinState(Protocol):
    """An open `Join` context."""

    divide_by_active: bool

    @property
    def enabled(self) -> bool: ...

    def announce_forward(self) -> None: ...

    def announce_step(self) -> None:
        """Wake the ranks that have run out of batches."""


class Follower(Protocol):
    """What `elastic.run` needs to know of the loop."""

    steps: int
    wants_pause: bool

    def forward_began(self) -> None: ...

    def backward_ended(self, pause: bool) -> None:
        """`pause` is the same on all ranks: whether any wanted one."""


_WIND_UP_SECONDS = 1.0
_MOST_SUMMARIES = 32
_reducers: weakref.WeakKeyDictionary[dist.ProcessGroup, "GroupReducer"] = weakref.WeakKeyDictionary()


def refuse_compiled_autograd() -> None:
    if compiled_autograd_is_on():
        raise UnsupportedError(
            "compiled autograd would trace gradhooks' hooks away, and leave gradients unreduced. "
            "Turn it off; torch.compile works without it."
        )


class GroupReducer:
    @staticmethod
    def of(group: dist.ProcessGroup, config: WatchdogConfig) -> "GroupReducer":
        """Collective the first time for each group. It closes with the group, or when the process exits."""
        if group not in _reducers:
            GroupReducer.register(group, config).connect()
        return _reducers[group]

    @staticmethod
    def find(group: Any) -> "GroupReducer | None":
        return None if group is None else _reducers.get(group)

    @staticmethod
    def every() -> list["GroupReducer"]:
        """Those of all groups. Any thread may ask."""
        return [each for key in _reducers.keyrefs() if (each := GroupReducer.find(key())) and not each.closed]

    @staticmethod
    def register(
        group: dist.ProcessGroup, config: WatchdogConfig, recoverable: bool = False
    ) -> "GroupReducer":
        """Local. `connect` comes next."""
        reducer = _reducers[group] = GroupReducer(group, config, recoverable)
        on_destroy(group, reducer.close)
        # A child that multiprocessing forked skips atexit, and runs these.
        multiprocessing.util.Finalize(reducer, _close, [weakref.ref(reducer)], exitpriority=1)
        return reducer

    def __init__(self, group: dist.ProcessGroup, config: WatchdogConfig, recoverable: bool) -> None:
        self.comm = Communicator(group, recoverable)
        self.follower: Follower | None = None
        self.closed, self._name = False, group.group_name
        self._pid = os.getpid()
        self._patches = Holder()
        self._steps = 0
        self._join_hooks: list[weakref.ref[JoinState]] = []
        self._replicas: dict[int, Replica] = {}
        self._enlisted = 0
        self._summaries: dict[int, final_check.Summary] = {}  # of the weights, by the wrappers' numbers
        self._conflict: str | None = None  # between their settings, as last reported
        self._forward_thread = threading.get_ident()
        self._schedule = Schedule()
        self._pass: BackwardPass | None = None
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._watchdog = Watchdog(self.comm, config, self._steps_made, EndTheJob(self.comm))

    def _steps_made(self) -> int:
        """By the count of the oldest wrapper. An elastic job has made some steps before this group."""
        if (follower := self.follower) is not None:
            return follower.steps
        alive = (replica for replica in list(self._replicas.values()) if not replica.is_deleted)
        self._steps = next((replica.next_step for replica in alive), self._steps)
        return self._steps

    def connect(self) -> None:
        self._watchdog.connect()
        self.comm.connect()

    def wrappers(self) -> list[Wrapper]:
        """In the order in which they were made."""
        return [wrapper for replica in self._replicas.values() if (wrapper := replica.wrapper) is not None]

    def configure(self, asking: Replica | None = None) -> None:
        """Give the watchdog the limits of the wrappers that exist. `asking` may not be enlisted yet."""
        replicas = dict.fromkeys([*self._replicas.values(), *filter(None, [asking])])
        configs = [wrapper.config.watchdog for each in replicas if (wrapper := each.wrapper) is not None]
        if not configs:
            return
        conflict = describe_conflict(configs)
        if conflict and conflict != self._conflict and self.comm.rank == 0:
            events.report("warning", conflict)
        self._conflict = conflict
        self._watchdog.configure(limits := shared_limits(configs))
        hangs.warn_after(limits.warn_after)
        if self.comm.state_server is not None:
            self.comm.state_server.patience = limits.abort_after

    def enlist(self, replica: Replica) -> int:
        # The last weight check covers wrappers that are gone, so this patch lasts as long as the group.
        self._patches.hold(destroy_may_raise)
        self._replicas[self._enlisted] = replica
        self._enlisted += 1
        self._schedule = Schedule()
        calls.count_afresh(self._name)
        return self._enlisted - 1

    def close(self) -> None:
        if self.closed or os.getpid() != self._pid:  # a forked data loader owns none of this
            return
        self.closed = True
        error = ending_error()
        if not error:
            with suppress(RuntimeError):  # a peer needs this rank's part of the last gather
                self.await_weights()
                self.comm.await_devices()
        # A script that cleans up in `finally` is handling the error that its peers will want to hear of.
        handled = None if isinstance(sys.exception(), SystemExit) else sys.exception()
        self._watchdog.say_farewell(error or handled)
        drift = None if error or handled else self._compare_weights()
        if error:
            interrupt_together([each.comm for each in (self, *self.every())], with_torchs_groups=True)
        self.comm.abort() if error or self.comm.waits.fault else self.comm.close()
        self._watchdog.close()
        for replica in self._replicas.values():
            replica.group_closed()
        if drift is not None and not raise_from_destroy(drift):
            events.report("error", f"DriftError: {drift}")
            final_check.fail_at_exit()
        telemetry.stop_writer()
        self._patches.release()

    def keep_summary(self, number: int, summary: final_check.Summary) -> None:
        self._summaries[number] = summary
        if len(self._summaries) > _MOST_SUMMARIES:  # a script may make and delete wrappers without end
            del self._summaries[min(self._summaries)]

    def _compare_weights(self) -> DriftError | None:
        waits = self.comm.waits
        if self.comm.world == 1 or waits.fault or waits.is_recoverable or self._watchdog.has_lost_store:
            return None
        for replica in list(self._replicas.values()):
            replica.summarize_weights()
        # The store may have gone with rank 0 just now, or the device may have failed.
        with suppress(RuntimeError), waits.blocking("the job's store"):
            return final_check.compare(self.comm, self._summaries)
        return None

    def await_weights(self) -> None:
        for replica in list(self._replicas.values()):
            replica.await_weights()

    # Uneven inputs.

    @property
    def join(self) -> JoinState | None:
        """The hook of the first wrapper in an open `Join` context."""
        for reference in self._join_hooks:
            if (hook := reference()) is not None and hook.enabled:
                return hook
        return None

    def open_join(self, hook: JoinState) -> None:
        """`Join` owns the hook, so the context ends with it even if an exception skips `close_join`."""
        self._join_hooks.append(weakref.ref(hook))

    def close_join(self, hook: JoinState) -> None:
        self._join_hooks = [each for each in self._join_hooks if each() not in (None, hook)]

    def parameters(self) -> list[torch.Tensor]:
        return [p for replica in self._replicas.values() for p in replica.reducer.parameters]

    def stand_in(self) -> None:
        """On a rank that has joined: take part in the peers' backward, with no gradients."""
        self._finish(self._new_pass(Role.JOINED, captured=False))

    # Backward passes.

    def forward_began(self) -> None:
        """Wait for a failed backward that another thread is still winding up."""
        with self._lock:
            self._forward_thread = threading.get_ident()
            forget_failed_backward()
        if self.follower is not None:
            self.follower.forward_began()

    def await_failed_backward(self) -> None:
        """A device's autograd thread may begin to wind one up only after the user has got the exception."""
        deadline = time.monotonic() + _WIND_UP_SECONDS
        while self._pass is not None and not in_backward() and time.monotonic() < deadline:
            time.sleep(0.001)
        with self._lock:
            pass

    def enter(self, replica: Replica) -> None:
        """From a hook: make this replica part of the running backward."""
        with self._lock:
            captured = self._pass.captured if self._pass else self.comm.is_capturing()
            if captured:
                replica.refresh_for_backward()
                check_capturable(replica, self.join is not None)
            current = self._pass or self._begin(captured)
            if self.follower is not None and replica.number is not None and not replica.steps:
                replica.log.continue_from(self.follower.steps)
            current.enter(replica)

    def note_failure(self, message: str) -> None:
        assert self._pass is not None
        self._pass.note_failure(message)

    def _new_pass(self, role: Role, captured: bool) -> BackwardPass:
        self.comm.waits.raise_fault()
        self.comm.control.before_backward()
        self.await_weights()
        expected = self._schedule.expect(self._replicas)
        pause = self.follower is not None and self.follower.wants_pause
        review = partial(Review, role=role, captured=captured)
        return BackwardPass(self.comm, self._replicas, expected, self._lock, role, review, captured, pause)

    def _begin(self, captured: bool) -> BackwardPass:
        refuse_compiled_autograd()
        join = self.join
        current = self._pass = self._new_pass(Role.TRAINING_IN_JOIN if join else Role.TRAINING, captured)
        if join is not None:
            join.announce_step()
        span, streams = trace("gradhooks.backward"), [stream.callers_stream() for stream in self.comm.streams]
        span.__enter__()
        end, abort = partial(self._end, current, span), partial(self._abort, current, span, streams)
        at_end_of_backward(
            partial(self._take_turns, current, end, abort) if len(_reducers) > 1 else end, abort
        )
        return current

    def _take_turns(self, current: BackwardPass, end: Callable[[], None], abort: Callable[[], None]) -> None:
        """Ranks may reach the wrappers of several groups in different orders, and must meet in the same."""
        end_in_order(self._name, end, abort)
        with self._lock:
            current.launch_rest()

    @never_compiled
    def _end(self, current: BackwardPass, span: trace, sets_gradients: bool = True) -> None:
        try:
            self._finish(current, sets_gradients)
        finally:
            span.__exit__(*sys.exc_info())

    def _abort(
        self, current: BackwardPass, span: trace, streams: Sequence[AbstractContextManager[object]]
    ) -> None:
        """The user is about to get the original exception. A fault found here is raised by the next call."""
        current.note_failure("see its traceback for the cause")
        with ExitStack() as stack, suppress(GradhooksError):
            for stream in streams:  # the next pass's copies must come after this one's transfers
                stack.enter_context(stream)
            # If a device's autograd thread let go of the callback last, the user's `except` is already
            # running, and may have cleared the gradients.
            self._end(current, span, sets_gradients=threading.get_ident() == self._forward_thread)

    def _finish(self, current: BackwardPass, sets_gradients: bool = True) -> None:
        with self._lock:
            try:
                join = self.join
                current.finish(join is not None and join.divide_by_active, sets_gradients)
            finally:
                self._pass = None
                current.release()
                if (report := current.report) is not None:
                    self._steps_made()  # which is remembered, in case the wrapper is deleted next
                    if self.follower is not None:
                        self.follower.backward_ended(report.pause)
                    for number in report.deleted_on_all:
                        del self._replicas[number]
                    if report.deleted_on_all:
                        self.configure()
                    if len(self._replicas) > 1:
                        self._schedule.record(report.order)


def _close(reference: "weakref.ref[GroupReducer]") -> None:
    if (reducer := reference()) is not None:
        reducer.close()
