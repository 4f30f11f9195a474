"""All that gradhooks keeps for a wrapper.

It is one attribute of the wrapper, so that its names collide with no model's or subclass's, and so that a
shallow copy of the wrapper, such as Accelerate makes, shares it.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from gradhooks._torch.ddp import step_in_backward, take_over_optimizers_in_backward
from gradhooks._torch.dtensor import is_dtensor
from gradhooks._torch.patches import Holder, since_import
from gradhooks._torch.subclasses import assignments_to_data
from gradhooks.config import Config, load, to_dict
from gradhooks.errors import UnsupportedError
from gradhooks.optim import early_load, intercept
from gradhooks.parallel.arguments import choose_group
from gradhooks.parallel.logging_data import LoggingData
from gradhooks.reducer.module_reducer import ModuleReducer
from gradhooks.replica.group import GroupReducer
from gradhooks.replica.inventory import own_parameters
from gradhooks.replica.replica import Replica
from gradhooks.sharded.tensor import foreach_operators
from gradhooks.telemetry.records import StepRecord

serial = itertools.count()
_SETTINGS = (
    "init_sync",
    "init_sync_buffers",
    "forward_sync_buffers",
    "requested_bucket_bytes",
    "require_backward_grad_sync",
)
STORED = (*_SETTINGS, "config", "_defaults", "_lineage")
"""Its keys in a pickled wrapper."""


@dataclass(frozen=True)
class ReducedBucket:
    """What a bucket hook is given. `gradients` are the parameters' `.grad`, holding the mean or None."""

    index: int
    names: list[str]
    gradients: list[torch.Tensor | None]


@dataclass(eq=False, repr=False)
class WrapperState:
    module: torch.nn.Module
    defaults: dict[str, Any]  # of the config, from DDP's arguments
    init_sync: bool
    init_sync_buffers: bool
    forward_sync_buffers: bool
    requested_bucket_bytes: int
    require_backward_grad_sync: bool = True
    config: Config = field(default_factory=Config)
    copy_of: int = -1  # a wrapper's number
    group: dist.ProcessGroup | None = None  # a copy has none until it is trained
    has_buffer_hook: bool = False

    def __post_init__(self) -> None:
        self.local: Replica | None = None
        self.bucket_hooks: dict[int, Callable[[ReducedBucket], object]] = {}
        self.buffer_futures: list[torch.futures.Future[Any]] = []
        self._stepped_in_backward: list[torch.Tensor] = []
        self.logging_data, self._serial = LoggingData(), next(serial)
        self._patches = Holder(early_load.loads_before_wrapping)
        self._patches.take_over(since_import)

    def stored(self) -> dict[str, Any]:
        number = self.local.number if self.local else None
        return {key: getattr(self, key) for key in _SETTINGS} | {
            "config": to_dict(self.config),
            "_defaults": self.defaults,
            "_lineage": self.copy_of if number is None else number,
        }

    @classmethod
    def restored(cls, module: torch.nn.Module, stored: Mapping[str, Any]) -> "WrapperState":
        settings = {key: stored[key] for key in _SETTINGS}
        config, copy_of = load(stored["config"]), stored["_lineage"]
        state = cls(module, stored["_defaults"], config=config, copy_of=copy_of, **settings)
        state.reach_optimizers()
        return state

    def process_group(self) -> dist.ProcessGroup:
        if self.group is None:
            self.group = choose_group(None, None)
        return self.group

    def local_replica(self) -> Replica:
        if self.local is None:
            self.group_reducer = GroupReducer.of(self.process_group(), self.config.watchdog)
            self.group_reducer.await_failed_backward()
            self.local = Replica(self, self.group_reducer, (self.copy_of, self._serial))
        return self.local

    def replica(self) -> Replica:
        """The replica, agreed with the peers. That is collective for a copy that has not been trained."""
        replica = self.local_replica()
        if replica.number is None:
            replica.agree()
        return replica

    # Moving to another default group, in an elastic job.

    def check_can_move(self) -> None:
        if self._stepped_in_backward:
            raise UnsupportedError("a lost rank could leave an optimizer that steps in backward half done")
        if self.local is not None and self.local.comm.was_captured:
            raise UnsupportedError(
                "a CUDA graph has captured this job's gradient reduction, so the job cannot be elastic: the "
                "graph would keep the connections of ranks that have left"
            )
        if self.has_buffer_hook or (self.local is not None and self.local.comm_hook is not None):
            raise UnsupportedError(
                "a communication hook has state that belongs to one process group, so it cannot be elastic. "
                "To compress gradients, set codec.name."
            )

    def leave_group(self) -> None:
        if self.local is not None:
            self.group_reducer.await_failed_backward()
            self.local.detach()
            del self.group_reducer
        self.local = self.group = None
        self.require_backward_grad_sync = True

    def join_default_group(self) -> None:
        """Collective. The weights are the caller's to share."""
        asked, self.init_sync = self.init_sync, False
        try:
            self.local_replica().agree(between_steps=True)
        finally:
            self.init_sync = asked

    def adopt_optimizers_in_backward(self) -> None:
        """Their own hooks would step on this rank's gradient. They are stepped once the mean is in."""
        self._stepped_in_backward += take_over_optimizers_in_backward(
            lambda: own_parameters(self.module).values()
        )

    def reach_optimizers(self) -> None:
        """Only if something here concerns them."""
        config, has_dtensors = self.config, any(map(is_dtensor, self.module.parameters()))
        if config.optimizer.shard or config.optimizer.master_weights or config.reduce_dtype or has_dtensors:
            self._patches.hold(intercept.optimizer_steps)
        if config.optimizer.shard:
            self._patches.hold(assignments_to_data, foreach_operators)
        if config.optimizer.master_weights:
            early_load.keep_noting_loads()
        if config.reduce_dtype:
            self._patches.hold(intercept.wide_gradients)
        if has_dtensors:
            self._patches.hold(intercept.mixed_tensors)

    def stats(self) -> dict[str, float]:
        return self.replica().log.stats()

    # What the reducer calls.

    def step_recorded(self, record: StepRecord) -> None:
        self.logging_data.add(record)

    def calls_after_backward(self, reducer: ModuleReducer) -> list[Callable[[], object]]:
        futures, self.buffer_futures = self.buffer_futures, []
        calls: list[Callable[[], object]] = [future.wait for future in futures]
        for bucket in reducer.buckets if self.bucket_hooks else ():
            gradients = [reducer.parameters[number].grad for number in bucket.numbers]
            reduced = ReducedBucket(bucket.index, [reducer.names[n] for n in bucket.numbers], gradients)
            calls += [partial(self._call_bucket_hook, key, reduced) for key in self.bucket_hooks]
        return calls + [partial(step_in_backward, parameter) for parameter in self._stepped_in_backward]

    def _call_bucket_hook(self, key: int, bucket: ReducedBucket) -> None:
        if key in self.bucket_hooks:  # it may have removed itself
            with torch.no_grad():
                self.bucket_hooks[key](bucket)
