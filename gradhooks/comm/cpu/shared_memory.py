"""All-reduce through shared memory among the ranks of a host, and over the network between hosts.

Each rank takes one slice of the tensor. It sums the host's copies of that slice, sums that with the other
hosts if there are any, and writes the result into every copy. A pipe to each rank carries the two signals,
"my tensor is here" and "my slice is done". The pipes also order the memory accesses, let a waiting rank
sleep, and close when a rank dies.

Where the ranks' own threads fill the cores, a sum delays backward. The step waits for the rank that is
furthest behind, so on one host that rank takes no slice while it still has gradients to compute.
"""

import logging
import os
import select
import struct
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from gradhooks._torch.autograd import foreach_copy, unflatten
from gradhooks.comm.cpu.arena import DIRECTORY, Arena, map_peer
from gradhooks.comm.transport import POLL_SECONDS, ConnectionLost, Transport, add_up

_SIGNAL = struct.Struct("qqd")  # the sender's place on its host, and a `Signal`. A pipe keeps it in one piece
_PRIVATE = -1  # in place of an offset: this rank's tensor is not in its arena
_PIECE_BYTES = 2 << 20  # a sum of this size is still in cache when it is copied


class Signal(NamedTuple):
    offset: int = 0
    busy_since: float = 0.0


@dataclass
class _Neighbour:
    memory: torch.Tensor
    pipe: int  # for writing to it
    signals: deque[Signal] = field(default_factory=deque)  # from it, which may be one exchange ahead


class Host:
    """This rank's arena, and its connections to the other ranks of its host."""

    def __init__(self, rank: int, ranks: Sequence[int], stopped: threading.Event) -> None:
        self.index = ranks.index(rank)
        self.arena = Arena()
        self.neighbours: list[_Neighbour] = []
        self._peers, self._stopped = [peer for peer in ranks if peer != rank], stopped
        self._inbound, self._inlet = os.pipe()
        self._descriptors = {self._inbound, self._inlet}
        self._close_pipes = weakref.finalize(self, _close_all, self._descriptors)
        self._close_pipes.atexit = False
        self._token = self.arena.empty(1, torch.int64)
        if self._token is None:
            raise OSError(f"{DIRECTORY} is full")
        self._token[0] = int.from_bytes(os.urandom(7))

    def address(self) -> dict[str, Any]:
        """What a neighbour needs to connect."""
        assert self._token is not None
        return {
            "pid": os.getpid(),
            "arena": self.arena.descriptor,
            "token": int(self._token),
            "pipe": self._inlet,
        }

    def connect(self, addresses: Sequence[dict[str, Any]]) -> None:
        for peer in self._peers:
            theirs = addresses[peer]
            memory = map_peer(theirs["pid"], theirs["arena"])
            if int(memory[:8].view(torch.int64)) != theirs["token"]:
                raise OSError("a neighbour's memory is not the one that this rank can see")
            outbound = os.open(f"/proc/{theirs['pid']}/fd/{theirs['pipe']}", os.O_WRONLY)
            self._descriptors.add(outbound)
            self.neighbours.append(_Neighbour(memory, outbound))

    def exchange(self, mine: Signal) -> list[Signal]:
        """Send each neighbour a signal. Returns the host's signals in rank order, with ours among them."""
        try:
            for neighbour in self.neighbours:
                os.write(neighbour.pipe, _SIGNAL.pack(self.index, *mine))
            signals = [self._read(neighbour) for neighbour in self.neighbours]
        except OSError as error:
            raise ConnectionLost("a rank on this host closed its connection") from error
        signals.insert(self.index, mine)
        return signals

    def copies(self, mine: torch.Tensor, signals: Sequence[Signal]) -> list[torch.Tensor]:
        """Each rank's tensor, in rank order."""
        theirs = [signal.offset for index, signal in enumerate(signals) if index != self.index]
        copies = [
            neighbour.memory[offset : offset + mine.nbytes].view(mine.dtype)
            for neighbour, offset in zip(self.neighbours, theirs, strict=True)
        ]
        copies.insert(self.index, mine)
        return copies

    def close(self) -> None:
        """The arena stays for as long as a gradient lives in it."""
        self.neighbours = []
        self._close_pipes()

    def is_crowded(self) -> bool:
        """Whether the ranks' compute threads leave no core free."""
        return (len(self.neighbours) + 1) * torch.get_num_threads() >= len(os.sched_getaffinity(0))

    def _read(self, neighbour: _Neighbour) -> Signal:
        neighbours, poll, was_closed = self.neighbours, select.poll(), False
        poll.register(self._inbound, select.POLLIN)
        poll.register(neighbour.pipe, 0)  # it reports an error once the neighbour has closed its end
        while not neighbour.signals:
            ready = dict(poll.poll(POLL_SECONDS * 1e3))
            if self._stopped.is_set():
                raise ConnectionLost("the job is shutting down")
            if self._inbound in ready:
                for place, *signal in _SIGNAL.iter_unpack(os.read(self._inbound, 64 * _SIGNAL.size)):
                    neighbours[place - (place > self.index)].signals.append(Signal(*signal))
            elif was_closed:  # before the last look at our own pipe, so its last signal cannot be on the way
                raise BrokenPipeError
            was_closed = neighbour.pipe in ready
        return neighbour.signals.popleft()


def _close_all(descriptors: set[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _in_pieces(tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Runs of their rows, each of `_PIECE_BYTES` at most unless one row is larger."""
    runs: list[list[torch.Tensor]] = []
    room = -1
    for tensor in tensors:
        rows = max(len(tensor) * _PIECE_BYTES // tensor.nbytes, 1) if tensor.nbytes > _PIECE_BYTES else 0
        for part in tensor.split(rows) if rows else (tensor,):
            if part.nbytes > room:
                runs.append([])
                room = _PIECE_BYTES
            runs[-1].append(part)
            room -= part.nbytes
    return runs


class SharedMemory(Transport):
    """`everyone` spans the job and `within` this host. `across` joins the owners of this rank's slice."""

    def __init__(
        self, host: Host, slices: int, everyone: Transport, within: Transport, across: Transport | None
    ) -> None:
        self.rank, self.world = everyone.rank, everyone.world
        self._one_host = within.world == everyone.world
        self.name = "shared_memory" if self._one_host else f"shared_memory+{(across or everyone).name}"
        self._host, self._slices = host, slices
        self._everyone, self._within, self._across = everyone, within, across
        self._trays: list[torch.Tensor] = []
        self._warned = False

    def empty(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        shared = self._shared(numel, dtype, scratch=False) if numel else None
        return super().empty(numel, dtype, device) if shared is None else shared

    def all_reduce(self, tensor: torch.Tensor) -> None:
        if not tensor.numel():
            return
        flat = shared = tensor.view(-1)
        if self._host.arena.offset(flat) is None:
            staging = self._shared(flat.numel(), flat.dtype, scratch=True)
            shared = flat if staging is None else staging.copy_(flat)
        offset = self._host.arena.offset(shared)
        busy_since = (self._one_host and self._host.is_crowded() and self.busy_since) or 0.0
        signals = self._host.exchange(Signal(_PRIVATE if offset is None else offset, busy_since))
        if any(signal.offset == _PRIVATE for signal in signals):
            self._sum_through_sockets(shared)
        else:
            self._sum_my_slice(shared, signals)
            self._host.exchange(Signal())
        if shared is not flat:
            flat.copy_(shared)

    def reduce_scatter(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        """On one host it goes through the trays. Between hosts, an all-reduce sends the fewest bytes."""
        if not self._one_host or not tensor.numel():
            self.all_reduce(tensor)
            out.copy_(tensor.view(self.world, len(out))[self.rank])
            return
        rows, step = tensor.view(self.world, -1), _PIECE_BYTES // (self.world * tensor.element_size())
        others = [rank for rank in range(self.world) if rank != self.rank]
        for pieces, total in zip(rows.split(step, 1), out.split(step), strict=True):
            tray = self._next_tray(tensor.dtype)[: pieces.numel()]
            for rank in others if len(tray) else ():
                tray.view(pieces.shape)[rank].copy_(pieces[rank])
            if (trays := self._show_tray(tray)) is None:
                self._everyone.reduce_scatter(out, tensor)
                return
            add_up(
                [(pieces if each is tray else each.view(pieces.shape))[self.rank] for each in trays], total
            )
        self._host.exchange(Signal())  # a rank that went on to close would take its trays with it

    def all_gather(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        self._everyone.all_gather(out, tensor)

    def all_gather_in_place(self, tensors: Sequence[torch.Tensor]) -> None:
        self.all_gather_uneven([[rows[rank] for rows in tensors] for rank in range(self.world)])

    def all_gather_uneven(self, parts: Sequence[list[torch.Tensor]]) -> None:
        """On one host, each rank shows its part to the others a piece at a time, in two trays by turns."""
        pieces = [_in_pieces(tensors) for tensors in parts] if self._one_host else []
        if not pieces or any(run[0].nbytes > _PIECE_BYTES for runs in pieces for run in runs):
            self._everyone.all_gather_uneven(parts)
            return
        dtype = next(filter(None, parts))[0].dtype
        for runs in zip_longest(*pieces, fillvalue=[]):
            tray = self._next_tray(dtype)
            if len(tray) and runs[self.rank]:
                foreach_copy(unflatten(tray, runs[self.rank]), runs[self.rank])
            if (trays := self._show_tray(tray)) is None:
                self._everyone.all_gather_uneven(parts)
                return
            for theirs, run in zip(trays, runs, strict=True):
                if run and theirs is not tray:
                    foreach_copy(run, unflatten(theirs, run))
        self._host.exchange(Signal())  # a rank that went on to close would take its trays with it

    def all_to_all(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        self._everyone.all_to_all(out, tensor)

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        self._everyone.broadcast(tensor, root)

    def close(self) -> None:
        self._host.close()
        self._trays = []

    def _next_tray(self, dtype: torch.dtype) -> torch.Tensor:
        """Shared memory that the neighbours had read before their last signal. Empty if there is no room."""
        if not self._trays:
            trays = self._shared(2 * _PIECE_BYTES, torch.uint8, scratch=False)
            self._trays = [] if trays is None else list(trays.split(_PIECE_BYTES))
        self._trays.reverse()
        return self._trays[0].view(dtype) if self._trays else torch.empty(0, dtype=dtype)

    def _show_tray(self, tray: torch.Tensor) -> list[torch.Tensor] | None:
        """Returns each rank's tray once all have filled theirs, or None if some rank has none."""
        offset = self._host.arena.offset(tray)
        signals = self._host.exchange(Signal(_PRIVATE if offset is None else offset))
        return None if any(each.offset == _PRIVATE for each in signals) else self._host.copies(tray, signals)

    def _my_slice(self, numel: int, excused: int | None = None) -> tuple[int, int]:
        """Hosts may have unequal numbers of ranks. Those past the smallest host's count take nothing."""
        workers = [index for index in range(self._slices) if index != excused]
        if self._host.index not in workers:
            return 0, 0
        place = workers.index(self._host.index)
        return numel * place // len(workers), numel * (place + 1) // len(workers)

    def _sum_my_slice(self, flat: torch.Tensor, signals: Sequence[Signal]) -> None:
        """Always in rank order, so that the bits do not depend on who sums."""
        times = [signal.busy_since for signal in signals]
        start, end = self._my_slice(len(flat), times.index(max(times)) if any(times) else None)
        if start == end:
            return
        copies = [copy[start:end] for copy in self._host.copies(flat, signals)]
        if self._across is not None:
            total = copies.pop(self._host.index)  # in this rank's arena, from where it can be sent
            for part in copies:
                total.add_(part)
            self._across.all_reduce(total)
            for part in copies:
                part.copy_(total)
            return
        pieces = [copy.split(_PIECE_BYTES // flat.element_size()) for copy in copies]
        for total, *parts in zip(*pieces, strict=True):
            for part in parts:
                total.add_(part)
            for part in parts:
                part.copy_(total)

    def _sum_through_sockets(self, flat: torch.Tensor) -> None:
        """The same steps when /dev/shm is full. Other hosts see no difference, so they need not agree."""
        self._within.all_reduce(flat)
        if self._one_host:
            return
        start, end = self._my_slice(flat.numel())
        if self._across is not None:
            self._across.all_reduce(flat[start:end])
        flat[:start].zero_()
        flat[end:].zero_()
        self._within.all_reduce(flat)

    def _shared(self, numel: int, dtype: torch.dtype, scratch: bool) -> torch.Tensor | None:
        tensor = self._host.arena.empty(numel, dtype, scratch)
        if tensor is None and not self._warned:
            self._warned = True
            logging.getLogger("gradhooks").warning(
                "gradhooks: %s is full, so some gradients go through sockets, which is slower.", DIRECTORY
            )
        return tensor
