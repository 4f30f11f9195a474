"""Process-group backends, made directly so that the user's group names and counters stay as they are."""

import ctypes
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions

Backend = Any
Work = Any

# The watchdog decides when a wait has been too long, and can say why.
_NO_TIMEOUT = timedelta(days=20)


def gloo_backend(store: dist.Store, rank: int, world: int, interface: str | None = None) -> Backend:
    gloo: Any = dist.ProcessGroupGloo
    if interface is None:
        return gloo(store, rank, world, _NO_TIMEOUT)
    options = gloo._Options()
    options._timeout, options._devices = _NO_TIMEOUT, [gloo.create_device(interface=interface)]
    return gloo(store, rank, world, options)


def nccl_backend(store: dist.Store, rank: int, global_ranks: list[int]) -> Backend:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = _NO_TIMEOUT
    options.global_ranks_in_group = global_ranks
    return dist.ProcessGroupNCCL(store, rank, len(global_ranks), options)


def keep_for_ever(backend: Backend) -> None:
    """Gloo's destructor waits for unfinished collectives, so a backend that has some must never be freed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))


def collectives_issued(group: dist.ProcessGroup) -> int:
    return group._get_sequence_number_for_group()  # type: ignore[attr-defined]


def _with(options: Any, asynchronous: bool, **fields: object) -> Any:
    # With asyncOp off, NCCL queues the call on the current stream and returns no work.
    options.asyncOp = asynchronous
    for name, value in fields.items():
        setattr(options, name, value)
    return options


def all_reduce(
    backend: Backend, tensor: torch.Tensor, asynchronous: bool, op: Any = dist.ReduceOp.SUM
) -> Work:
    return backend.allreduce([tensor], _with(dist.AllreduceOptions(), asynchronous, reduceOp=op))


def all_gather(backend: Backend, out: torch.Tensor, tensor: torch.Tensor, asynchronous: bool) -> Work:
    return backend._allgather_base(out, tensor, _with(AllgatherOptions(), asynchronous))


def all_to_all(backend: Backend, out: torch.Tensor, tensor: torch.Tensor, asynchronous: bool) -> Work:
    return backend.alltoall_base(out, tensor, [], [], _with(dist.AllToAllOptions(), asynchronous))


def broadcast(backend: Backend, tensor: torch.Tensor, root: int, asynchronous: bool) -> Work:
    return backend.broadcast([tensor], _with(dist.BroadcastOptions(), asynchronous, rootRank=root))
