"""What a test can ask of the simulator."""

import ctypes
from typing import NamedTuple

import torch

from . import library

_COUNTERS = (
    "kernels",
    "collectives",
    "events",
    "host_syncs",
    "communicators",
    "replays",
    "default_writes",
    "bytes_sent",
)
_OPS = {-1: None, 0: "sum", 1: "product", 2: "max", 3: "min", 4: "avg", 5: "premul_sum"}
_DTYPES = (
    *(torch.int8, torch.uint8, torch.int32, torch.uint32, torch.int64, torch.uint64),
    *(torch.float16, torch.float32, torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2),
)
_UNSET = -(2**31)


class Collective(NamedTuple):
    call: str  # NCCL's name without its prefix, such as "AllReduce"
    bytes: int  # NCCL's count in bytes: one rank's part, where the call gathers or scatters
    dtype: torch.dtype
    op: str | None
    communicator: int  # an index into communicators()
    captured: bool


class Communicator(NamedTuple):
    """The fields after `size` come from its ncclConfig, and are None where that left them unset."""

    rank: int
    size: int
    min_ctas: int | None
    max_ctas: int | None
    cga_cluster_size: int | None
    blocking: int | None
    split_share: int | None


def counters():
    """How often this process has launched, recorded or waited so far. A replay adds only to "replays"."""
    return {name: library.counter(index) for index, name in enumerate(_COUNTERS)}


def collectives():
    """The last 4,096 collectives that this process has called, oldest first. A replay calls none."""
    history = (library.Called * library.history_capacity())()
    return [
        Collective(c.call.decode(), c.bytes, _DTYPES[c.type], _OPS[c.op], c.communicator, c.captured)
        for c in history[: library.read_history(history)]
    ]


def clear_collectives():
    """Empty the list that `collectives()` gives."""
    library.clear_history()


def communicators():
    """Every communicator that this process has made, oldest first."""
    made, fields = [], (ctypes.c_int * len(Communicator._fields))()
    while library.read_communicator(len(made), fields):
        made.append(Communicator(*(None if value == _UNSET else value for value in fields)))
    return made


def break_device():
    """Act as after a device-side assert: from now on, each use of a device fails with cudaErrorAssert."""
    library.break_device()
