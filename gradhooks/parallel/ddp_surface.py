"""The attributes and private methods of DDP that frameworks reach for."""

import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from gradhooks._torch.ddp import plain_torch
from gradhooks.comm.broadcast import broadcast
from gradhooks.errors import GradhooksError, UnsupportedError
from gradhooks.parallel.logging_data import LoggingData
from gradhooks.reducer.replica import Replica


class ReducerSurface:
    """Stands where DDP has its C++ reducer. Lightning's manual optimisation calls these before backward."""

    def __init__(self, wrapper: "DDPSurface") -> None:
        self._wrapper = weakref.ref(wrapper)

    def _rebuild_buckets(self) -> bool:
        """Plans change at the end of a backward, so there is never one to make here."""
        return False

    def _delay_all_reduce(self) -> None:
        """DDP defers a static graph's first reduction to this call. Here it has already happened."""

    def prepare_for_backward(self, outputs: object) -> None:
        """Synchronise the next backward, even if `require_backward_grad_sync` is off by then."""
        if (wrapper := self._wrapper()) is not None:
            wrapper._replica().expect_sync(True)


class DDPSurface(DistributedDataParallel):
    """A subclass, because frameworks test `isinstance`. None of DDP's own machinery is ever built."""

    _local: Replica | None
    _logging_data: LoggingData
    logger = None
    mixed_precision = None

    def _replica(self) -> Replica:
        raise NotImplementedError

    @property
    def reducer(self) -> ReducerSurface:
        return ReducerSurface(self)

    @property
    def broadcast_buffers(self) -> bool:
        return self.forward_sync_buffers

    @broadcast_buffers.setter
    def broadcast_buffers(self, value: bool) -> None:
        self.forward_sync_buffers = value

    @property
    def modules_buffers(self) -> list[torch.Tensor]:
        return list(self.module.buffers())

    @property
    def _has_rebuilt_buckets(self) -> bool:  # type: ignore[override]
        return self._replica().steps > 0

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        self._replica().log.read_steps()
        return self._logging_data.describe(self, self._replica())

    def _set_ddp_runtime_logging_sample_rate(self, sample_rate: int) -> None:
        if sample_rate < 1:
            raise ValueError("the logging sample rate must be 1 or more")
        self._logging_data.sample_rate = sample_rate

    def _set_static_graph(self) -> None:
        """Nothing depends on it, but it is refused where DDP refuses it."""
        if self._replica().steps and not self.static_graph:
            self._logging_data.error = "_set_static_graph() should be called before training loop starts"
            raise GradhooksError(self._logging_data.error)
        self.static_graph = True

    def _sync_buffers(self) -> None:
        with plain_torch():
            broadcast(self._replica().comm, self.modules_buffers)

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        hooks = {"ALLREDUCE": default_hooks.allreduce_hook, "FP16_COMPRESS": default_hooks.fp16_compress_hook}
        self.register_comm_hook(self.process_group, hooks[comm_hook_type.name])

    def _register_buffer_comm_hook(self, *args: object, **kwargs: object) -> None:
        raise UnsupportedError(
            "buffer communication hooks are not supported. Pass broadcast_buffers=False instead."
        )

    def _update_process_group(self, new_process_group: object) -> None:
        raise UnsupportedError("a wrapper cannot change its process group. Wrap model.module again instead.")

    def _remove_autograd_hooks(self) -> None:
        if self._local is not None:
            self._local.detach()
        self._local = None
