"""Process-group backends, made directly so that the user's group names and counters stay as they are."""

import ctypes
import weakref
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from gradhooks._torch.names import needs, private
from gradhooks._torch.patches import Decorator, Patch, patch

Backend = Any
Work = Any
AllgatherOptions = private("torch._C._distributed_c10d:AllgatherOptions")
_GlooOptions = private("torch.distributed:ProcessGroupGloo._Options")

# The watchdog decides when a wait has been too long, and can say why.
NO_TIMEOUT = timedelta(days=20)


def gloo_backend(store: dist.Store, rank: int, world: int, interface: str | None = None) -> Backend:
    gloo: Any = dist.ProcessGroupGloo
    if interface is None:
        return gloo(store, rank, world, NO_TIMEOUT)
    options = _GlooOptions()
    options._timeout, options._devices = NO_TIMEOUT, [gloo.create_device(interface=interface)]
    return gloo(store, rank, world, options)


def set_timeout(backend: Backend, seconds: float) -> None:
    (getattr(backend, "set_timeout", None) or backend._set_default_timeout)(as_timeout(seconds))


@needs("torch.distributed:ProcessGroup._get_backend")
def set_group_timeout(group: Any, seconds: float) -> None:
    for device in group._device_types:
        backend = group._get_backend(device)
        set_timeout(getattr(backend, "wrapped_pg", backend), seconds)


@needs("torch.distributed.distributed_c10d:_abort_process_group")
def discard_groups() -> None:
    """Like `destroy_process_group()`, but it waits for no peer, and also follows a start that failed."""
    if dist.is_initialized():
        distributed_c10d._abort_process_group()
    distributed_c10d._world.group_count = 0  # a group's keys in the store go by this


def as_timeout(seconds: float) -> timedelta:
    return timedelta(seconds=min(seconds, NO_TIMEOUT.total_seconds()))


class _Ranks(dict[int, int]):
    """A plain dict cannot be the target of a weak reference."""


@needs("torch.distributed.distributed_c10d:_world.pg_group_ranks")
def on_destroy(group: dist.ProcessGroup, callback: Callable[[], object]) -> None:
    """Call `callback` inside `destroy_process_group()`, whoever still holds the group.

    torch has no hook for that. It does drop the group's entry in its table of ranks, which no one else holds.
    """
    table = distributed_c10d._world.pg_group_ranks
    if group in table:
        table[group] = table[group] if isinstance(table[group], _Ranks) else _Ranks(table[group])
    weakref.finalize(table.get(group, group), callback)


_errors_at_destroy: list[BaseException] | None = None  # a list while `destroy_process_group()` runs


def raise_from_destroy(error: BaseException) -> bool:
    """Have the running `destroy_process_group()` raise when it is done. False if none is running."""
    if _errors_at_destroy is not None:
        _errors_at_destroy.append(error)
    return _errors_at_destroy is not None


@patch("errors from destroy_process_group")
def destroy_may_raise(changes: Patch) -> None:
    """Python drops a finalizer's exception, so the function has to raise it afterwards.

    Its code is swapped and its name is not, so `from torch.distributed import destroy_process_group` is
    covered.
    """
    function: Any = distributed_c10d.destroy_process_group
    original = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__ = function.__kwdefaults__

    def destroy(*args: Any, **kwargs: Any) -> None:
        global _errors_at_destroy
        errors = _errors_at_destroy = []
        try:
            original(*args, **kwargs)
        finally:
            _errors_at_destroy = None
        if errors:
            raise errors[0]

    def destroy_process_group(*args: Any, _destroy: Any = None, **kwargs: Any) -> None:
        _destroy(*args, **kwargs)

    if function.__closure__ is None:  # or else another library has wrapped it, and the error comes at exit
        changes.wrap(function, "__kwdefaults__", lambda _: {"_destroy": destroy})
        changes.wrap(function, "__code__", lambda _: destroy_process_group.__code__)
        function.__wrapped__ = original
        changes.on_removal(lambda: delattr(function, "__wrapped__"))


def decorate_collectives(changes: Patch, decorator: Decorator) -> None:
    """Put `decorator` around the body of `dist.barrier` and its kin, which have no hooks.

    torch wraps each in a function that logs its errors, and the body is swapped inside that. So the names
    stay bound to the same objects: `from torch.distributed import barrier` is covered, and Dynamo knows them.
    """
    for function in {each for each in vars(distributed_c10d).values() if type(each) is FunctionType}:
        if "init_" not in function.__name__:
            _decorate_body(changes, function, decorator)


def decorate_start(changes: Patch, decorator: Decorator) -> None:
    """The same, for `init_process_group`."""
    _decorate_body(changes, distributed_c10d.init_process_group, decorator)


def _decorate_body(changes: Patch, function: Any, decorator: Decorator) -> None:
    code = function.__code__
    if code.co_qualname.startswith("_exception_logger.") and code.co_freevars == ("func",):
        changes.wrap(function.__closure__[0], "cell_contents", decorator)


def decorate_waits(changes: Patch, decorator: Decorator) -> None:
    """Put `decorator` around the `wait` of the handle that an asynchronous collective returns."""
    changes.wrap(dist.Work, "wait", decorator)


def keep_for_ever(backend: Backend) -> None:
    """Never free this backend, because its destructor would wait for something that may not happen."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))


@needs("torch.distributed:ProcessGroup._get_sequence_number_for_group")
def collectives_issued(group: dist.ProcessGroup) -> int:
    return group._get_sequence_number_for_group()  # type: ignore[attr-defined]


def _with(options: Any, asynchronous: bool, **fields: object) -> Any:
    # With asyncOp off, NCCL queues the call on the current stream and returns no work.
    options.asyncOp = asynchronous
    for name, value in fields.items():
        setattr(options, name, value)
    return options


@cache
def _reduce_options(asynchronous: bool) -> Any:
    """Always a sum. NCCL runs `ReduceOp.AVG` as a premultiplied sum, which an NVSwitch cannot reduce."""
    return _with(dist.AllreduceOptions(), asynchronous, reduceOp=dist.ReduceOp.SUM)


def all_reduce(backend: Backend, tensor: torch.Tensor, asynchronous: bool) -> Work:
    return backend.allreduce([tensor], _reduce_options(asynchronous))


def all_gather(backend: Backend, out: torch.Tensor, tensor: torch.Tensor, asynchronous: bool) -> Work:
    gather = getattr(backend, "all_gather_single", None) or backend._allgather_base  # its name in older torch
    return gather(out, tensor, _with(AllgatherOptions(), asynchronous))


def reduce_scatter(backend: Backend, out: torch.Tensor, tensor: torch.Tensor, asynchronous: bool) -> Work:
    scatter = getattr(backend, "reduce_scatter_single", None) or backend._reduce_scatter_base
    return scatter(out, tensor, _with(dist.ReduceScatterOptions(), asynchronous, reduceOp=dist.ReduceOp.SUM))


def all_to_all(backend: Backend, out: torch.Tensor, tensor: torch.Tensor, asynchronous: bool) -> Work:
    return backend.alltoall_base(out, tensor, [], [], _with(dist.AllToAllOptions(), asynchronous))


def broadcast(backend: Backend, tensor: torch.Tensor, root: int, asynchronous: bool) -> Work:
    return backend.broadcast([tensor], _with(dist.BroadcastOptions(), asynchronous, rootRank=root))
