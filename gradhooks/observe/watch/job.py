"""The timing of a watched job, for as long as one default process group lasts."""

import os
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel.distributed import DistributedDataParallel

from gradhooks._torch import stock
from gradhooks._torch.autograd import queue_callback
from gradhooks._torch.capture import hidden_from_dynamo, uncompiled
from gradhooks._torch.ddp import compiled_autograd_is_on, plain_torch
from gradhooks.comm.communicator import store_of_this_start
from gradhooks.comm.cpu.threads import HostClock
from gradhooks.comm.cuda_stream import clock_of
from gradhooks.comm.stream import Clock
from gradhooks.config import Config
from gradhooks.hooks.optimizer_steps import parameters_of
from gradhooks.observe import calls, loop
from gradhooks.observe.findings import same_data
from gradhooks.observe.run_log import Identity, RunLog, open_recorder
from gradhooks.observe.scaler import ScalerWatch
from gradhooks.observe.watch.losses import LossCheck
from gradhooks.observe.watch.profile import DDPProfile
from gradhooks.telemetry import Recorder
from gradhooks.telemetry.places import call_site


class WatchedJob:
    """A backward is timed in two parts: autograd's own work, and the wait for DDP or FSDP2 after it."""

    def __init__(self, config: Config, fail: Callable[[Exception], None], retire: Callable[[], None]) -> None:
        """`retire` is called once a `gradhooks.DataParallel` trains, since that records its own steps."""
        self._config, self._fail, self._retire = config, fail, retire
        self._identity, self._transport = _identify()
        self.follows_fsdp2 = False
        self._log: RunLog | None = None  # from the first backward on
        self._file: Recorder | None = None
        self._thread = get_ident()
        self._wrappers_passes = loop.wrappers_passes
        self._model: weakref.ref[torch.nn.Module] | None = None  # the first that this pass has called
        self._ddps: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._syncing: list[weakref.ref[DistributedDataParallel]] = []  # those that the next backward reduces
        self._profile: DDPProfile | None = None
        self._losses: LossCheck | None = None
        self._hooks = ExitStack()  # those that last for one backward
        self._is_computing = False
        self._reduced: DistributedDataParallel | None = None  # the first that the running backward reduces
        self._scalers = ScalerWatch()
        self._scaler: weakref.ref[torch.amp.GradScaler] | None = None  # of the running backward
        self._device = torch.device("cpu")

    def open_file(self) -> None:
        """So that a warning or an error is recorded even before the first step."""
        self._file = self._file or open_recorder(self._config, self._identity)

    def flush(self) -> None:
        if self._log is not None and self._losses is not None and not self._log.timeline.clock.is_capturing():
            self._log.timeline.await_device()
            self._losses.read(at_once=True)
            self._log.flush()

    def close(self) -> None:
        self._hooks.close()
        calls.running.pop(self._thread, None)
        try:
            self.flush()
        finally:
            if self._log is not None:
                self._log.close()

    # What the loop does.

    def forward_began(self, module: torch.nn.Module, arguments: object) -> None:
        if self._log is not None and same_data.collecting:
            same_data.note_inputs(arguments)
        if self._model is None and (self._log is None or get_ident() == self._thread):
            self._model = weakref.ref(module)
            if (log := self._log) is not None and not log.timeline.clock.is_capturing():
                with plain_torch():
                    log.forward_began()

    def ddp_forward_ended(self, ddp: DistributedDataParallel) -> None:
        is_stock = not hasattr(ddp, "_gradhooks")
        if is_stock and torch.is_grad_enabled():
            self._ddps.add(ddp)
            self._syncing = [each for each in self._syncing if each() not in (ddp, None)]
            self._syncing += [weakref.ref(ddp)] * ddp.require_backward_grad_sync

    def backward_began(self, roots: Sequence[Any]) -> bool:
        """Returns whether this backward is timed."""
        if loop.wrappers_passes != self._wrappers_passes:
            self._retire()
            return False
        tensors = [root for root in roots if isinstance(root, torch.Tensor)]
        if self._log is None and tensors:
            self._start(tensors[0])
        log, losses = self._log, self._losses
        if log is None or losses is None or get_ident() != self._thread or log.timeline.clock.is_capturing():
            return False
        syncing = [ddp for each in self._syncing if (ddp := each()) is not None]
        with plain_torch():
            log.steps.check_gradients()
            losses.add(tensors)
        call = None
        for ddp in syncing:
            calls.note(
                ddp.process_group, call := calls.Call(calls.GRADIENT_SYNC, "", call_site(sys._getframe()))
            )
        if not compiled_autograd_is_on():  # it would trace our hooks
            nodes = [each.grad_fn for each in tensors if each.grad_fn is not None]
            for node in nodes:
                self._hooks.callback(node.register_prehook(partial(self._root_reached, call)).remove)
            if self._profile is not None and syncing and len(self._ddps) == 1:
                self._profile.follow_backward(syncing[0], nodes, self._hooks)
        self._syncing, self._is_computing, self._reduced = [], True, next(iter(syncing), None)
        log.timeline.forward_ended()
        log.timeline.backward_began()
        return True

    def backward_returned(self, has_raised: bool) -> None:
        log, losses, model = self._log, self._losses, self._model() if self._model else None
        assert log is not None and losses is not None
        self._hooks.close()
        self._model = None
        calls.running.pop(self._thread, None)
        if has_raised or loop.wrappers_passes != self._wrappers_passes:
            self._reduced = None
            log.timeline.discard()
            losses.drop_latest()
            return
        self._end_computing()
        with plain_torch():
            number = log.count_pass(
                log.steps.begins_step, self._reduced is not None, partial(_parameters, model)
            )
            log.timeline.step_ended(number, plan=0, extra_bytes=0, cut_off_bytes=0, details=None)
            losses.read(at_once=False)
            reduced, self._reduced = self._reduced, None
            log.sample_figures(
                partial(_means, reduced), partial(self._scalers.scale_of, self._scaler, self._device)
            )
            if self._profile is not None and self._profile.record_if_complete():
                self._profile = None
        log.catch_up(at_once=not log.timeline.clock.runs_behind_host)

    def optimizer_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        self._scalers.optimizer_stepped()
        if self._log is not None:
            with plain_torch():
                self._log.optimizer_stepped(optimizer, partial(parameters_of, optimizer))

    # Inside a backward.

    @hidden_from_dynamo
    def _root_reached(self, call: calls.Call | None, _: object) -> None:
        """The engine runs its end callbacks in order, so this one comes before DDP's and FSDP2's."""
        try:
            queue_callback(partial(self._autograd_ended, call))
        except Exception as error:
            self._fail(error)

    @hidden_from_dynamo
    def _autograd_ended(self, call: calls.Call | None) -> None:
        try:
            if self._end_computing() and call is not None:
                calls.running[self._thread] = call
        except Exception as error:
            self._fail(error)

    def _end_computing(self) -> bool:
        was_computing, self._is_computing = self._is_computing, False
        if was_computing and self._log is not None:
            self._scaler = self._scalers.current()
            self._log.timeline.backward_ended(packing_seconds=0.0)
        return was_computing

    def _start(self, loss: torch.Tensor) -> None:
        model = self._model() if self._model else None
        device = next((each.device for each in _parameters(model) if each.is_cuda), loss.device)
        clock: Clock = clock_of(device) if device.type == "cuda" else HostClock()
        if clock.is_capturing() or device.type == "meta":
            return
        calls.device = device if device.type == "cuda" else calls.device
        self._thread, ddp = get_ident(), next(iter(self._ddps), None)
        is_sharded = self.follows_fsdp2 and stock.is_fully_sharded(model)
        named = model if ddp is None else ddp.module
        about: dict[str, Any] = {
            "name": "?" if named is None else type(uncompiled(named)).__name__,
            "transport": _backend_for(self._transport, device),
            "watched": "ddp" if ddp else "fsdp2" if is_sharded else "other",
        }
        about |= {"copies_back": not ddp.gradient_as_bucket_view} if ddp else {}
        log = self._log = RunLog(self._identity, 0, lambda record: None)
        # The other tables of the config would only say how our own wrapper is to work.
        config, self._device = self._config, device
        own = Config(telemetry=config.telemetry, watchdog=config.watchdog, findings=config.findings)
        log.describe(own, device, clock, about)
        if self._identity.world > 1 and dist.is_initialized():
            log.findings.compare_batches(
                dist.group.WORLD, self._identity.run_id, stock.data_parallel_ranks(ddp, model)
            )
        log.timeline.stopwatch.on_failure = self._fail
        self._losses = LossCheck(log, self._identity.rank, self._config.watchdog.on_nonfinite != "ignore")
        if ddp is not None and self._identity.world > 1 and log.recorder.folder is not None:
            self._profile = DDPProfile(log, self._fail)


def _parameters(model: torch.nn.Module | None) -> Iterable[torch.Tensor]:
    return () if model is None else model.parameters()


def _means(ddp: DistributedDataParallel | None) -> dict[str, torch.Tensor | None]:
    """Only DDP is known to have reduced its gradients when backward returns."""
    named = {} if ddp is None else stock.reduced_parameters(ddp)
    return {name: p.grad for name, p in named.items() if type(p.grad) is torch.Tensor}


def _identify() -> tuple[Identity, str]:
    """The ranks agree on an id through the store, where the first one's stands, so none waits for a peer.

    For the same reason no clock offset is measured, and the hosts' clocks are taken to agree.
    """
    run_id, group = os.urandom(8).hex(), dist.group.WORLD
    if group is None:
        return Identity(int(os.environ.get("RANK", "0")), 1, run_id, 0.0, True), "nothing"
    store: Any = store_of_this_start(group, "gradhooks-watch")
    run_id = store.compare_set("run_id", "", run_id).decode()
    identity = Identity(group.rank(), group.size(), run_id, 0.0, group.rank() == 0)
    return identity, dist.get_backend_config(group)


def _backend_for(backends: str, device: torch.device) -> str:
    """`backends` is like "cpu:gloo,cuda:nccl"."""
    by_device = dict(each.partition(":")[::2] for each in backends.split(","))
    return by_device.get(device.type) or backends
