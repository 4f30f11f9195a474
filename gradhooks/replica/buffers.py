"""Give every forward rank 0's buffers, as DDP does, and still let a rank run a forward alone.

A training forward starts an optional round, and the broadcast takes place if the peers are at the same point.

An evaluation, or a forward inside `join`, cannot count on the peers. So rank 0's buffers also travel at the
end of each backward. At such a forward, rank 0 leaves a note in the job's store with what it has changed
since then, usually nothing, and waits for no one. The others wait for that note, unless rank 0 is elsewhere.
"""

import io
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from gradhooks._torch import dtensor
from gradhooks._torch.autograd import flatten, is_shared, unflatten, version
from gradhooks.comm.broadcast import broadcast, chunks, is_resident, start_broadcast, unpack
from gradhooks.comm.communicator import Communicator
from gradhooks.comm.waits import Excuse
from gradhooks.replica.steady_buffers import SteadyBuffers, places

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_STORE_VALUE_BYTES = 4 << 20  # the store refuses a value of more than 8 MiB


class _Copy(NamedTuple):
    """Of the buffers of one dtype and device."""

    numbers: list[int]
    mine: torch.Tensor  # their values on this rank, when the copy was taken
    roots: torch.Tensor


def signature(buffers: Sequence[torch.Tensor]) -> int:
    """Equal on ranks whose buffers can be broadcast to each other."""
    return zlib.crc32(repr([(buffer.dtype, *buffer.shape) for buffer in buffers]).encode())


class BufferSync:
    def __init__(self, comm: Communicator) -> None:
        self._comm, self._root = comm, 0
        self._copies: list[_Copy] = []
        self._marks: list[tuple[int, int]] = []  # of the buffers, when the copies were taken
        self._signature: int | None = None  # of the same
        self._round = -1  # the control round after which they were taken, which is the same on all ranks
        self._is_due = True  # no forward has had rank 0's buffers since the last backward
        self._places: list[Any] | None = None  # of the buffers that were last announced
        self._announced = 0  # their signature
        self._steady: SteadyBuffers | None = None  # once they have been in the same places twice

    def announce(self, buffers: Sequence[torch.Tensor]) -> int:
        """Their signature, for the control round that comes before a `broadcast` or a `send` of them."""
        now = places(buffers)
        if now is None or now != self._places:
            self._places, self._announced, self._steady = now, signature(buffers), None
        elif self._steady is None and SteadyBuffers.suit(buffers):
            self._steady = SteadyBuffers(self._comm, buffers)
        return self._announced

    def broadcast_at_once(self, buffers: Sequence[torch.Tensor]) -> None:
        """Like `broadcast`, if nothing has run since these buffers were announced."""
        if self._steady is None:
            self.broadcast(buffers)
        else:
            self._steady.broadcast()
            self.forget()

    def release(self) -> None:
        self.forget()
        self._places = self._steady = None

    def broadcast(self, buffers: Sequence[torch.Tensor], spare_saved: bool = False) -> None:
        """Collective. With `spare_saved`, a buffer that a waiting backward may need keeps its own values."""
        broadcast(self._comm, [b.clone() if spare_saved and is_shared(b) else b for b in buffers])
        self.forget()

    def forget(self) -> None:
        self._copies, self._signature, self._is_due = [], None, False

    def expect_replays(self) -> None:
        """A captured step changes the buffers unseen. The next evaluation gets all of rank 0's."""
        self.forget()
        self._round, self._is_due = self._comm.traffic.rounds, True

    def keep_copy(self, buffers: Sequence[torch.Tensor]) -> None:
        """Local, for buffers that have just been made the same on all ranks."""
        self._root = 0
        self._copies = [_Copy(numbers, mine, mine) for numbers, mine in self._flattened(buffers)]

    def send(self, buffers: Sequence[torch.Tensor], root: int) -> None:
        """Collective, at the end of backward, just after `announce`. The caller waits for the transfers."""
        self._root, self._copies = root, []
        if steady := self._steady:
            self._note_copy(buffers, self._announced)
            steady.take_values()
            steady.start_broadcast(root)
            is_root = self._comm.rank == root
            self._copies = [
                _Copy(each.numbers, each.mine, each.mine if is_root else each.roots) for each in steady.chunks
            ]
            return
        for numbers, mine in self._flattened(buffers):
            roots = mine if self._comm.rank == root else torch.empty_like(mine)
            start_broadcast(self._comm, roots, root)
            self._copies.append(_Copy(numbers, mine, roots))

    def take_copy(self, buffers: Sequence[torch.Tensor]) -> None:
        """For a rank that runs a forward alone: adopt the copy, but undo nothing that the script has done."""
        is_unedited = self._copies and self._marks == _marks(buffers)
        for copy, chunk in self._copies_with(buffers) if is_unedited else ():
            if copy.roots is not copy.mine and _is_alike(now := flatten(chunk), copy.mine):
                unpack(torch.where(_words(now).ne(_words(copy.mine)).any(), now, copy.roots), chunk)
        self.forget()

    def follow_root(self, buffers: Sequence[torch.Tensor], key: str) -> None:
        """Before a forward that the peers may not make. `key` names the wrapper in the store."""
        comm = self._comm
        if not self._is_due or not buffers:
            return
        if comm.waits.fault is not None or comm.waits.stopped.is_set():
            self.take_copy(buffers)
        elif comm.rank == self._root:
            self._leave_note(buffers, key)
            self.forget()
        elif self._await_note(key):
            self._apply_note(buffers, key)
        else:
            self.take_copy(buffers)

    def _note_copy(self, buffers: Sequence[torch.Tensor], form: int) -> None:
        self._marks, self._signature, self._is_due = _marks(buffers), form, True
        self._round = self._comm.traffic.rounds

    def _flattened(self, buffers: Sequence[torch.Tensor]) -> list[tuple[list[int], torch.Tensor]]:
        self._note_copy(buffers, signature(buffers))
        shards = list(map(dtensor.local, buffers))
        numbers = {id(shard): number for number, shard in enumerate(shards)}
        return [([numbers[id(b)] for b in chunk], flatten(chunk)) for chunk in chunks(shards, float("inf"))]

    def _copies_with(self, buffers: Sequence[torch.Tensor]) -> list[tuple[_Copy, list[torch.Tensor]]]:
        """Each copy that still fits, with the buffers that it belongs to."""
        copies = self._copies if signature(buffers) == self._signature else []
        pairs = [(copy, [dtensor.local(buffers[number]) for number in copy.numbers]) for copy in copies]
        return [(copy, chunk) for copy, chunk in pairs if all(map(is_resident, chunk))]

    def _leave_note(self, buffers: Sequence[torch.Tensor], key: str) -> None:
        """This waits for the device, since an edit through `.data` shows only in the values."""
        shards, form = list(map(dtensor.local, buffers)), signature(buffers)
        changed = {number for number, shard in enumerate(shards) if is_resident(shard)}
        for copy, chunk in self._copies_with(buffers):
            if not _is_alike(now := flatten(chunk), copy.mine):
                continue
            differs = _words(now).ne(_words(copy.mine)).view(len(now), -1).any(1)
            parts = zip(copy.numbers, unflatten(differs, chunk), strict=True)
            changed -= (
                {number for number, part in parts if not part.any()} if differs.any() else {*copy.numbers}
            )
        torch.save(
            (form, {n: shards[n].detach().to("cpu", copy=True) for n in changed}), note := io.BytesIO()
        )
        store, data = self._comm.store, note.getvalue()
        store.set(f"{key}/values", "")
        for start in range(0, len(data), _STORE_VALUE_BYTES):
            store.append(f"{key}/values", data[start : start + _STORE_VALUE_BYTES])  # type: ignore[attr-defined]
        store.set(f"{key}/round", str(self._round))

    def _await_note(self, key: str) -> bool:
        """False if rank 0 has passed this point without a forward."""
        store, began = self._comm.store, time.monotonic()

        def is_there(seconds: float) -> bool:
            with suppress(torch.distributed.DistError):  # the watchdog finds out why the store is gone
                if store.check([f"{key}/round"]) and store.get(f"{key}/round") == str(self._round).encode():
                    return True
            time.sleep(min(seconds, (time.monotonic() - began) / 4))
            return False

        what, root = "rank 0's buffers", self._comm.members[self._root]
        return self._comm.waits.until(is_there, what, (Excuse.PASSED,), root) is None or is_there(0)

    def _apply_note(self, buffers: Sequence[torch.Tensor], key: str) -> None:
        form, changed = torch.load(io.BytesIO(self._comm.store.get(f"{key}/values")), weights_only=True)
        if form != signature(buffers):  # no broadcast could match these buffers with rank 0's
            self.take_copy(buffers)
            return
        for copy, chunk in self._copies_with(buffers):
            unpack(copy.roots, chunk)
        for number, values in changed.items():
            unpack(values.reshape(-1), [dtensor.local(buffers[number])])
        self.forget()


def _marks(buffers: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return list(zip(map(id, buffers), map(version, buffers), strict=True))


def _is_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    return (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)


def _words(flat: torch.Tensor) -> torch.Tensor:
    """Its bits as integers, so that a NaN equals itself."""
    return flat.view(_WORDS.get(flat.element_size(), torch.int64))
