"""Collectives around a ring, for a job whose limit on open files leaves no room to connect to every peer."""

import torch

from gradhooks.comm.sockets import Mesh
from gradhooks.comm.transport import Transport, as_bytes


def ring_neighbours(rank: int, world: int) -> tuple[int, int]:
    """The rank that this one receives from, and the rank that it sends to."""
    return (rank - 1) % world, (rank + 1) % world


class Ring(Transport):
    name = "ring"

    def __init__(self, rank: int, world: int, mesh: Mesh) -> None:
        self.rank, self.world, self._mesh = rank, world, mesh
        self._before, self._after = ring_neighbours(rank, world)

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Each part is summed on its way round, and the rank where it ends passes the sum to the others."""
        parts = tensor.view(-1).tensor_split(self.world)
        inbox = torch.empty_like(parts[0])
        for hop in range(1, self.world):
            part = parts[self.rank - hop - 1]
            self._pass(parts[self.rank - hop], inbox[: len(part)])
            part.add_(inbox[: len(part)])
        self._circulate(parts)

    def all_gather(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        parts = as_bytes(out).tensor_split(self.world)
        parts[self.rank].copy_(as_bytes(tensor))
        self._circulate(parts)

    def all_to_all(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        parts, passing = as_bytes(out).tensor_split(self.world), as_bytes(tensor)
        for hop in range(self.world):
            if hop:
                self._pass(passing, passing := torch.empty_like(passing))
            parts[self.rank - hop].copy_(passing.tensor_split(self.world)[self.rank])

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        if self.rank != root:
            self._pass(None, tensor)
        if self._after != root:
            self._pass(tensor, None)

    def close(self) -> None:
        self._mesh.close()

    def _circulate(self, parts: tuple[torch.Tensor, ...]) -> None:
        """Each rank begins with its own part, and ends with all."""
        for hop in range(self.world - 1):
            self._pass(parts[self.rank - hop], parts[self.rank - hop - 1])

    def _pass(self, outgoing: torch.Tensor | None, incoming: torch.Tensor | None) -> None:
        if outgoing is not None and outgoing.numel():
            self._mesh.peers[self._after].send(as_bytes(outgoing.detach()).numpy().data)
        if incoming is not None and incoming.numel():
            self._mesh.peers[self._before].expect(as_bytes(incoming.detach()).numpy().data)
        self._mesh.wait()
