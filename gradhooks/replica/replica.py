"""One wrapped module on this rank, and the ranks' agreement about what it holds."""

import weakref
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from enum import Enum, auto
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch.autograd.graph import Node

from gradhooks import codecs
from gradhooks._torch.capture import never_compiled, uncompiled
from gradhooks._torch.cuda import relaxed_capture
from gradhooks._torch.ddp import plain_torch
from gradhooks._torch.patches import Holder
from gradhooks.comm.broadcast import broadcast, is_resident
from gradhooks.comm.communicator import Communicator
from gradhooks.config import Config, to_dict
from gradhooks.errors import GradhooksError, UnsupportedError
from gradhooks.hooks.comm_hooks import CommHook
from gradhooks.hooks.reduce_hooks import find_wrapper_hook
from gradhooks.observe import hangs, loop
from gradhooks.observe.nonfinite import NonFiniteCheck
from gradhooks.observe.run_log import Identity, RunLog
from gradhooks.observe.scaler import scaler_calls
from gradhooks.reducer.bucket_reducer import CODEC_AND_HOOK
from gradhooks.reducer.misweighted import another_backward_reached
from gradhooks.reducer.module_reducer import ModuleReducer
from gradhooks.reducer.origin import origin_of
from gradhooks.reducer.precision import set_gradient_dtypes
from gradhooks.reducer.weighting import MIXED, Count, Weighting, running
from gradhooks.replica.agreement import agree
from gradhooks.replica.buffers import BufferSync
from gradhooks.replica.drift import DriftCheck
from gradhooks.replica.final_check import Summary
from gradhooks.replica.inventory import Inventory, describe_tensor, plain_name
from gradhooks.replica.newcomers import Newcomers, new_parameters
from gradhooks.replica.step_check import step_check_of
from gradhooks.telemetry.records import StepRecord

_FROZEN_STEPS = 10


class ReplicaState(Enum):
    """Whether the ranks agree on what the module holds. Only `Replica` writes it."""

    NEEDS_AGREEMENT = auto()
    """The replica is new, or its config or hooks have changed. Only an agreement ends this state."""
    CHANGED = auto()
    """The module's parameters are not those that were agreed. Undoing the change also ends this state."""
    AGREED = auto()
    """The buckets fit the module, and are the same on all ranks."""
    DELETED = auto()
    """The wrapper is gone, or has left the process group. This state is final."""


class Wrapper(Protocol):
    """The side of `DataParallel` that the reducer sees."""

    module: torch.nn.Module
    config: Config
    init_sync: bool
    init_sync_buffers: bool
    forward_sync_buffers: bool
    require_backward_grad_sync: bool
    has_buffer_hook: bool

    def step_recorded(self, record: StepRecord) -> None: ...

    def calls_after_backward(self, reducer: ModuleReducer) -> list[Callable[[], object]]: ...


class Group(Protocol):
    """The side of the `GroupReducer` that a replica sees."""

    comm: Communicator
    closed: bool

    def enlist(self, replica: "Replica") -> int: ...

    def configure(self, asking: "Replica") -> None: ...

    def enter(self, replica: "Replica") -> None: ...

    def note_failure(self, message: str) -> None: ...

    def await_weights(self) -> None: ...

    def keep_summary(self, number: int, summary: Summary) -> None: ...


class Replica:
    def __init__(self, wrapper: Wrapper, group: Group, lineage: tuple[int, int]) -> None:
        """Local. `lineage` is the number of the wrapper that this is a copy of, and a serial number."""
        self.comm, self._group, self._lineage = group.comm, group, lineage
        self._wrapper = weakref.ref(wrapper)
        self.number: int | None = None  # the same on all ranks, from the first agreement on
        self.reducer: ModuleReducer
        self.log: RunLog
        self.config: Config  # as last agreed
        self.steps = 0  # synchronised backward passes. The steps that users see are counted by the log
        self._state, self.is_trained = ReplicaState.NEEDS_AGREEMENT, False
        self.inventory: Inventory | None = None
        self.comm_hook: CommHook | None = None
        self.buffer_sync, self.drift = BufferSync(self.comm), DriftCheck(self.comm)
        self.nonfinite = NonFiniteCheck(self.comm, self._own_norm_read)
        # The latest forward was outside no_sync, so the next backward is synchronised even inside.
        self.sync_pending = False
        self.has_local_gradients = False  # a local backward has run since the last synchronised one
        self.in_pass = False
        self.last_weighting: Weighting | None = None
        self._has_unweighted_gradients = False  # as far as an optimizer's steps show
        self._gathers: list[Callable[[Collection[Node]], None]] = []  # each finishes a sharded optimizer's
        self._fresh = False  # the module has been examined since the last pass
        self._frozen_for = 0
        self._agreed: Inventory | None = None
        self._codec: codecs.Codec | None = None
        self._released: dict[int, torch.Tensor] = {}  # parameters that another wrapper has taken over, by id
        self._unplanned: list[torch.Tensor] = []  # frozen, with no hook
        self._loops_streams: list[AbstractContextManager[object]] = []  # as of the last step
        self._newcomers = Newcomers(self)
        self._patches = Holder(new_parameters, scaler_calls, hangs.hang_watch)
        self._at_wrappers_end = weakref.finalize(wrapper, self.detach)

    @property
    def wrapper(self) -> Wrapper | None:
        return self._wrapper()

    @property
    def is_stale(self) -> bool:
        """Whether the buckets have to wait until the ranks have agreed on new ones."""
        return self._state in (ReplicaState.NEEDS_AGREEMENT, ReplicaState.CHANGED)

    @property
    def is_deleted(self) -> bool:
        return self._state is ReplicaState.DELETED

    @property
    def next_step(self) -> int:
        """The number by which users know the step that the next backward belongs to. Any thread may ask."""
        log = vars(self).get("log")
        return 0 if log is None else log.shown(log.steps.upcoming)

    @property
    def latest_step(self) -> int:
        """The same, for the step that the latest backward belonged to."""
        log = vars(self).get("log")
        return 0 if log is None else log.shown(max(log.steps.number, 0))

    @property
    def sort_key(self) -> tuple[float, int, int]:
        """By number. Copies that have none yet follow, by what they were copied from and then by age."""
        return (float("inf") if self.number is None else self.number), *self._lineage

    def synced_buffers(self) -> list[torch.Tensor]:
        """Those that each forward takes from rank 0."""
        wrapper = self._wrapper()
        if wrapper is None or self.inventory is None or self.comm.world == 1:
            return []
        wanted = wrapper.forward_sync_buffers and not wrapper.has_buffer_hook
        return self.inventory.unnamed_buffers() if wanted else []

    def checks_weights_every(self) -> int:
        """0 for never. A communication hook such as local SGD lets the weights differ."""
        wrapper = self._wrapper()
        if wrapper is None or self.comm.world == 1 or self.comm_hook is not None:
            return 0
        return wrapper.config.watchdog.check_weights_every

    # What the hooks call.

    def begin(self) -> bool:
        wrapper = self._wrapper()
        if (
            wrapper is None
            or self._group.closed
            or not (wrapper.require_backward_grad_sync or self.sync_pending)
        ):
            self.has_local_gradients = True
            self.note_backward()
            return False
        self._enter()
        return True

    def begin_pass(self) -> None:
        """A synchronised backward has reached this module."""
        loop.wrappers_passes += 1
        self.refresh_for_backward()
        self.in_pass = True
        self.note_backward()

    def origin(self, has_spent_gradients: bool) -> int:
        wrapper = self._wrapper()
        is_in_eval_mode = wrapper is not None and not wrapper.module.training
        return origin_of(self.sync_pending, is_in_eval_mode, has_spent_gradients)

    def note_backward(self) -> None:
        """The running backward adds to these gradients."""
        another_backward_reached(self)
        if running:
            running[0].reach(self)
        else:
            self._has_unweighted_gradients = True

    def begin_weighted(self, count: Count) -> None:
        own, unweighted = self.weighting(), self._has_unweighted_gradients
        self._has_unweighted_gradients = False
        if unweighted:
            own.restart()
            if self.in_pass or own.holds_any_gradient(self.reducer.parameters):
                raise UnsupportedError(MIXED)
        own.begin(self.reducer.parameters, self.begin, count)

    def weighting(self) -> Weighting:
        device, channel = next(iter(self.reducer.channels.items()))
        if self.last_weighting is None or self.last_weighting.device != device:
            self.last_weighting = Weighting(channel, device)
        return self.last_weighting

    def all_parameters(self) -> Iterable[torch.Tensor]:
        """With those that the wrapper ignores."""
        inventory = self.inventory
        return () if inventory is None else inventory.all_parameters()

    def ignored_parameters(self) -> Iterable[torch.Tensor]:
        return () if self.inventory is None else self.inventory.ignored_parameters()

    @never_compiled
    def _enter(self) -> None:
        self._group.enter(self)

    def is_synchronising(self) -> bool:
        """Whether the script expects this rank's gradients to be reduced."""
        wrapper = self._wrapper()
        is_wanted = wrapper is not None and (wrapper.require_backward_grad_sync or self.sync_pending)
        return (
            is_wanted and self.number is not None and not self._group.closed and not self.has_local_gradients
        )

    def newcomer_has_gradient(self, parameter: torch.Tensor) -> None:
        if self.in_pass or self._wrapper() is None:
            return
        if self._newcomers.take_news():
            self.refresh()
        if self.inventory is not None and id(parameter) in self.inventory.parameter_ids:  # it may have left
            self.begin()

    def hook_failed(self, message: str) -> None:
        if self.begin():
            self._group.note_failure(message)

    def optimizer_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        if not self.is_deleted:
            self.log.optimizer_stepped(optimizer, lambda: self.reducer.parameters)
        self.drift.optimizer_stepped(optimizer, self.reducer.parameters if self._is_checked_at_end() else [])
        self.nonfinite.norms.scalers.optimizer_stepped()
        self._has_unweighted_gradients = False
        if self.last_weighting is not None:
            self.last_weighting.optimizer_stepped()

    def release(self, parameter: torch.Tensor) -> None:
        self._released[id(parameter)] = parameter
        self.require_agreement()

    # From step to step.

    def check_weights(self) -> None:
        """Collective. Raise `DriftError` on every rank if the ranks differ."""
        self.await_weights()
        step_check_of(self.comm).compare_all()
        self.drift.check_now(self.reducer.weights, self.next_step)

    def await_weights_with(self, finish: Callable[[Collection[Node]], None]) -> None:
        if finish not in self._gathers:
            self._gathers.append(finish)

    def await_weights(self, roots: Collection[Node] = ()) -> None:
        """After a forward with these `roots`, or before our own code reads weights, which no guard sees."""
        while self._gathers:
            self._gathers.pop()(roots)

    def reclaim(self) -> None:
        """At a training forward: take parameters back from a wrapper that is gone, or was never trained."""
        self.is_trained = True
        for key, parameter in list(self._released.items()):
            if (hook := find_wrapper_hook(parameter)) is None or not hook.owner.is_trained:
                del self._released[key]
                self.require_agreement()

    def end_pass(self, counts: bool) -> None:
        self.steps += counts
        if counts:
            self._loops_streams = [stream.callers_stream() for stream in self.comm.streams]
        self.sync_pending = self.has_local_gradients = self.in_pass = self._fresh = False

    def refresh(self) -> None:
        """Local and cheap: notice what the user has frozen, unfrozen, cast or replaced."""
        wrapper = self._wrapper()
        assert wrapper is not None
        if self.number is not None and not self.reducer.check_hooks():
            self.require_agreement()
        known = self.inventory if self.inventory and self.inventory.module is wrapper.module else None
        if known is None or self.is_stale or self._has_thawed() or not known.is_current():
            inventory = Inventory(wrapper.module)
            if not all(parameter.is_leaf for parameter in inventory.parameters.values()):
                return  # torch.func.functional_call has lent it other tensors for one forward
            self.inventory = inventory
            planned, wanted = [] if self.number is None else self.reducer.names, set(self._wanted(inventory))
            same = self._agreed is not None and inventory.has_same_parameters(self._agreed)
            if self._state in (ReplicaState.AGREED, ReplicaState.CHANGED):
                fits = same and wanted.issubset(planned)
                self._state = ReplicaState.AGREED if fits else ReplicaState.CHANGED
        self._fresh = True

    def refresh_for_backward(self) -> None:
        """For a module that was called directly, unfroze a part in its forward, or has got hooks since."""
        if (
            not self._fresh
            or self._has_thawed()
            or (self.number is not None and not self.reducer.check_hooks())
        ):
            self.refresh()

    def _has_thawed(self) -> bool:
        return any(map(attrgetter("requires_grad"), self._unplanned))

    def drop_long_frozen(self, some_are_frozen: bool) -> bool:
        """Collective, after a step. Parameters frozen for a moment keep their slots, and others lose them."""
        wrapper = self._wrapper()
        self._frozen_for = self._frozen_for + 1 if some_are_frozen else 0
        if self._frozen_for < _FROZEN_STEPS or wrapper is None or wrapper.config.strategy.plan is not None:
            return False
        self._frozen_for = 0
        self.agree(between_steps=True)
        return True

    def flush_log(self) -> None:
        """Under CUDA the last steps are read only now."""
        if not self.is_deleted and self.log.timeline.clock.runs_behind_host:
            with suppress(RuntimeError), plain_torch():  # the device has failed
                for record in self.nonfinite.last_records():
                    self.log.nonfinite(record, compared=self.comm.world == 1)
                self.log.flush()
        elif not self.is_deleted:
            self.log.flush()

    def _is_checked_at_end(self) -> bool:
        """It goes by the agreed config, since the wrapper may be gone. A sharded step has its own check."""
        is_wanted = self.number is not None and self.config.watchdog.check_weights_every > 0
        return (
            is_wanted and self.comm.world > 1 and self.comm_hook is None and not self.config.optimizer.shard
        )

    def summarize_weights(self) -> None:
        """Local. Leave the group what it needs to compare this replica with the others when the job ends."""
        waits = self.comm.waits
        if self.is_deleted or waits.fault or waits.stopped.is_set() or self.comm.is_capturing():
            return
        if self.number is None or not self._is_checked_at_end() or not self.drift.has_seen_training:
            return
        with suppress(RuntimeError), plain_torch(), torch.no_grad():  # the device has failed
            weights = {name: weight for name, weight in self.reducer.weights.items() if is_resident(weight)}
            if weights and not any(weight.is_meta for weight in weights.values()):
                edits = (
                    self.drift.edits_since_step(self.reducer.parameters),
                    self.drift.has_moved_since_step(),
                )
                self._group.keep_summary(
                    self.number, Summary(weights, *edits, self.steps, self.log.timeline.clock)
                )

    def group_closed(self) -> None:
        self.flush_log()
        self._patches.release()
        if not self.is_deleted:
            self.log.close()

    def detach(self) -> None:
        """The wrapper is gone, or has left the group. Only the buckets' sizes stay, until all ranks know."""
        self._at_wrappers_end.detach()
        if self.number is not None and not self.is_deleted:
            with suppress(GradhooksError):
                self.await_weights()
            with suppress(RuntimeError), ExitStack() as stack:  # the device has failed
                # Python's collector may call this on any thread, while a side stream is current, and while
                # this thread or another is capturing a CUDA graph of some other model.
                for stream in self._loops_streams:
                    stack.enter_context(stream)
                for device in (each.device for each in self.comm.streams if each.clock.runs_behind_host):
                    stack.enter_context(relaxed_capture(device))
                self.flush_log()
                self.summarize_weights()
            self.reducer.release()
            assert self._agreed is not None
            unwrapped = (p for p in self._agreed.parameters.values() if not find_wrapper_hook(p))
            set_gradient_dtypes(unwrapped, widen=False)
            self.log.close()
            del self.log
        self._state, self._unplanned, self._released = ReplicaState.DELETED, [], {}
        self.inventory = self._agreed = self.last_weighting = None
        self.buffer_sync.release()
        self._newcomers.clear()
        self.drift.release()
        self._patches.release()

    # Agreement.

    def use_comm_hook(self, hook: CommHook) -> None:
        self.comm_hook = hook
        self.require_agreement()

    def require_agreement(self) -> None:
        if not self.is_deleted:
            self._state = ReplicaState.NEEDS_AGREEMENT

    def agree(self, check: Callable[[], None] | None = None, between_steps: bool = False) -> None:
        """Collective. Compare the ranks' models, copy new weights from rank 0, and plan afresh."""
        self.require_agreement()
        wrapper = self._wrapper()
        assert wrapper is not None
        self._group.await_weights()
        with plain_torch():
            agree(self.comm.control, partial(self._describe, wrapper, check))
            assert self.inventory is not None
            if wrapper.config.optimizer.shard and self.comm.world > 1:
                self.comm.serve_state()
                self._separate_buffers(wrapper, self.inventory)
            self._group.configure(self)
            self.comm.drop_unwanted_shares()
            set_gradient_dtypes(self.inventory.parameters.values(), wrapper.config.reduce_dtype is not None)
            settled = between_steps or wrapper.config.strategy.plan is not None
            also = () if settled else self._unreduced(self.inventory)
            self._rebuild(wrapper, self.inventory, self._wanted(self.inventory, also))
        self._state = ReplicaState.AGREED

    def _separate_buffers(self, wrapper: Wrapper, inventory: Inventory) -> None:
        """Collective. A forward begins with a broadcast of buffers, while the weights are being gathered."""
        if wrapper.config.optimizer.overlap:
            buffers = inventory.unnamed_buffers() if wrapper.forward_sync_buffers else []
            if self.comm.control.all_reduce_object("wrapping a model", bool(buffers), max):
                for device in dict.fromkeys(p.device for p in inventory.parameters.values()):
                    self.comm.separate_broadcasts(device)

    def _wanted(self, inventory: Inventory, also: Collection[str] = ()) -> list[str]:
        own = ((name, p) for name, p in inventory.parameters.items() if id(p) not in self._released)
        return [name for name, parameter in own if parameter.requires_grad or name in also]

    def _unreduced(self, inventory: Inventory) -> set[str]:
        """Collective. Frozen parameters that may hold a gradient from a local backward, on any rank."""
        mine = [
            name for name, p in inventory.parameters.items() if not p.requires_grad and p.grad is not None
        ]
        return set().union(*self.comm.control.all_gather_object("wrapping a model", mine))

    def _describe(self, wrapper: Wrapper, check: Callable[[], None] | None) -> dict[str, Any]:
        if check is not None:
            check()
        self.inventory = Inventory(wrapper.module)
        in_use = None if self.number is None else self.reducer.bucket_reducer.codec
        keep = in_use is not None and in_use.config == wrapper.config.codec
        self._codec = in_use if keep else codecs.create(wrapper.config.codec)
        if self._codec is not None and self.comm_hook is not None:
            raise UnsupportedError(CODEC_AND_HOOK)
        options = {
            "the wrapper's number": self.number,
            "init_sync": wrapper.init_sync,
            "broadcast_buffers": wrapper.init_sync_buffers,
            "the communication hook": self.comm_hook and self.comm_hook.name,
            "a pinned plan": wrapper.config.strategy.plan is not None,
        }
        buffers = self._first_buffers(wrapper, self.inventory).items()
        return {
            "config": to_dict(wrapper.config),
            "options": options,
            "parameter": self.inventory.describe(self._agreed),
            "buffer": [[plain_name(name), describe_tensor(buffer)] for name, buffer in buffers],
        }

    def _first_buffers(self, wrapper: Wrapper, inventory: Inventory) -> dict[str, torch.Tensor]:
        wanted = self._agreed is None and wrapper.init_sync and wrapper.init_sync_buffers
        return inventory.buffers() if wanted else {}

    def _rebuild(self, wrapper: Wrapper, inventory: Inventory, names: list[str]) -> None:
        config, earlier = wrapper.config, None if self.number is None else self.reducer
        reducer = ModuleReducer(
            self, self.comm, config, inventory, names, self._codec, self.comm_hook, earlier
        )
        if self._agreed is not None or wrapper.init_sync:
            known = set(map(id, self._agreed.parameters.values())) if self._agreed else set()
            new = [parameter for parameter in inventory.parameters.values() if id(parameter) not in known]
            broadcast(self.comm, [*new, *self._first_buffers(wrapper, inventory).values()])
        if earlier is not None:
            earlier.release()
        self._newcomers.clear()
        reducer.attach(self)
        self.reducer, self._agreed, self.config = reducer, inventory, config
        if self.number is None:
            self.number = self._group.enlist(self)
            comm = self.comm
            identity = Identity(
                comm.global_rank, comm.global_world, comm.run_id, comm.clock_offset, not comm.rank
            )
            self.log = RunLog(identity, self.number, self._step_recorded)
            if wrapper.init_sync and wrapper.init_sync_buffers:
                self.buffer_sync.keep_copy(self.synced_buffers())
        device, channel = next(iter(reducer.channels.items()))
        about = {"name": type(wrapper.module).__name__, "transport": channel.transports[0].name}
        self.log.describe(config, device, channel.stream.clock, about)
        if earlier is None and config.telemetry.enabled:
            key = f"{self.comm.run_id}/{self.number}"
            self.log.findings.compare_batches(self.comm.group(), key, self.comm.members)
        self.log.time_passes_of(wrapper.module, uncompiled(wrapper.module))
        self.log.plan(reducer.planner.plan, "the first plan", self.log.steps.upcoming)
        planned = set(names)
        self._unplanned = [
            p for n, p in inventory.parameters.items() if not p.requires_grad and n not in planned
        ]
        self.drift.cancel()

    def _own_norm_read(self, backward: int, norm: float, is_notable: bool) -> None:
        if not self.is_deleted:
            self.log.own_norm(backward, norm, is_notable)

    def _step_recorded(self, record: StepRecord) -> None:
        if (wrapper := self._wrapper()) is not None:
            wrapper.step_recorded(record)


def replica_of(parameter: torch.Tensor) -> Replica | None:
    """That of the wrapper which reduces this parameter."""
    hook = find_wrapper_hook(parameter)
    return hook.owner if hook and isinstance(hook.owner, Replica) else None
