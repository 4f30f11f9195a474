"""Two ways to give every rank each rank's message."""

import hashlib
import struct
from typing import Protocol

import torch
import torch.distributed as dist

from gradhooks._torch import distributed as backends
from gradhooks.transport.collective import finished
from gradhooks.transport.mesh import Mesh

_LENGTH = struct.Struct("!Q")


class Exchange(Protocol):
    messages: list[bytes]
    """By rank, once it is done."""

    def done(self, seconds: float) -> bool:
        """Wait that long at most."""


class GlooExchange:
    """In the usual case all say the same thing, and one all-reduce of a hash proves it."""

    def __init__(self, backend: backends.Backend, message: bytes) -> None:
        self._backend = backend
        self.messages = [message] * backend.size()
        digest = int.from_bytes(hashlib.blake2b(message, digest_size=7).digest())
        self._header = torch.tensor([digest, -digest, len(message)], device="cpu")
        self._gathered: torch.Tensor | None = None
        self._work = backends.all_reduce(backend, self._header, True, dist.ReduceOp.MAX)

    def done(self, seconds: float) -> bool:
        if not finished(self._work, seconds):
            return False
        if self._gathered is not None:
            self.messages = [row.tobytes().rstrip() for row in self._gathered.numpy()]
            return True
        highest, minus_lowest, length = self._header.tolist()
        if highest == -minus_lowest:
            return True
        mine = torch.frombuffer(bytearray(self.messages[0].ljust(length)), dtype=torch.uint8)
        self._gathered = mine.new_empty(len(self.messages), length)
        self._work = backends.all_gather(self._backend, self._gathered.view(-1), mine, True)
        return self.done(seconds)


class MeshExchange:
    """Each rank sends its message to each other: one hop, and no other thread to wake."""

    def __init__(self, mesh: Mesh, message: bytes) -> None:
        self._mesh = mesh
        self.messages = [message] * mesh.world
        self._inbox = {rank: bytearray(_LENGTH.size) for rank in mesh.peers}
        self._has_lengths = False
        framed = memoryview(_LENGTH.pack(len(message)) + message)
        for rank, peer in mesh.peers.items():
            peer.send(framed)
            peer.expect(memoryview(self._inbox[rank]))

    def done(self, seconds: float) -> bool:
        if not self._has_lengths:
            if not self._mesh.advance(seconds, flush=False):
                return False
            self._inbox = {rank: bytearray(_LENGTH.unpack(head)[0]) for rank, head in self._inbox.items()}
            self._has_lengths = True
            for rank, peer in self._mesh.peers.items():
                peer.expect(memoryview(self._inbox[rank]))
        if not self._mesh.advance(seconds):
            return False
        for rank, message in self._inbox.items():
            self.messages[rank] = bytes(message)
        return True
