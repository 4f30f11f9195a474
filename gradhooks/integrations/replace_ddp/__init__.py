"""Makes `DistributedDataParallel(...)` build a `gradhooks.DataParallel`.

The switch is in DDP's `__new__`. So it holds under every name that the class was imported by, earlier or
later, and `isinstance` checks against those names stay true.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.nn.parallel.distributed import DistributedDataParallel

from gradhooks._torch.patches import Holder, Patch, patch
from gradhooks.config import load
from gradhooks.handle import Handle
from gradhooks.integrations import ConfigSource
from gradhooks.parallel import DataParallel


@dataclass(eq=False)
class _Request:
    config: ConfigSource
    announce: bool
    on_wrapper: Callable[[], None] | None
    wrappers: int = 0


class Replacement(Handle):
    """Ends the replacement on `remove()`, or at the end of a `with` block."""

    def __init__(self, request: _Request) -> None:
        super().__init__(lambda: _requests.remove(request))
        self._request = request

    @property
    def wrappers(self) -> int:
        """How many wrappers were built under it."""
        return self._request.wrappers


_requests: list[_Request] = []
# Python cannot take a `__new__` back off a class. So ours stays, and is idle while there is no request.
_for_good = Holder()


@patch("replace_ddp")
def _construction_of_ddp(changes: Patch) -> None:
    changes.wrap(DistributedDataParallel, "__new__", lambda _: staticmethod(_new))


def replace_ddp(
    config: ConfigSource = None, *, announce: bool = False, on_wrapper: Callable[[], None] | None = None
) -> Replacement:
    """From now on, building a DDP or a subclass of it gives a `DataParallel` with `config`.

    With `announce`, rank 0 prints a line for each. `on_wrapper` is called for each.
    """
    if config is not None:
        load(config)  # a mistake is reported here, and not from deep inside a framework
    _for_good.hold(_construction_of_ddp)
    _requests.append(request := _Request(config, announce, on_wrapper))
    return Replacement(request)


def _new(cls: type[DistributedDataParallel], *args: Any, **kwargs: Any) -> DistributedDataParallel:
    # Copying and unpickling pass no arguments, and must keep the class.
    if not _requests or not (args or kwargs):
        return object.__new__(cls)
    for request in _requests:
        request.wrappers += 1
        if request.on_wrapper:
            request.on_wrapper()
    if any(request.announce for request in _requests) and dist.is_initialized() and dist.get_rank() == 0:
        module = type(args[0] if args else kwargs.get("module")).__name__
        _say(f"replaced DistributedDataParallel with gradhooks.DataParallel for {module}")
    return object.__new__(cls if issubclass(cls, DataParallel) else _stand_in(cls))


def _say(text: str) -> None:
    print(f"gradhooks: {text}", file=sys.stderr, flush=True)


class ReplacedDDP(DataParallel):
    """A `DataParallel` whose config comes from `replace_ddp`, since its caller knows of none."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if _requests:
            kwargs.setdefault("config", _requests[-1].config)
        super().__init__(*args, **kwargs)


@functools.cache
def _stand_in(cls: type[DistributedDataParallel]) -> type[DataParallel]:
    """`cls`, with DataParallel put in between it and DDP."""
    if cls is DistributedDataParallel:
        return ReplacedDDP

    def reduce(self: DataParallel, protocol: int) -> tuple[Any, ...]:
        return _blank, (cls,), self.__getstate__()  # pickle cannot find the new class by its name

    return type(cls.__name__, (cls, ReplacedDDP), {"__reduce_ex__": reduce})


def _blank(cls: type[DistributedDataParallel]) -> DataParallel:
    return object.__new__(_stand_in(cls))
