"""The attributes and private methods of DDP that frameworks reach for."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from gradhooks._torch.ddp import ignored_names, is_ignored, plain_torch, preserving_versions
from gradhooks.comm.broadcast import broadcast
from gradhooks.errors import GradhooksError, UnsupportedError
from gradhooks.parallel.attributes import Shared
from gradhooks.parallel.state import WrapperState
from gradhooks.replica.replica import Replica


class ReducerSurface:
    """Stands where DDP has its C++ reducer. Lightning's manual optimisation calls these before backward."""

    def __init__(self, state: WrapperState) -> None:
        self._state = state

    def _rebuild_buckets(self) -> bool:
        """Plans change at the end of a backward, so there is never one to make here."""
        return False

    def _delay_all_reduce(self) -> None:
        """DDP defers a static graph's first reduction to this call. Here it has already happened."""

    def prepare_for_backward(self, outputs: object) -> None:
        """Synchronise the next backward, even if `require_backward_grad_sync` is off by then."""
        self._state.replica().sync_pending = True

    def _install_post_backward_futures(self, futures: Iterable[torch.futures.Future[Any]]) -> None:
        self._state.buffer_futures += futures


class DDPSurface(DistributedDataParallel):
    """A subclass, because frameworks test `isinstance`. None of DDP's own machinery is ever built."""

    _gradhooks: WrapperState
    logger = None
    mixed_precision = None
    broadcast_bucket_size = 250 << 20  # for those who call DDP's own broadcast helpers
    require_backward_grad_sync: Any = Shared()
    forward_sync_buffers: Any = Shared()
    init_sync: Any = Shared()

    def _replica(self) -> Replica:
        return self._gradhooks.replica()

    @property
    def reducer(self) -> ReducerSurface:
        return ReducerSurface(self._gradhooks)

    @property
    def process_group(self) -> Any:  # type: ignore[override]
        return self._gradhooks.process_group()

    @property
    def bucket_bytes_cap(self) -> int:  # type: ignore[override]
        """Where Dynamo cuts a compiled graph. It ignores the plan, so that a new plan compiles nothing."""
        return max(1 << 20, self._gradhooks.config.strategy.bucket_size)

    @property
    def broadcast_buffers(self) -> bool:
        return self.forward_sync_buffers

    @broadcast_buffers.setter
    def broadcast_buffers(self, value: bool) -> None:
        self.forward_sync_buffers = value

    @property
    def modules_buffers(self) -> list[torch.Tensor]:
        return list(self.named_module_buffers.values())

    @property
    def named_module_buffers(self) -> dict[str, torch.Tensor]:
        ignored = ignored_names(self.module)
        return {name: buffer for name, buffer in self.module.named_buffers() if not is_ignored(name, ignored)}

    def _assign_modules_buffers(self) -> None:
        """They are looked up whenever they are needed."""

    @property
    def _has_rebuilt_buckets(self) -> bool:  # type: ignore[override]
        return self._replica().steps > 0

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        if self.device_type == "cuda":  # as DDP does, to read its timers
            torch.cuda.synchronize(self.device)
        self._replica().log.read_steps()
        return self._gradhooks.logging_data.describe(self, self._replica())

    def _set_ddp_runtime_logging_sample_rate(self, sample_rate: int) -> None:
        if sample_rate < 1:
            raise ValueError("the logging sample rate must be 1 or more")
        self._gradhooks.logging_data.sample_rate = sample_rate

    def _set_static_graph(self) -> None:
        """Nothing depends on it, but it is refused where DDP refuses it."""
        if self._replica().steps and not self.static_graph:
            error = GradhooksError("_set_static_graph() should be called before training loop starts")
            raise self._gradhooks.logging_data.note_error(error)
        self.static_graph = True

    def _sync_buffers(self) -> None:
        with plain_torch():
            if self._gradhooks.has_buffer_hook:
                with preserving_versions(self.modules_buffers):
                    self._sync_module_buffers(0)
            else:
                broadcast(self._replica().comm, self.modules_buffers)

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        hooks = {"ALLREDUCE": default_hooks.allreduce_hook, "FP16_COMPRESS": default_hooks.fp16_compress_hook}
        self.register_comm_hook(self.process_group, hooks[comm_hook_type.name])
        self._gradhooks.logging_data.noted["comm_hook"] = str(comm_hook_type)

    def _register_buffer_comm_hook(
        self, state: object, hook: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> None:
        """`hook(state, buffers)` takes the place of the broadcast, as in DDP."""
        super()._register_buffer_comm_hook(state, hook, *args, **kwargs)
        self._gradhooks.has_buffer_hook = True

    def _update_process_group(self, new_process_group: object) -> None:
        raise UnsupportedError("a wrapper cannot change its process group. Wrap model.module again instead.")

    def _remove_autograd_hooks(self) -> None:
        if self._gradhooks.local is not None:
            self._gradhooks.group_reducer.await_failed_backward()
            self._gradhooks.local.detach()
        self._gradhooks.local = None
