"""One wrapped module on this rank: its hooks, its buckets, and the ranks' agreement about both."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from gradhooks import codecs, fx
from gradhooks._torch.autograd import post_accumulate_hooks
from gradhooks._torch.capture import never_compiled
from gradhooks._torch.ddp import plain_torch
from gradhooks.bucket import Bucket, Slot
from gradhooks.config import Config, to_dict
from gradhooks.embedding_hook import EmbeddingHook
from gradhooks.errors import UnsupportedError
from gradhooks.matrix_hook import MatrixHook, is_large_matrix
from gradhooks.plan import Plan
from gradhooks.reduce_hook import ReduceHook, find_reduce_hook, run_last
from gradhooks.reducer.agreement import agree
from gradhooks.reducer.broadcast import BufferStash, broadcast
from gradhooks.reducer.drift import DriftCheck, checksums, compare
from gradhooks.reducer.gradients import Gradients
from gradhooks.reducer.inventory import Inventory, describe_tensor, plain_name
from gradhooks.reducer.outlet import CODEC_AND_HOOK, Outlet
from gradhooks.reducer.planner import Planner
from gradhooks.reducer.protocols import Coordinator, Wrapper
from gradhooks.reducer.timeline import Timeline
from gradhooks.telemetry import Recorder
from gradhooks.transport.lane import Stamp

_FROZEN_STEPS = 10


class Replica:
    def __init__(self, wrapper: Wrapper, coordinator: Coordinator, lineage: tuple[int, int]) -> None:
        """Local. `lineage` is the number of the wrapper that this is a copy of, and a serial number."""
        self.coordinator, self.session, self._lineage = coordinator, coordinator.session, lineage
        self._wrapper = weakref.ref(wrapper)
        self.number: int | None = None  # the same on all ranks, from the first agreement on
        self.clock: Callable[[], Stamp] | None = None
        self.stale = self._must_agree = True
        self.gone = False
        self.armed = False  # the latest forward was outside no_sync, and its backward has not come
        self.looked = False  # the module has been examined since the last pass
        self.steps = 0
        self.plans = 0
        self.outlet = Outlet()
        self.gradients = Gradients([])
        self.stash, self.drift = BufferStash(), DriftCheck()
        self.frozen: list[str] = []  # planned, but needing no gradient just now
        self._frozen_for = 0
        self.timeline: Timeline | None = None
        self.inventory: Inventory | None = None
        self._agreed: Inventory | None = None
        self._config: Config | None = None
        self._ceded: set[int] = set()  # parameters that a newer wrapper has taken over
        self._hook_tables: list[dict[int, Any]] = []
        self._hook_count = 0
        self._unplanned: list[torch.Tensor] = []  # frozen, with no hook
        self.planner: Planner
        self.recorder: Recorder
        weakref.finalize(wrapper, self.detach)

    @property
    def wrapper(self) -> Wrapper:
        wrapper = self._wrapper()
        assert wrapper is not None
        return wrapper

    # What the hooks call.

    def begin(self) -> bool:
        wrapper = self._wrapper()
        if wrapper is None or not (wrapper.require_backward_grad_sync or self.armed):
            return False
        self._enter()
        return True

    @never_compiled
    def _enter(self) -> None:
        self.coordinator.enter(self)

    def bucket_filled(self, bucket: Bucket, last: Slot) -> None:
        bucket.ready, bucket.last = bucket.route.lane.now(), last.name
        self.coordinator.advance()

    def hook_failed(self, message: str) -> None:
        if self.clock is not None or self.begin():
            self.coordinator.note_failure(message)

    def optimizer_stepped(self, optimizer: object) -> None:
        self.drift.optimizer_steps[id(optimizer)] += 1

    # Keeping up with the module.

    def look(self) -> None:
        """Local and cheap: notice what the user has frozen, unfrozen, cast or replaced."""
        if sum(map(len, self._hook_tables)) != self._hook_count:
            for hook in self.gradients.hooks:
                run_last(hook.parameter)
            self._hook_count = sum(map(len, self._hook_tables))
        if self.inventory is None or not self.inventory.is_current():
            inventory = Inventory(self.wrapper.module)
            if not all(parameter.is_leaf for parameter in inventory.parameters.values()):
                return  # torch.func.functional_call has lent it other tensors for one forward
            self.inventory = inventory
            planned, wanted = [hook.name for hook in self.gradients.hooks], set(self._wanted())
            same = self._agreed is not None and inventory.has_same_parameters(self._agreed)
            self.stale = self._must_agree or not same or not wanted.issubset(planned)
            self.frozen = [name for name in planned if name not in wanted]
        self.looked = True

    def look_again(self) -> None:
        """As backward begins, for a module that was called directly, or unfroze a part in its forward."""
        if not self.looked or any(parameter.requires_grad for parameter in self._unplanned):
            self.look()

    def require_agreement(self) -> None:
        self.stale = self._must_agree = True

    def cede(self, parameter: torch.Tensor) -> None:
        self._ceded.add(id(parameter))
        self.require_agreement()

    def agree(self, check: Callable[[], None] | None = None) -> None:
        """Collective. Compare the ranks' models, copy new weights from rank 0, and plan afresh."""
        self.require_agreement()
        with plain_torch():
            agree(self.session.control, partial(self._describe, check))
            assert self.inventory is not None
            if self.number is None:
                self.number = self.coordinator.enlist(self)
            self._connect()
            self._copy_new_weights()
            self._agreed = self.inventory
            self._attach()
        self.stale = self._must_agree = False
        self.frozen = []

    def _wanted(self) -> list[str]:
        assert self.inventory is not None
        return [
            name
            for name in self.inventory.trainable
            if id(self.inventory.parameters[name]) not in self._ceded
        ]

    def _describe(self, check: Callable[[], None] | None) -> dict[str, Any]:
        if check is not None:
            check()
        wrapper = self.wrapper
        self.inventory = Inventory(wrapper.module)
        if self._config is None or self._config.codec != wrapper.config.codec:
            self.outlet.codec = codecs.create(wrapper.config.codec)
        if self.outlet.codec is not None and self.outlet.comm_hook is not None:
            raise UnsupportedError(CODEC_AND_HOOK)
        options = {
            "the wrapper's number": self.number,
            "init_sync": wrapper.init_sync,
            "broadcast_buffers": wrapper.init_sync_buffers,
            "the communication hook": self.outlet.comm_hook and self.outlet.comm_hook.name,
            "a pinned plan": wrapper.config.strategy.plan is not None,
        }
        buffers = self._new_buffers().items()
        return {
            "config": to_dict(wrapper.config),
            "options": options,
            "parameter": self.inventory.describe(self._agreed),
            "buffer": [[plain_name(name), describe_tensor(buffer)] for name, buffer in buffers],
        }

    def _new_buffers(self) -> dict[str, torch.Tensor]:
        assert self.inventory is not None
        wanted = self._agreed is None and self.wrapper.init_sync and self.wrapper.init_sync_buffers
        return self.inventory.buffers() if wanted else {}

    def _copy_new_weights(self) -> None:
        assert self.inventory is not None
        known = {id(parameter) for parameter in self._agreed.parameters.values()} if self._agreed else set()
        new = [parameter for parameter in self.inventory.parameters.values() if id(parameter) not in known]
        if self._agreed is not None or self.wrapper.init_sync:
            broadcast(self.session, [*new, *self._new_buffers().values()])

    def _connect(self) -> None:
        """Apply the config: routes, the watchdog's limits, and telemetry."""
        assert self.inventory is not None and self.number is not None
        config, session = self.wrapper.config, self.session
        sizes = {parameter.device: 0 for parameter in self.inventory.parameters.values()}
        for parameter in map(self.inventory.parameters.__getitem__, self._wanted()):
            sizes[parameter.device] += parameter.nbytes
        session.watchdog.config = config.watchdog
        routes = {device: session.routes.choose(device, config.transport, n) for device, n in sizes.items()}
        self.outlet.connect(routes, config.overlap)
        device, route = next(iter(routes.items()))
        if self._config is None or self._config.telemetry != config.telemetry:
            self.recorder = Recorder(
                config.telemetry,
                rank=dist.get_rank(),
                world=dist.get_world_size(),
                run_id=session.run_id,
                clock_offset=session.clock_offset,
            )
        if self.timeline is None or self.timeline.lane is not route.lane:
            self.timeline = Timeline(self.number, route.lane)
        self._config = config
        about = {"name": type(self.wrapper.module).__name__, "device": str(device), "config": to_dict(config)}
        self.recorder.emit(
            {"kind": "model", "model": self.number, "transport": route.transports[0].name, **about}
        )

    def _attach(self) -> None:
        assert self.inventory is not None and self._config is not None
        self.gradients.release()
        hooks = [self._hook(name, self.inventory.parameters[name]) for name in self._wanted()]
        self.gradients = Gradients(hooks)
        self._unplanned = [p for p in self.inventory.parameters.values() if not p.requires_grad]
        self._hook_tables = [post_accumulate_hooks(hook.parameter) for hook in hooks]
        self._hook_count = sum(map(len, self._hook_tables))
        order = [hook for hook in reversed(hooks) if id(hook.parameter) not in self.inventory.sparse]
        if self.session.rank == 0 and self.steps == 0 and self._config.strategy.plan is None:
            places = {
                plain_name(name): n for n, name in enumerate(fx.predict_order(self.wrapper.module) or ())
            }
            order.sort(key=lambda hook: places.get(hook.name, len(places)))
        self.drift.cancel()
        self.planner = Planner(
            self.session.control, self._config, order, self._adopt, self.outlet.comm_hook is not None
        )
        self._adopt(self.planner.plan, "the first plan")

    def _hook(self, name: str, parameter: torch.Tensor) -> ReduceHook:
        assert self.inventory is not None
        if earlier := find_reduce_hook(parameter):
            earlier.handle.remove()
            earlier.owner.cede(parameter)
        if id(parameter) in self.inventory.large_tables - self.inventory.sparse:
            return EmbeddingHook(name, parameter, self, self.session.world)
        return (MatrixHook if is_large_matrix(parameter) else ReduceHook)(name, parameter, self)

    def _adopt(self, plan: Plan, reason: str) -> None:
        hooks = {hook.name: hook for hook in self.gradients.hooks}
        # A communication hook divides for itself.
        scale = 1.0 if self.outlet.comm_hook else 1 / self.session.world
        buckets = []
        for index, planned in enumerate(plan.buckets):
            slots = [hooks[name] for name in planned.names]
            buckets.append(
                Bucket(index, slots, self.outlet.routes[slots[0].parameter.device], scale, planned.split)
            )
            self.outlet.prepare(buckets[-1])
        self.gradients.use(buckets)
        self.plans += 1
        about = {"plan": self.plans - 1, "step": self.steps, "strategy": plan.strategy, "reason": reason}
        self.recorder.emit(
            {"kind": "plan", "model": self.number, **about, "buckets": plan.to_dict()["buckets"]}
        )

    def detach(self) -> None:
        """The wrapper is gone. Only the buckets' sizes stay, until the ranks have all noticed."""
        if self.timeline is not None and self.timeline.lane.runs_behind_host and not self.gone:
            self.read_timeline()
            self.recorder.flush()
        self.gradients.release()
        self._unplanned = []
        self.gone = True
        self.inventory = self._agreed = None
        self.stash.drop()
        self.__dict__.pop("planner", None)
        self.__dict__.pop("recorder", None)

    # Services for a backward pass.

    @property
    def sort_key(self) -> tuple[float, int, int]:
        """By number. Copies that have none yet follow, by what they were copied from and then by age."""
        return (float("inf") if self.number is None else self.number), *self._lineage

    def drop_long_frozen(self) -> bool:
        """After a step. Parameters frozen for a moment keep their buckets; those that stay so lose them."""
        self._frozen_for = self._frozen_for + 1 if self.frozen else 0
        if self._frozen_for < _FROZEN_STEPS or self.wrapper.config.strategy.plan is not None:
            return False
        self._frozen_for = 0
        self.agree()
        return True

    def send(self, bucket: Bucket, in_backward: bool = False) -> None:
        self.outlet.send(bucket, bucket is self.gradients.queue[-1], in_backward)

    def read_timeline(self) -> None:
        wrapper = self._wrapper()
        for sample in self.timeline.read() if self.timeline and not self.gone else ():
            self.planner.add(sample)
            self.recorder.emit(sample.record)
            if wrapper is not None:
                wrapper.step_recorded(sample.record)

    def check_weights(self) -> None:
        """Collective, and waits for the device."""
        hooks = self.gradients.hooks
        with plain_torch():
            mine = checksums([hook.parameter for hook in hooks]).tolist() if hooks else []
        compare(
            [hook.name for hook in hooks], self.session.control.meet("checking weights", mine), self.steps
        )
