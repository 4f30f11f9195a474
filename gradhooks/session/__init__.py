"""A session is gradhooks' own set of connections among the ranks of one process group.

Nothing is ever sent on the user's group, where it could pair with one of the user's own collectives.
"""

import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist

from gradhooks._torch import distributed as backends
from gradhooks.config.schema import WatchdogConfig
from gradhooks.errors import GradhooksError
from gradhooks.session.control import Control
from gradhooks.session.dialer import Dialer
from gradhooks.session.interface import control_interface
from gradhooks.session.routes import Routes
from gradhooks.transport.lane import Job, Route
from gradhooks.watchdog import Watchdog
from gradhooks.watchdog.diagnosis import Fault
from gradhooks.watchdog.presence import host_id, machine_id


class Session:
    """Making one is collective. It closes when the group is freed, or the process exits."""

    def __init__(self, group: dist.ProcessGroup, config: WatchdogConfig) -> None:
        self.rank, self.world = group.rank(), group.size()
        self._pid = os.getpid()
        # A store can outlive both a restart and a process group, so each start gets keys of its own.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"gradhooks/{attempt}", group.get_group_store())
        self._store = dist.PrefixStore(str(store.add(f"starts/{self.rank}", 1)), store)
        self._backends: list[backends.Backend] = []
        self.watchdog = Watchdog(self._store, group, config)
        kinds = dist.get_backend_config(group)
        interface = None if "gloo" in kinds or self.world == 1 else control_interface()
        gloo = partial(backends.gloo_backend, rank=self.rank, world=self.world, interface=interface)
        self.control = Control(self._connect("control", gloo), self.watchdog)
        cards = self.control.meet("connecting", [host_id(), machine_id(), os.urandom(8).hex()])
        self.run_id: str = cards[0][2]
        hosts = [host for host, _, _ in cards]
        self._stopped = threading.Event()
        dialer = Dialer(self.control, self._stopped, interface, one_host=len(set(hosts)) == 1)
        if mesh := dialer.mesh([range(self.world)]):
            self.control.move_to(mesh)
        self.clock_offset = 0.0
        if len({machine for _, machine, _ in cards}) > 1:
            offset = self._measure_clock_offset()
            self.clock_offset = 0.0 if cards[0][1] == machine_id() else offset
        nccl_ranks = dist.get_process_group_ranks(group) if "nccl" in kinds else None
        self.routes = Routes(self._connect, dialer, self.control, self.watchdog, hosts, nccl_ranks)
        close = weakref.finalize(group, self._close)
        multiprocessing.util.Finalize(None, close, exitpriority=1)  # a forked child skips atexit

    def join_lanes(self) -> None:
        """Put the caller's next work after every submitted transfer."""
        for lane in self.watchdog.lanes:
            try:
                self.watchdog.wait(lane.join, "a transfer")
            except BaseException as error:
                self.fail(error)
                raise

    def run(self, route: Route, job: Job, label: str) -> None:
        route.submit(job, label)
        self.join_lanes()

    def fail(self, error: BaseException) -> None:
        """End the job for a local error that leaves this rank's transfers out of step with its peers'."""
        message = f"rank {self.rank} failed while reducing gradients: {type(error).__name__}: {error}"
        self.watchdog.fail(Fault(GradhooksError, message, [self.rank]))

    def _connect(self, name: str, make: Callable[[dist.Store], Any]) -> backends.Backend:
        backend = self.watchdog.blocking(
            partial(make, dist.PrefixStore(name, self._store)), "its peers to connect"
        )
        self._backends.append(backend)
        return backend

    def _measure_clock_offset(self) -> float:
        """At some instant of a round every rank is inside it. That bounds the offset from rank 0's clock."""
        spans = []
        for _ in range(8):
            entered = time.time()
            self.control.meet("comparing clocks", None)
            spans.append([entered, time.time()])
        pairs = list(zip(self.control.from_rank_0("comparing clocks", lambda: spans), spans, strict=True))
        lowest = max(theirs[0] - mine[1] for theirs, mine in pairs)
        highest = min(theirs[1] - mine[0] for theirs, mine in pairs)
        return (lowest + highest) / 2

    def _close(self) -> None:
        if os.getpid() != self._pid:  # a forked data loader
            return
        error = sys.exception() or getattr(sys, "last_value", None)
        unfinished = (
            self.watchdog.fault or self.control.busy or any(lane.oldest() for lane in self.watchdog.lanes)
        )
        self.watchdog.close(None if isinstance(error, SystemExit) else error)
        self._stopped.set()
        for lane in self.watchdog.lanes:
            lane.close()
        for backend in self._backends:
            if backend.name() == "nccl":
                backend.abort() if self.watchdog.fault or error else backend.shutdown()
            elif unfinished:
                backends.keep_for_ever(backend)
