"""Give every forward rank 0's buffers, as DDP does, without a control round of its own.

Rank 0's buffers travel at the end of backward, once the ranks have compared their shapes. The next forward
takes that copy, so it calls no peer. If the buffers have been edited in between, the copy is out of date, and
the forward offers to broadcast them afresh. Once an edit has been seen that not every rank could notice in
time, every forward does.
"""

import zlib
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch

from gradhooks._torch.autograd import flatten, is_shared, version
from gradhooks.comm.broadcast import broadcast, chunks, start_broadcast, unpack
from gradhooks.comm.communicator import Communicator
from gradhooks.comm.stream import Readback
from gradhooks.telemetry.events import report

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_MISSED = (
    "buffers were changed between steps, on some ranks only or through .data, so one forward did not get "
    "them from rank 0. From now on every forward does."
)


class Edit(IntEnum):
    """What a rank has noticed of its buffers since the last backward."""

    NONE = 0
    SEEN = 1
    HIDDEN = 2
    """Made through `.data`, so that only a comparison of the values has shown it, some time later."""


class _Copy(NamedTuple):
    buffers: list[torch.Tensor]
    mine: torch.Tensor  # their values when backward ended
    roots: torch.Tensor


def signature(buffers: Sequence[torch.Tensor]) -> int:
    """Equal on ranks whose buffers can be broadcast to each other."""
    return zlib.crc32(repr([(buffer.dtype, *buffer.shape) for buffer in buffers]).encode())


class BufferSync:
    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._copies: list[_Copy] = []
        self._marks: list[tuple[int, int]] = []  # of the buffers, when they were last known to be rank 0's
        self._always_ask = False
        self._asks_next = True  # between wrapping and the first forward, rank 0 alone may load a checkpoint
        self._edit, self._broadcast = Edit.NONE, False  # since the last backward
        self._comparisons: list[Readback] = []

    def mark(self, buffers: Sequence[torch.Tensor]) -> None:
        """These are rank 0's just now."""
        self._copies, self._marks = [], _marks(buffers)

    def must_ask(self, buffers: Sequence[torch.Tensor]) -> bool:
        """Before a training forward: whether it needs a broadcast."""
        if self._marks != _marks(buffers):
            self._edit = max(self._edit, Edit.SEEN)
            return True
        return self._always_ask or self._asks_next

    def broadcast(self, buffers: Sequence[torch.Tensor], spare_saved: bool = False) -> None:
        """Collective. With `spare_saved`, a buffer that a waiting backward may need keeps its own values."""
        broadcast(self._comm, [b.clone() if spare_saved and is_shared(b) else b for b in buffers])
        self.mark(buffers)
        self._broadcast = True

    def take_copy(self, buffers: Sequence[torch.Tensor]) -> None:
        """Local. Adopt what came at the end of backward, but undo nothing that the user has done since."""
        copies, self._copies = self._copies, []
        for copy in copies if copies and self._marks == _marks(buffers) else ():
            now, words = flatten(copy.buffers), _WORDS.get(copy.mine.element_size(), torch.int64)
            if now.shape != copy.mine.shape or now.dtype != copy.mine.dtype or now.device != copy.mine.device:
                continue
            edited = now.view(words).ne(copy.mine.view(words)).any()
            if copy.roots is not copy.mine:
                unpack(torch.where(edited, now, copy.roots), copy.buffers)
            if not self._always_ask:
                clock = self._comm.broadcast_channel(now.device, 0).stream.clock
                self._comparisons.append(Readback(edited, clock))

    def edit(self) -> Edit:
        """For this rank's report."""
        while self._comparisons and (edited := self._comparisons[0].value()) is not None:
            self._edit = Edit.HIDDEN if edited else self._edit
            del self._comparisons[0]
        return self._edit

    def send(self, buffers: Sequence[torch.Tensor], root: int) -> None:
        """Collective, at the end of backward. The caller waits for the transfers."""
        self.mark(buffers)
        for chunk in chunks(buffers, float("inf")):
            mine = flatten(chunk)
            roots = mine if self._comm.rank == root else torch.empty_like(mine)
            self._copies.append(_Copy(chunk, mine, start_broadcast(self._comm, roots, root)))

    def review(self, edits: Sequence[int]) -> None:
        """`edits` are the different ones that the ranks reported."""
        self._asks_next = len(edits) > 1
        if not self._always_ask and (Edit.HIDDEN in edits or (len(edits) > 1 and not self._broadcast)):
            self._always_ask = True
            if self._comm.rank == 0 and (self._edit or Edit.HIDDEN in edits):
                report("warning", _MISSED)
        self._edit, self._broadcast = Edit.NONE, False


def _marks(buffers: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return [(id(buffer), version(buffer)) for buffer in buffers]
