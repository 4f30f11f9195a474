"""Log and time the script's calls of `torch.distributed`. The log explains a hang, if one comes."""

import os
import sys
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from inspect import signature
from threading import get_ident
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradhooks._torch.capture import hidden_from_dynamo
from gradhooks._torch.distributed import decorate_collectives, decorate_waits
from gradhooks._torch.module_calls import is_inside_a_call
from gradhooks._torch.patches import Patch, patch
from gradhooks.observe import loop
from gradhooks.telemetry.places import call_site

GRADIENT_SYNC = "DDP's all-reduce of gradients"
_KEPT_CALLS = 256
_BETWEEN_TWO = {"send", "recv", "isend", "irecv", "send_object_list", "recv_object_list"}
_SAME_SIZE_ON_ALL = {"all_reduce", "broadcast", "reduce", "all_gather_into_tensor", "reduce_scatter_tensor"}
_SAME_SIZE_ON_ALL |= {"all_gather_single", "reduce_scatter_single"}


class Call(NamedTuple):
    name: str
    form: str  # the size and dtype of its tensor, where all ranks must pass the same
    site: str


@dataclass
class GroupLog:
    """The calls that all members of one process group must make in the same order."""

    group: "weakref.ref[dist.ProcessGroup]"
    count: int = 0
    is_used_in_forward: bool = False  # by the script itself, as tensor and sequence parallelism do
    latest: deque[Call] = field(default_factory=lambda: deque(maxlen=_KEPT_CALLS))


logs: dict[str, GroupLog] = {}
"""By the group's name."""
running: dict[int, Call] = {}
"""By thread, the call that it is inside."""
progress = 0
"""How often a call has begun or ended."""
device: torch.device | None = None
"""The GPU that the loop last communicated from."""


@patch("collective calls")
def collective_calls(changes: Patch) -> None:
    decorate_collectives(changes, _logged)
    decorate_waits(changes, _logged_wait)
    changes.on_removal(logs.clear)


def count_afresh(group_name: str) -> None:
    """All members of the group are at the same point, whatever each has logged so far."""
    logs.pop(group_name, None)


def note(group: dist.ProcessGroup, call: Call) -> None:
    global progress
    log = logs.get(name := group.group_name)
    if log is None or log.group() is not group:
        log = logs[name] = GroupLog(weakref.ref(group))
    log.latest.append(call)
    log.count, progress = log.count + 1, progress + 1


def partners_in_forward() -> list[int]:
    """The ranks with which this one has exchanged tensors inside a model's forward."""
    groups = (log.group() for log in logs.copy().values() if log.is_used_in_forward)
    with suppress(KeyError, ValueError):  # a group has been destroyed
        return sorted(
            {rank for each in groups if each is not None for rank in dist.get_process_group_ranks(each)}
        )
    return []


def _logged(collective: Callable[..., Any]) -> Callable[..., Any]:
    parameters, name = list(signature(collective).parameters), collective.__name__
    places = [parameters.index(each) if each in parameters else sys.maxsize for each in ("group", "async_op")]

    @wraps(collective)
    @hidden_from_dynamo
    def logged(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or get_ident() in running:  # an object collective calls others
            return collective(*args, **kwargs)
        group = args[places[0]] if len(args) > places[0] else kwargs.get("group")
        is_async = args[places[1]] if len(args) > places[1] else kwargs.get("async_op")
        caller = sys._getframe(1).f_back  # the first frame is that of torch's own wrapper
        call = Call(name, _form(name, args), call_site(caller))
        group = dist.group.WORLD if group is None else group
        if name not in _BETWEEN_TWO and isinstance(group, dist.ProcessGroup):
            note(group, call)
            if is_inside_a_call() and caller is not None and "/torch/" not in caller.f_code.co_filename:
                logs[group.group_name].is_used_in_forward = True
        return _run(call, partial(collective, *args, **kwargs), not is_async and not _is_fsdp2(caller))

    return logged


def _logged_wait(original: Callable[..., Any]) -> Callable[..., Any]:
    @hidden_from_dynamo
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or get_ident() in running:
            return original(self, *args, **kwargs)
        caller = sys._getframe(1)
        if caller.f_globals.get("__name__", "").startswith("gradhooks."):  # the watchdog sees those waits
            return original(self, *args, **kwargs)
        call = Call("wait", "", call_site(caller))
        return _run(call, partial(original, self, *args, **kwargs), not _is_fsdp2(caller))

    return wait


def _run(call: Call, body: Callable[[], Any], is_timed: bool) -> Any:
    global progress
    running[thread := get_ident()], progress = call, progress + 1
    try:
        return (
            loop.timed_wait("collective", body, f"{call.name} at {call.site[-200:]}") if is_timed else body()
        )
    finally:
        running.pop(thread, None)
        progress += 1


def _form(name: str, args: tuple[Any, ...]) -> str:
    global device
    tensor = args[0] if args else None
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return ""
    assert tensor is not None
    device = tensor.device if tensor.is_cuda else device
    return f"{tensor.numel()} {str(tensor.dtype).removeprefix('torch.')}" if name in _SAME_SIZE_ON_ALL else ""


def _is_fsdp2(caller: FrameType | None) -> bool:
    """FSDP2 calls its collectives on side streams. Its waits are timed where the loop's stream makes them."""
    return caller is not None and "_fully_shard" in caller.f_code.co_filename


os.register_at_fork(after_in_child=running.clear)
