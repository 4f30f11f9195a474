"""A quicker way to broadcast small CUDA buffers that stay in place from step to step, as batch norm's do.

Flattening them anew costs the host a call for each buffer, twice a step. Here the flat tensors and their
views are kept. The collectives are those of `comm/broadcast.py`, so ranks need not agree on the way.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from gradhooks._torch.autograd import flatten, foreach_copy, unflatten
from gradhooks.comm.broadcast import CHUNK_BYTES, chunks
from gradhooks.comm.communicator import Communicator
from gradhooks.comm.stream import Work
from gradhooks.comm.transport import Transport

_dtype_and_shape = attrgetter("dtype", "shape")


def places(buffers: Sequence[torch.Tensor]) -> list[Any] | None:
    """Equal for buffers that are the same memory in the same forms. None unless they are plain CUDA ones."""
    if not buffers or not buffers[0].is_cuda or set(map(type, buffers)) != {torch.Tensor}:
        return None
    if set(map(attrgetter("layout"), buffers)) != {torch.strided}:
        return None
    return [
        list(map(read, buffers)) for read in (torch.Tensor.data_ptr, _dtype_and_shape, torch.Tensor.stride)
    ]


class Chunk(NamedTuple):
    """The buffers of one dtype."""

    numbers: list[int]
    aliases: list[torch.Tensor]  # a write through these lets a graph that saved a buffer still run backward
    mine: torch.Tensor  # flat
    my_views: list[torch.Tensor]
    roots: torch.Tensor
    root_views: list[torch.Tensor]


class SteadyBuffers:
    @staticmethod
    def suit(buffers: Sequence[torch.Tensor]) -> bool:
        is_small = sum(buffer.nbytes for buffer in buffers) < CHUNK_BYTES
        return is_small and len({buffer.device for buffer in buffers}) == 1

    def __init__(self, comm: Communicator, buffers: Sequence[torch.Tensor]) -> None:
        self._comm, self._device, self.chunks = comm, buffers[0].device, list[Chunk]()
        with torch.inference_mode(False):
            aliases = [buffer.data for buffer in buffers]
            numbers = {id(alias): number for number, alias in enumerate(aliases)}
            for chunk in chunks(aliases):
                mine, roots = flatten(chunk), flatten(chunk)
                views = mine, unflatten(mine, chunk), roots, unflatten(roots, chunk)
                self.chunks.append(Chunk([numbers[id(alias)] for alias in chunk], chunk, *views))

    def broadcast(self) -> None:
        """Collective. Give the buffers rank 0's values."""
        is_root = self._comm.rank == 0
        if is_root:
            self.take_values()
        self._comm.wait_for([self.start_broadcast(0)])
        for chunk in () if is_root else self.chunks:
            foreach_copy(chunk.aliases, chunk.root_views)

    def take_values(self) -> None:
        for chunk in self.chunks:
            foreach_copy(chunk.my_views, chunk.aliases)

    def start_broadcast(self, root: int) -> Work:
        """Collective. Once the caller has waited, the other ranks' `roots` hold the root's `mine`."""
        flats = [chunk.mine if self._comm.rank == root else chunk.roots for chunk in self.chunks]

        def send(transport: Transport) -> None:
            for flat in flats:
                transport.broadcast(flat, root)

        label = f"rank {self._comm.members[root]}'s weights or buffers"
        return self._comm.broadcast_channel(self._device, 0).submit(send, label)
