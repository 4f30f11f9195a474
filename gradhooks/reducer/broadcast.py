"""Copy one rank's parameters and buffers to the others."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch

from gradhooks._torch.autograd import foreach_copy, version
from gradhooks.session import Session
from gradhooks.transport.base import Transport

_CHUNK_BYTES = 4 << 20


def is_resident(tensor: torch.Tensor) -> bool:
    """False for an empty tensor, and for one whose memory has been offloaded."""
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0


@dataclass
class _Parcel:
    """Tensors of one dtype and device, and a flat copy of the root's values."""

    tensors: list[torch.Tensor]
    flat: torch.Tensor

    def unpack(self) -> None:
        parts = self.flat.split([tensor.numel() for tensor in self.tensors])
        # Through .data, so that a graph that saved a buffer can still run backward.
        targets = [tensor.data for tensor in self.tensors]
        foreach_copy(targets, [part.view(target.shape) for part, target in zip(parts, targets, strict=True)])


def _chunks(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[torch.Tensor], int]] = {}
    for tensor in filter(is_resident, tensors):
        chunk, nbytes = filling.pop((tensor.dtype, tensor.device), ([], 0))
        chunk.append(tensor)
        if nbytes + tensor.nbytes >= _CHUNK_BYTES:
            yield chunk
        else:
            filling[tensor.dtype, tensor.device] = chunk, nbytes + tensor.nbytes
    yield from (chunk for chunk, _ in filling.values())


def _send(session: Session, chunk: list[torch.Tensor], root: int) -> _Parcel:
    if session.rank == root:
        flat = torch.cat([tensor.detach().reshape(-1) for tensor in chunk])
    else:
        flat = torch.empty(
            sum(tensor.numel() for tensor in chunk), dtype=chunk[0].dtype, device=chunk[0].device
        )
    session.routes.for_broadcast(flat.device, flat.nbytes).submit(
        partial(_broadcast, flat, root), f"rank {root}'s weights or buffers"
    )
    return _Parcel(chunk, flat)


def _broadcast(flat: torch.Tensor, root: int, transport: Transport) -> None:
    transport.broadcast(flat, root)


def broadcast(session: Session, tensors: Iterable[torch.Tensor], root: int = 0) -> None:
    """A few chunks at a time, which bounds the extra memory."""
    chunks = _chunks(tensors if session.world > 1 else ())
    while parcels := [_send(session, chunk, root) for chunk in islice(chunks, 2)]:
        session.join_lanes()
        while parcels and session.rank != root:
            parcels.pop().unpack()


def signature(buffers: Sequence[torch.Tensor]) -> int:
    """Equal on ranks whose buffers can be broadcast to each other."""
    return zlib.crc32(repr([(buffer.dtype, buffer.shape) for buffer in buffers]).encode())


class BufferStash:
    """The root's buffers as of the last backward, for a forward that may not call its peers."""

    def __init__(self) -> None:
        self._parcels: list[_Parcel] = []
        self._state: list[tuple[int, int]] = []

    def is_outdated(self, buffers: Sequence[torch.Tensor]) -> bool:
        return self._state != [(id(buffer), version(buffer)) for buffer in buffers]

    def refill(self, session: Session, buffers: Sequence[torch.Tensor], root: int) -> None:
        """Collective. The caller joins the lanes."""
        self._parcels = [_send(session, chunk, root) for chunk in _chunks(buffers)]
        self._state = [(id(buffer), version(buffer)) for buffer in buffers]

    def apply(self, buffers: Sequence[torch.Tensor]) -> None:
        """Adopt the stash, unless the buffers have been changed since, as by loading a checkpoint."""
        if self._parcels and not self.is_outdated(buffers):
            for parcel in self._parcels:
                parcel.unpack()
        self.drop()

    def drop(self) -> None:
        self._parcels = []
