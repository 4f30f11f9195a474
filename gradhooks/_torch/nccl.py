"""A NCCL communicator of gradhooks' own, and how NCCL's communicators are started and aborted."""

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from gradhooks._torch.distributed import Backend, as_timeout
from gradhooks._torch.names import find, needs

_DESCRIPTION = "gradhooks"


class OwnBackend:
    """A backend with the class and options of the user's group, on a second communicator."""

    @needs("torch.distributed:ProcessGroup._get_backend")
    def __init__(
        self, store: dist.Store, group: dist.ProcessGroup, device: torch.device, timeout: float
    ) -> None:
        theirs: Any = group._get_backend(torch.device("cuda"))
        theirs = getattr(theirs, "wrapped_pg", theirs)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it
        given: Any = getattr(theirs, "options", None)
        known = hasattr(given, "is_high_priority_stream")
        kind, options = (type(theirs), type(given)()) if known else _default_kind_and_options()
        if known:
            options.config, options.is_high_priority_stream = given.config, given.is_high_priority_stream
        options._timeout = as_timeout(timeout)
        options.global_ranks_in_group = ranks = dist.get_process_group_ranks(group)
        options.group_name = name = f"{_DESCRIPTION}-{group.group_name}"
        arguments = store, group.rank(), group.size(), options
        self.backend: Backend = kind(*arguments, device) if _takes_device(kind) else kind(*arguments)

        # Flight Recorder files each collective under the name of a process group. torch's tables do not
        # list this one, so the user's groups keep their names and numbers.
        named: Any = dist.ProcessGroup(store, group.rank(), group.size())
        named._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.NCCL, self.backend)
        named._set_default_backend(dist.ProcessGroup.BackendType.NCCL)
        named._set_group_name(name)
        named._set_group_desc(_DESCRIPTION)
        # An older backend records its own collectives. A newer one relies on a hook on its group.
        is_hooked = group in getattr(distributed_c10d._world, "pg_flight_recorder_hooks", ())
        self.collectives: Backend = named if is_hooked else self.backend
        if is_hooked:
            hook = find("torch._C._distributed_c10d:FlightRecorderHook").attach(named, ranks)
            # torch crashes if a hook is removed during a collective, which an abort may have just released.
            # The thread that is in the collective holds the group, so the hook goes when the group does.
            weakref.finalize(named, hook.remove).atexit = False

    def abort(self) -> None:
        self.backend.abort()

    def shutdown(self) -> None:
        self.backend.shutdown()


def _default_kind_and_options() -> tuple[Any, Any]:
    return dist.ProcessGroupNCCL, dist.ProcessGroupNCCL.Options()


def _takes_device(kind: Any) -> bool:
    """Such a backend binds to one GPU as it is made, and guesses it from the rank unless it is told."""
    return "device_id" in (kind.__init__.__doc__ or "")


def group_arguments(backend: str, device: torch.device, connect_later: bool = False) -> dict[str, Any]:
    """The arguments to `init_process_group` that bind a NCCL group to `device`, where torch needs them.

    With `connect_later`, the call does not wait for the peers in NCCL. The first collective does.
    """
    kind = _kind_named(backend)
    if device.type != "cuda" or kind is None or not _takes_device(kind):
        return {}
    if not connect_later:
        return {"device_id": device}
    options = kind.Options()
    options.lazy_init = True
    return {"device_id": device, "pg_options": options}


def _kind_named(backend: str) -> Any:
    """The class of torch's newer NCCL backend if `backend` stands for it, or else None."""
    for part in backend.lower().split(","):
        if (name := part.rpartition(":")[2]).startswith("nccl"):
            find("torch.distributed:Backend._ensure_backend_registered", str)(name)
            plugin = dist.Backend._plugins.get(name.upper())
            if plugin and plugin.creator_fn is getattr(distributed_c10d, "_create_nccl2_process_group", None):
                return find("torch.distributed:ProcessGroupNCCL2")
    return None


@needs("torch.distributed.distributed_c10d:_world.pg_names")
def group_aborts() -> list[Callable[[], None]]:
    """For each of torch's process groups, the call that ends its NCCL collectives. Gloo has no abort."""
    return [group.abort for group in distributed_c10d._world.pg_names.copy()]


def abort_together(aborts: Iterable[Callable[[], None]], device: torch.device) -> None:
    """Run each abort on a thread of its own, with `device` as its GPU, and wait for all of them.

    NCCL's abort ends only its own communicator's kernels, and then waits for the whole device. So aborts
    that run in turn deadlock whenever a later communicator has a kernel that waits for a lost rank.
    """

    def run(abort: Callable[[], None]) -> None:
        with torch.cuda.device(device):
            abort()

    started = []
    for abort in aborts:
        thread = threading.Thread(target=run, args=(abort,), name="gradhooks-abort", daemon=True)
        try:
            thread.start()
            started.append(thread)
        except RuntimeError:  # Python 3.12 starts no thread while it exits
            run(abort)
    for thread in started:
        thread.join()
