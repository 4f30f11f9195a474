"""The wrapper that users put around a module."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Joinable, JoinHook

from gradhooks._torch import ddp
from gradhooks._torch.capture import compiles_callees_only, hidden_from_dynamo
from gradhooks.comm.cuda_stream import in_order_with_default_streams
from gradhooks.config import Config, load
from gradhooks.errors import ConfigError, GradhooksError, HookError, UnsupportedError
from gradhooks.handle import Handle
from gradhooks.hooks.comm_hooks import CommHook
from gradhooks.parallel import forward
from gradhooks.parallel.arguments import check_module, choose_group, device_indices
from gradhooks.parallel.attributes import Yielding
from gradhooks.parallel.ddp_surface import DDPSurface
from gradhooks.parallel.join import StandInHook
from gradhooks.parallel.state import STORED, ReducedBucket, WrapperState, serial
from gradhooks.parallel.weighted import weighted
from gradhooks.plan import Plan
from gradhooks.reducer.bucket_reducer import CODEC_AND_HOOK
from gradhooks.replica.inventory import own_parameters

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str] | None


class DataParallel(DDPSurface):
    """A drop-in for DistributedDataParallel. When `backward()` returns, each `.grad` is the mean over ranks.

    `config` is a path or a mapping, and wins key by key over the file that GRADHOOKS_CONFIG names. The other
    arguments are DDP's; docs/ddp.md says which of them have nothing left to do. Making a wrapper is
    collective, and raises on every rank if their models or configs differ.
    """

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
        self.module, self.dim = module, dim
        self.find_unused_parameters, self.static_graph = find_unused_parameters, static_graph
        self.gradient_as_bucket_view, self.require_forward_param_sync = gradient_as_bucket_view, True
        self.parameters_to_ignore = ddp.ignored_names(module)
        self.bucket_bytes_cap_list = [int(size * (1 << 20)) for size in bucket_cap_mb_list or ()]
        if device_mesh is not None:
            self.device_mesh = device_mesh
        sync_buffers = forward_sync_buffers is not None or broadcast_buffers is not False
        bucket_bytes = int((25 if bucket_cap_mb is None else bucket_cap_mb) * (1 << 20))
        state = self._gradhooks = WrapperState(
            module,
            defaults={"strategy": {"bucket_size": f"{bucket_bytes} B"}} if bucket_cap_mb else {},
            init_sync=init_sync,
            init_sync_buffers=sync_buffers,
            forward_sync_buffers=sync_buffers if forward_sync_buffers is None else forward_sync_buffers,
            requested_bucket_bytes=bucket_bytes,
            group=choose_group(process_group, device_mesh),
        )
        # A bad config is raised inside the agreement, so that the other ranks hear of it.
        try:
            state.config, problem = load(config, defaults=state.defaults), None
        except ConfigError as error:
            problem = error

        def check() -> None:
            if problem is not None:
                raise problem
            check_module(module, mixed_precision, state.config)
            devices = list(dict.fromkeys(parameter.device for parameter in own_parameters(module).values()))
            self.device, self.device_type = devices[0], devices[0].type
            self.is_multi_device_module = len(devices) > 1
            self.device_ids, self.output_device = device_indices(devices, device_ids, output_device)

        with in_order_with_default_streams(parameter.device for parameter in module.parameters()):
            state.local_replica().agree(check, between_steps=True)
        state.adopt_optimizers_in_backward()
        state.reach_optimizers()

    # Training.

    @compiles_callees_only
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        inputs, kwargs, outer, span = forward.enter(self, inputs, kwargs)
        try:
            output = forward.call(self.module, inputs, kwargs)
        except BaseException as error:
            forward.fail(outer, span, error)
            raise
        return forward.leave(self, outer, span, output)

    @hidden_from_dynamo
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> tuple[Any, Any]:
        """torch's `replicate` calls this and the next around a module of its own."""
        return forward.before(self, inputs, kwargs)

    @hidden_from_dynamo
    def _post_forward(self, output: Any) -> Any:
        return forward.after(self, output)

    @Yielding
    def weighted(self) -> Callable[[torch.Tensor, float | torch.Tensor], torch.Tensor]:
        """After `weighted(loss, count).backward()`, `.grad` is the mean over all items.

        `loss` is the mean over the `count` items of one micro-batch. A count of 0 contributes nothing.
        """
        return partial(weighted, self._gradhooks)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        if self._gradhooks.has_buffer_hook:
            raise UnsupportedError("a rank that has joined could not answer a buffer communication hook")
        self._gradhooks.logging_data.noted["join_uneven_inputs"] = 1
        divide_by_active = not kwargs.get("divide_by_initial_world_size", True)
        return StandInHook(self, self._replica(), self._gradhooks.group_reducer, divide_by_active)

    # What users can ask and change.

    @property
    def gradhooks_config(self) -> Config:
        """The config in use, under a name that no model has."""
        return self._gradhooks.config

    @Yielding
    def config(self) -> Config:
        return self._gradhooks.config

    @Yielding
    def plan(self) -> Plan:
        """The buckets in use. Print it for a table, or save it to pin it."""
        return self._replica().reducer.planner.plan

    @Yielding
    def stats(self) -> Callable[[], dict[str, float]]:
        """`stats()` gives this rank's recent timings, for any logger."""
        return self._gradhooks.stats

    def reconfigure(self, config: ConfigSource) -> None:
        """Collective, between steps: replace the config and plan afresh."""
        state = self._gradhooks
        replica, earlier = state.replica(), state.config

        def check() -> None:
            state.config = load(config, defaults=state.defaults)

        try:
            replica.agree(check, between_steps=True)
        except GradhooksError:
            state.config = earlier
            raise
        state.reach_optimizers()

    def check_weights(self) -> None:
        """Collective: raise `DriftError` on every rank if their trainable weights differ beyond rounding."""
        self._replica().check_weights()

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """Reduce each bucket with one of DDP's communication hooks, from the next forward on."""
        replica = self._gradhooks.local_replica()
        if not callable(hook):
            raise self._gradhooks.logging_data.note_error(TypeError("a communication hook must be callable"))
        if replica.comm_hook is not None:
            raise HookError("register_comm_hook can only be called once")
        if self._gradhooks.config.codec.name != "none":
            raise UnsupportedError(CODEC_AND_HOOK)
        replica.use_comm_hook(CommHook(state, hook))

    def register_bucket_hook(self, fn: Callable[[ReducedBucket], object]) -> Handle:
        """Call `fn(bucket)` for each bucket in plan order, with the means in, before backward returns."""
        if not callable(fn):
            raise HookError(f"a bucket hook must be callable, and {fn!r} is not")
        key, hooks = next(serial), self._gradhooks.bucket_hooks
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

    # Copies, which call no peer until they are trained.

    def __getstate__(self) -> dict[str, Any]:
        group = self._gradhooks.group
        if group is not None and group is not dist.group.WORLD and dist.is_initialized():
            raise UnsupportedError("only a wrapper on the default process group can be pickled or copied")
        runtime = ("_gradhooks", "_join_config", "_compiled_call_impl")
        attributes = {key: value for key, value in vars(self).items() if key not in runtime}
        namesakes = {key: attributes[key] for key in STORED if key in attributes}
        return attributes | self._gradhooks.stored() | ({"_namesakes": namesakes} if namesakes else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = {key: value for key, value in state.items() if key not in (*STORED, "_namesakes")}
        torch.nn.Module.__setstate__(self, attributes | state.get("_namesakes", {}))
        Joinable.__init__(self)
        self._gradhooks = WrapperState.restored(self.module, state)
        self._gradhooks.has_buffer_hook = "buffer_hook" in state
