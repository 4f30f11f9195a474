"""All-reduce through shared memory among the ranks of a host, and through Gloo between hosts.

Each rank owns one slice of the tensor. It adds its neighbours' copies of that slice to its own, sums the
slice with the other hosts if there are any, and writes the result back into each neighbour's tensor. Pipes
carry the two signals, "my tensor is here" and "my slice is done". They also order the memory accesses, let
a waiting rank sleep, and close when a rank dies.
"""

import logging
import os
import select
import struct
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradhooks.transport.arena import DIRECTORY, Arena, map_peer
from gradhooks.transport.base import Transport
from gradhooks.transport.collective import POLL_SECONDS, ConnectionLost

_SIGNAL = struct.Struct("q")
_PRIVATE = -1  # in place of an offset: this rank's tensor is not in its arena


@dataclass
class _Neighbour:
    memory: torch.Tensor
    inbound: int
    outbound: int


class Host:
    """This rank's arena, and its connections to the other ranks of its host."""

    def __init__(self, rank: int, ranks: Sequence[int], stopped: threading.Event) -> None:
        self.index = ranks.index(rank)
        self.arena = Arena()
        self.neighbours: list[_Neighbour] = []
        self._rank, self._stopped = rank, stopped
        self._pipes = {peer: os.pipe() for peer in ranks if peer != rank}
        self._descriptors = {descriptor for pipe in self._pipes.values() for descriptor in pipe}
        weakref.finalize(self, _close_all, self._descriptors).atexit = False
        self._token = self.arena.empty(1, torch.int64)
        if self._token is None:
            raise OSError(f"{DIRECTORY} is full")
        self._token[0] = int.from_bytes(os.urandom(7))

    def card(self) -> dict[str, Any]:
        """What a neighbour needs to connect."""
        assert self._token is not None
        inlets = {str(peer): pipe[1] for peer, pipe in self._pipes.items()}
        return {
            "pid": os.getpid(),
            "arena": self.arena.descriptor,
            "token": int(self._token),
            "pipes": inlets,
        }

    def connect(self, cards: Sequence[dict[str, Any]]) -> None:
        for peer, (inbound, _) in self._pipes.items():
            card = cards[peer]
            memory = map_peer(card["pid"], card["arena"])
            if int(memory[:8].view(torch.int64)) != card["token"]:
                raise OSError(f"rank {peer}'s memory is not the one that this rank can see")
            outbound = os.open(f"/proc/{card['pid']}/fd/{card['pipes'][str(self._rank)]}", os.O_WRONLY)
            self._descriptors.add(outbound)
            self.neighbours.append(_Neighbour(memory, inbound, outbound))

    def seal(self) -> None:
        """Once all have connected, leave each pipe with one writer, so that its death reads as an end."""
        for _, inlet in self._pipes.values():
            self._descriptors.remove(inlet)
            os.close(inlet)

    def exchange(self, value: int) -> list[int]:
        """Tell each neighbour `value`, and wait for each one's."""
        try:
            for neighbour in self.neighbours:
                os.write(neighbour.outbound, _SIGNAL.pack(value))
            return [self._read(neighbour.inbound) for neighbour in self.neighbours]
        except (OSError, struct.error) as error:
            raise ConnectionLost("a rank on this host closed its connection") from error

    def _read(self, descriptor: int) -> int:
        poll = select.poll()
        poll.register(descriptor, select.POLLIN)
        while not poll.poll(POLL_SECONDS * 1e3):
            if self._stopped.is_set():
                raise ConnectionLost("the job is shutting down")
        return int(_SIGNAL.unpack(os.read(descriptor, _SIGNAL.size))[0])


def _close_all(descriptors: set[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


class SharedMemory(Transport):
    """`everyone` spans the job and `within` this host. `across` joins the owners of this rank's slice."""

    def __init__(
        self, host: Host, slices: int, everyone: Transport, within: Transport, across: Transport | None
    ) -> None:
        self.rank, self.world = everyone.rank, everyone.world
        self._one_host = within.world == everyone.world
        self.name = "shared_memory" if self._one_host else "shared_memory+gloo"
        self._host, self._slices = host, slices
        self._everyone, self._within, self._across = everyone, within, across
        self._warned = False

    def empty(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        shared = self._shared(numel, dtype) if numel else None
        return super().empty(numel, dtype, device) if shared is None else shared

    def all_reduce(self, tensor: torch.Tensor) -> None:
        if not tensor.numel():
            return
        flat = shared = tensor.view(-1)
        if self._host.arena.offset(flat) is None:
            staging = self._shared(flat.numel(), flat.dtype)
            shared = flat if staging is None else staging.copy_(flat)
        offset = self._host.arena.offset(shared)
        offsets = self._host.exchange(_PRIVATE if offset is None else offset)
        if offset is None or _PRIVATE in offsets:
            self._sum_through_gloo(shared)
        else:
            self._sum_my_slice(shared, offsets)
            self._host.exchange(0)
        if shared is not flat:
            flat.copy_(shared)

    def all_gather(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        self._everyone.all_gather(out, tensor)

    def all_to_all(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        self._everyone.all_to_all(out, tensor)

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        self._everyone.broadcast(tensor, root)

    def _my_slice(self, numel: int) -> tuple[int, int]:
        """Hosts may have unequal numbers of ranks. Those past the smallest host's count own nothing."""
        index = self._host.index
        return min(numel, numel * index // self._slices), min(numel, numel * (index + 1) // self._slices)

    def _sum_my_slice(self, flat: torch.Tensor, offsets: Sequence[int]) -> None:
        start, end = self._my_slice(flat.numel())
        if start == end:
            return
        mine, width = flat[start:end], flat.element_size()
        theirs = [
            neighbour.memory[offset + start * width : offset + end * width].view(flat.dtype)
            for neighbour, offset in zip(self._host.neighbours, offsets, strict=True)
        ]
        for part in theirs:
            mine.add_(part)
        if self._across is not None:
            self._across.all_reduce(mine)
        for part in theirs:
            part.copy_(mine)

    def _sum_through_gloo(self, flat: torch.Tensor) -> None:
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

    def _shared(self, numel: int, dtype: torch.dtype) -> torch.Tensor | None:
        tensor = self._host.arena.empty(numel, dtype)
        if tensor is None and not self._warned:
            self._warned = True
            logging.getLogger("gradhooks").warning(
                "gradhooks: %s is full, so some gradients go through Gloo, which is slower.", DIRECTORY
            )
        return tensor
