"""The wrapper that users put around a module."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Joinable, JoinHook

from gradhooks._torch import ddp
from gradhooks._torch.autograd import in_backward
from gradhooks._torch.capture import compiles_callees_only, never_compiled
from gradhooks.config import Config, load, to_dict
from gradhooks.errors import ConfigError, GradhooksError, HookError, UnsupportedError
from gradhooks.handle import Handle
from gradhooks.health.drift import check_weights
from gradhooks.hooks.comm_hooks import CommHook
from gradhooks.parallel.arguments import WRAPPED_TWICE, check_module, choose_group, device_indices
from gradhooks.parallel.ddp_surface import DDPSurface
from gradhooks.parallel.join import StandInHook
from gradhooks.parallel.logging_data import LoggingData
from gradhooks.plan import Plan
from gradhooks.reducer.bucket_reducer import CODEC_AND_HOOK
from gradhooks.reducer.forward import after_forward, before_evaluation, before_forward, forward_ended
from gradhooks.reducer.group import GroupReducer, refuse_compiled_autograd
from gradhooks.reducer.module_reducer import ModuleReducer
from gradhooks.reducer.replica import Replica
from gradhooks.telemetry.records import StepRecord
from gradhooks.tracing import trace

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str] | None
_serial = itertools.count()


@dataclass(frozen=True)
class ReducedBucket:
    """What a bucket hook is given. `gradients` are the parameters' `.grad`, holding the mean or None."""

    index: int
    names: list[str]
    gradients: list[torch.Tensor | None]


class DataParallel(DDPSurface):
    """A drop-in for DistributedDataParallel. When `backward()` returns, each `.grad` is the mean over ranks.

    `config` is a path or a mapping, and wins key by key over the file that GRADHOOKS_CONFIG names. The other
    arguments are DDP's; docs/ddp.md says which of them have nothing left to do. Making a wrapper is
    collective, and raises on every rank if their models or configs differ.
    """

    _group: dist.ProcessGroup | None

    def __init__(
        self,
        module: torch.nn.Module,
        device_ids: Sequence[int | torch.device | str] | None = None,
        output_device: int | torch.device | str | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: dist.ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: object = None,
        param_to_hook_all_reduce: object = None,
        mixed_precision: object = None,
        device_mesh: Any = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: Sequence[int] | None = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
        *,
        config: ConfigSource = None,
    ) -> None:
        torch.nn.Module.__init__(self)
        Joinable.__init__(self)
        self.module, self.dim, self.init_sync = module, dim, init_sync
        self.find_unused_parameters, self.static_graph = find_unused_parameters, static_graph
        self.gradient_as_bucket_view = gradient_as_bucket_view
        self.init_sync_buffers = forward_sync_buffers is not None or broadcast_buffers is not False
        self.forward_sync_buffers = (
            self.init_sync_buffers if forward_sync_buffers is None else forward_sync_buffers
        )
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        self.parameters_to_ignore = ddp.ignored_names(module)
        self.requested_bucket_bytes = int((25 if bucket_cap_mb is None else bucket_cap_mb) * (1 << 20))
        self._defaults = (
            {"strategy": {"bucket_size": f"{self.requested_bucket_bytes} B"}} if bucket_cap_mb else {}
        )
        self._lineage = -1, next(_serial)
        self._forget_runtime()
        self._group = choose_group(process_group, device_mesh)
        # A bad config is raised inside the agreement, so that the other ranks hear of it.
        try:
            self.config, problem = load(config, defaults=self._defaults), None
        except ConfigError as error:
            self.config, problem = Config(), error

        def check() -> None:
            if problem is not None:
                raise problem
            check_module(module, mixed_precision, self.config)
            self._place(device_ids, output_device)

        self._local_replica().agree(check)

    # Training.

    @compiles_callees_only
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        inputs, kwargs, outer, span = self._enter_forward(inputs, kwargs)
        try:
            output = _call(self.module, inputs, kwargs)
        except BaseException as error:
            _fail_forward(outer, span, error)
            raise
        return self._leave_forward(outer, span, output)

    @never_compiled
    def _enter_forward(self, inputs: Any, kwargs: Any) -> tuple[Any, Any, Any, trace]:
        """The start of a `with` block that is kept out of Dynamo's sight."""
        if self.device_ids:
            device = torch.device(self.device_type, self.device_ids[0])
            inputs, kwargs = ddp.inputs_to_device(inputs, kwargs, device)
        outer = ddp.active_ddp()
        if outer is not None and not isinstance(outer, DataParallel) and self in outer.modules():
            raise UnsupportedError(WRAPPED_TWICE)
        if not in_backward():  # else a checkpoint is recomputing it
            self._prepare()
        span = trace("gradhooks.forward")
        span.__enter__()
        return inputs, kwargs, ddp.set_active_ddp(self), span

    def _prepare(self) -> None:
        sync_buffers = self.forward_sync_buffers and self.require_forward_param_sync
        if not torch.is_grad_enabled():
            if self._local is not None and sync_buffers:
                before_evaluation(self._local)
            return
        refuse_compiled_autograd()
        replica = self._local_replica()
        self._reducer.forward_began()
        join = self._reducer.join
        if join is not None:
            join.announce_forward()
        before_forward(replica, sync_buffers, joining=join is not None)

    @never_compiled
    def _leave_forward(self, outer: Any, span: trace, output: Any) -> Any:
        ddp.set_active_ddp(outer)
        span.__exit__()
        if not torch.is_grad_enabled():
            return output
        replica = self._local_replica()
        if in_backward():
            replica.refresh_for_backward()
        else:
            if self.require_forward_param_sync != self.require_backward_grad_sync:
                self.require_forward_param_sync = self.require_backward_grad_sync
            forward_ended(replica, self.require_backward_grad_sync)
        return after_forward(replica, output, self.module.training)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        divide_by_active = not kwargs.get("divide_by_initial_world_size", True)
        return StandInHook(self, self._replica(), self._reducer, divide_by_active)

    # What users can ask and change.

    @property
    def plan(self) -> Plan:
        """The buckets in use. Print it for a table, or save it to pin it."""
        return self._replica().reducer.planner.plan

    def stats(self) -> dict[str, float]:
        """This rank's recent timings, for any logger."""
        log = self._replica().log
        log.read_steps()
        return log.recorder.stats()

    def reconfigure(self, config: ConfigSource) -> None:
        """Collective, between steps: replace the config and plan afresh."""
        replica, earlier = self._replica(), self.config

        def check() -> None:
            self.config = load(config, defaults=self._defaults)

        try:
            replica.agree(check)
        except GradhooksError:
            self.config = earlier
            raise

    def check_weights(self) -> None:
        """Collective: raise `DriftError` on every rank unless all hold the same trainable weights."""
        replica = self._replica()
        check_weights(replica.comm.control, replica.reducer.weights, replica.steps)

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """Reduce each bucket with one of DDP's communication hooks, from the next forward on."""
        replica = self._local_replica()
        if not callable(hook):
            raise TypeError("a communication hook must be callable")
        if replica.comm_hook is not None:
            raise HookError("register_comm_hook can only be called once")
        if self.config.codec.name != "none":
            raise UnsupportedError(CODEC_AND_HOOK)
        replica.use_comm_hook(CommHook(state, hook))

    def register_bucket_hook(self, fn: Callable[[ReducedBucket], object]) -> Handle:
        """Call `fn(bucket)` for each bucket in plan order, with the means in, before backward returns."""
        if not callable(fn):
            raise HookError(f"a bucket hook must be callable, and {fn!r} is not")
        key, hooks = next(_serial), self._bucket_hooks
        hooks[key] = fn
        return Handle(lambda: hooks.pop(key))

    def codec_state_dict(self) -> dict[str, Any]:
        """This rank's error feedback, to keep beside a checkpoint. Empty without a codec."""
        codec = self._replica().reducer.bucket_reducer.codec
        return {} if codec is None else codec.state_dict()

    def load_codec_state_dict(self, state: Mapping[str, Any]) -> None:
        codec = self._replica().reducer.bucket_reducer.codec
        if codec is not None:
            codec.load_state_dict(state)
        elif state:
            raise ConfigError("this state belongs to a codec, and the config names none")

    # What the reducer calls.

    def step_recorded(self, record: StepRecord) -> None:
        self._logging_data.add(record)

    def bucket_hook_calls(self, reducer: ModuleReducer) -> list[Callable[[], object]]:
        calls: list[Callable[[], object]] = []
        for bucket in reducer.buckets if self._bucket_hooks else ():
            gradients = [reducer.parameters[number].grad for number in bucket.numbers]
            reduced = ReducedBucket(bucket.index, [reducer.names[n] for n in bucket.numbers], gradients)
            calls += [partial(self._call_bucket_hook, key, reduced) for key in self._bucket_hooks]
        return calls

    def _call_bucket_hook(self, key: int, bucket: ReducedBucket) -> None:
        if key in self._bucket_hooks:  # it may have removed itself
            with torch.no_grad():
                self._bucket_hooks[key](bucket)

    # Copies, which call no peer until they are trained.

    def __getstate__(self) -> dict[str, Any]:
        if self._group is not None and self._group is not dist.group.WORLD and dist.is_initialized():
            raise UnsupportedError("only a wrapper on the default process group can be pickled or copied")
        runtime = (
            "_group",
            "_local",
            "_reducer",
            "_bucket_hooks",
            "_logging_data",
            "_join_config",
            "_compiled_call_impl",
        )
        state = {key: value for key, value in self.__dict__.items() if key not in runtime}
        number = self._local.number if self._local else None
        return state | {
            "config": to_dict(self.config),
            "_lineage": self._lineage[0] if number is None else number,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.nn.Module.__setstate__(self, state)
        Joinable.__init__(self)
        self.config, self._lineage = load(state["config"]), (state["_lineage"], next(_serial))
        self._forget_runtime()

    def _forget_runtime(self) -> None:
        self._group = None
        self._local = None
        self._bucket_hooks: dict[int, Callable[[ReducedBucket], object]] = {}
        self._logging_data = LoggingData()

    @property
    def process_group(self) -> dist.ProcessGroup:  # type: ignore[override]
        if self._group is None:
            self._group = choose_group(None, None)
        return self._group

    @property
    def bucket_bytes_cap(self) -> int:  # type: ignore[override]
        """Where Dynamo cuts a compiled graph. It ignores the plan, so that a new plan compiles nothing."""
        return max(1 << 20, self.config.strategy.bucket_size)

    def _local_replica(self) -> Replica:
        if self._local is None:
            self._reducer = GroupReducer.of(self.process_group, self.config.watchdog)
            self._local = Replica(self, self._reducer, self._lineage)
        return self._local

    def _replica(self) -> Replica:
        """The replica, agreed with the peers. That is collective for a copy that has not been trained."""
        replica = self._local_replica()
        if replica.number is None:
            replica.agree()
        return replica

    def _place(self, device_ids: Sequence[Any] | None, output_device: Any) -> None:
        devices = list(dict.fromkeys(parameter.device for parameter in self.module.parameters()))
        self.device, self.device_type = devices[0], devices[0].type
        self.is_multi_device_module = len(devices) > 1
        self.device_ids, self.output_device = device_indices(devices, device_ids, output_device)


def _call(module: torch.nn.Module, inputs: Any, kwargs: Any) -> Any:
    """Under torch.compile(wrapper), this is the frame that Dynamo compiles."""
    return module(*inputs, **kwargs)


@never_compiled
def _fail_forward(outer: Any, span: trace, error: BaseException) -> None:
    ddp.set_active_ddp(outer)
    span.__exit__(type(error), error, error.__traceback__)
