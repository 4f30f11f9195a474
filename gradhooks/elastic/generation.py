"""One default process group of an elastic job, from its forming to its end."""

import os
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist

from gradhooks._torch import distributed as backends
from gradhooks._torch.capture import hidden_from_dynamo
from gradhooks._torch.nccl import group_arguments
from gradhooks._torch.patches import Holder, Patch, patch
from gradhooks.comm.communicator import interrupt_together
from gradhooks.comm.severing import Sockets, connected_to, made_by_gloo
from gradhooks.comm.waits import Fault
from gradhooks.config.schema import WatchdogConfig
from gradhooks.elastic.protocol import View, connect_seconds
from gradhooks.errors import RankLostError
from gradhooks.replica.group import Follower, GroupReducer
from gradhooks.telemetry.recorder import GENERATION_VARIABLE

_STOP = Fault(RankLostError, "the ranks are regrouping, and elastic.run will enter `train` again", [])
_BACKSTOP = 60.0  # seconds after `abort_after`, for a wait that the watchdog cannot see
_GLOO_TIMEOUTS = 5  # it waits so many for a peer to connect, and nothing can end that wait
_guarded: list["Generation"] = []  # the one whose collectives are being watched


class Generation:
    """The training thread forms and closes it. `stop` and `abort` come from another, at any moment."""

    def __init__(self, view: View, rank: int) -> None:
        self.view, self.rank = view, rank
        self.is_formed = self.is_aborted = False
        self._reducer: GroupReducer | None = None
        self._device: torch.device | None = None
        self._is_stopped = self._has_unconfirmed = False
        self._group_sockets, self._store_sockets = Sockets(), Sockets()
        self._lock, self._thread = threading.Lock(), threading.get_ident()

    @property
    def reducer(self) -> GroupReducer:
        assert self._reducer is not None
        return self._reducer

    @property
    def fault(self) -> Fault | None:
        return self._reducer.comm.waits.fault if self._reducer else _STOP if self._is_stopped else None

    def form(
        self,
        open_store: Callable[[], dist.Store],
        store_port: int,
        backend: str,
        device: torch.device,
        config: WatchdogConfig,
        follower: Follower,
    ) -> None:
        """Collective. It leaves a new default group, with gradhooks' connections."""
        rank, world = self.rank, len(self.view.members)
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), TORCHELASTIC_USE_AGENT_STORE="True")
        os.environ[GENERATION_VARIABLE] = str(self.view.generation)
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # or torch would abort, or end the process
        # After a NCCL error torch's watchdog sleeps for four times this, and closing the group waits for it.
        os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "100")
        self._device = device
        with self._store_sockets.noting(connected_to(store_port)):
            store = dist.PrefixStore(f"generation/{self.view.generation}", open_store())
        hook, timeout = sys.excepthook, timedelta(seconds=connect_seconds(world) / _GLOO_TIMEOUTS)
        arguments = group_arguments(backend, device, connect_later=True)
        try:
            _await_all(store, world)
            with self._group_sockets.noting(made_by_gloo(timeout), connected_to(store_port)):
                dist.init_process_group(
                    backend, store=store, rank=rank, world_size=world, timeout=timeout, **arguments
                )
        except RuntimeError as error:
            raise RankLostError(f"the ranks could not form a process group: {error}") from error
        finally:
            sys.excepthook = hook  # torch wraps it once more at each call
        group: Any = dist.group.WORLD
        # torch would split the script's own groups off a group that is bound to a device. Those then share a
        # lock with it, and cannot be aborted together.
        group.bound_device_id = None
        store.set_timeout(timedelta(seconds=config.abort_after + _BACKSTOP))
        backends.set_group_timeout(group, config.abort_after + _BACKSTOP)
        with self._lock:
            self._reducer = reducer = GroupReducer.register(group, config, recoverable=True)
            if self._is_stopped:
                reducer.comm.waits.fail(_STOP)
        reducer.follower, _guarded[:] = follower, [self]
        self._patches = Holder(_guarded_collectives)
        reducer.connect()
        if device.type == "cuda" and "nccl" in backend:  # no abort can end NCCL's first call
            reducer.comm.waits.call(partial(_connect, group, device), "NCCL to connect")

    def stop(self) -> None:
        """From now on the training thread raises rather than use the result of a collective."""
        with self._lock:
            self._is_stopped = True
            if self._reducer is not None:
                self._reducer.comm.waits.fail(_STOP)

    def abort(self) -> None:
        """Let go of a training thread that is blocked in Gloo, in the store, or behind a NCCL kernel."""
        self.stop()
        with self._lock:
            if self.is_aborted:
                return
            self.is_aborted = True
            self._group_sockets.sever()
            if not self.is_formed:
                self._store_sockets.sever()
            if self._reducer is not None:
                comms = [reducer.comm for reducer in GroupReducer.every()]
                interrupt_together(comms, with_torchs_groups=True, device=self._device)

    def close(self) -> None:
        self.abort()
        _guarded.clear()
        backends.discard_groups()

    def hand_over(self) -> None:
        """The job is done. The group stays for the rest of the script, where a lost rank is an error."""
        _guarded.clear()
        self.reducer.follower, self.reducer.comm.waits.is_recoverable = None, False

    def confirm_async_collectives(self) -> None:
        if self._has_unconfirmed:
            self._has_unconfirmed = False
            self.reducer.comm.confirm()

    def await_peers(self, point: str) -> None:
        """Returns once every rank has reached the same point. A rank at another point causes an error."""
        self.confirm_async_collectives()
        self.reducer.comm.control.all_gather_object(point, None)

    def run_collective(self, collective: Callable[[], Any]) -> Any:
        """One of the user's. The watchdog sees the wait, and no aborted one's result reaches the script."""
        comm = self.reducer.comm
        comm.waits.raise_fault()  # an aborted NCCL group would try to connect again
        if threading.get_ident() != self._thread or comm.waits.current is not None:
            return collective()
        with comm.waits.blocking("a collective"):
            result = collective()
        if isinstance(result, dist.Work):
            self._has_unconfirmed = True
        else:
            comm.confirm()
        return result


def _await_all(store: dist.Store, world: int) -> None:
    """An abort can end this wait. After it no rank is late, so Gloo needs only a short time-out."""
    if store.add("arrived", 1) == world:
        store.set("all arrived", "")
    store.wait(["all arrived"], timedelta(seconds=connect_seconds(world)))


def _connect(group: Any, device: torch.device) -> None:
    with torch.cuda.device(device):
        group.allreduce([torch.zeros(1, device=device)]).wait()


@patch("collectives in an elastic job")
def _guarded_collectives(changes: Patch) -> None:
    backends.decorate_collectives(changes, _guarding)


def _guarding(collective: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(collective)
    @hidden_from_dynamo
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not _guarded:
            return collective(*args, **kwargs)
        return _guarded[0].run_collective(partial(collective, *args, **kwargs))

    return call
