"""Collectives over a mesh of TCP connections, for CPU tensors."""

from collections.abc import Sequence

import torch

from gradhooks._torch.autograd import flatten, foreach_copy, unflatten
from gradhooks.comm.cpu.arena import Arena
from gradhooks.comm.sockets import WAKE_BYTES, FileSpan, Mesh
from gradhooks.comm.transport import Transport, add_up, as_bytes

_ONE_HOP_BYTES = 64 << 10  # up to this much traffic, latency costs more than sending the whole to everyone
_NO_COPY_BYTES = 2 << 20  # from this size, a copy costs more than waiting for the peers' receipts
_LEAST_PIECE_BYTES = 64 << 10

Inbox = tuple[torch.Tensor, memoryview]  # one peer's piece, and the same memory as bytes


def _memory(tensor: torch.Tensor) -> memoryview:
    return as_bytes(tensor).numpy().data


def _travels_alone(tensor: torch.Tensor) -> bool:
    return tensor.nbytes >= _LEAST_PIECE_BYTES and tensor.is_contiguous()


class Tcp(Transport):
    """Tensors in `arena` are sent without a copy."""

    name = "tcp"

    def __init__(self, rank: int, mesh: Mesh, arena: Arena | None) -> None:
        self.rank, self.world = rank, len(mesh.peers) + 1
        self._mesh, self._peers, self._arena = mesh, mesh.peers, arena
        self._piece_bytes = WAKE_BYTES
        self._scratch: torch.Tensor | None = None
        self._inboxes: dict[torch.dtype, list[Inbox]] = {}  # views of the scratch

    def limit_inboxes(self, nbytes: int) -> None:
        """Smaller pieces take more wakes, and give the same bits."""
        pieces = nbytes // len(self._peers) // _LEAST_PIECE_BYTES
        self._piece_bytes = min(max(pieces, 1) * _LEAST_PIECE_BYTES, WAKE_BYTES)
        self._scratch, self._inboxes = None, {}

    def empty(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        large = numel * dtype.itemsize >= _NO_COPY_BYTES
        backed = self._arena.empty(numel, dtype) if self._arena and large else None
        return super().empty(numel, dtype, device) if backed is None else backed

    def all_reduce(self, tensor: torch.Tensor) -> None:
        flat = tensor.view(-1)
        if self.world == 2 and 0 < flat.nbytes < _NO_COPY_BYTES and not self.measuring:
            self._reduce_pair(flat)
        elif flat.nbytes * len(self._peers) > _ONE_HOP_BYTES:
            self._reduce_by_slices(flat)
        elif flat.numel():
            parts = flat.new_empty(self.world, len(flat))
            self.all_gather(parts, flat)
            add_up(parts.unbind(), flat)

    def all_gather(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        if tensor.numel():
            self._swap(_memory(out), [_memory(tensor)] * self.world)

    def reduce_scatter(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        """This rank's part is summed piece by piece as it arrives, so no second copy of it is needed."""
        if not tensor.numel():
            return
        outgoing, inboxes = self._parts(_memory(tensor)), self._inboxes_for(out.dtype)
        for rank, peer in self._peers.items():
            peer.send(outgoing[rank])
        out.copy_(tensor.view(self.world, -1)[self.rank])
        for piece in out.split(inboxes[0][0].numel()):
            self._add_incoming(piece, inboxes)
        self._mesh.wait()

    def all_gather_in_place(self, tensors: Sequence[torch.Tensor]) -> None:
        """All are under way at once, so the link does not idle between them."""
        for tensor in tensors:
            rows = self._parts(_memory(tensor))
            for rank, peer in self._peers.items():
                peer.send(rows[self.rank])
                peer.expect(rows[rank])
        self._mesh.wait()

    def all_gather_uneven(self, parts: Sequence[list[torch.Tensor]]) -> None:
        """Large tensors are sent from where they lie, and received in place. The rest travel packed."""
        packed = []
        for rank, tensors in enumerate(parts):
            whole = [tensor for tensor in tensors if _travels_alone(tensor)]
            if rest := [tensor for tensor in tensors if not _travels_alone(tensor)]:
                if rank == self.rank:
                    whole.append(flatten(rest))
                else:
                    whole.append(rest[0].new_empty(sum(map(torch.Tensor.numel, rest))))
                    packed.append((rest, whole[-1]))
            for memory in map(_memory, whole):
                if rank == self.rank:
                    for peer in self._peers.values():
                        peer.send(memory)
                else:
                    self._peers[rank].expect(memory)
        self._mesh.wait()
        for tensors, flat in packed:
            foreach_copy(tensors, unflatten(flat, tensors))

    def all_to_all(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        if tensor.numel():
            self._swap(_memory(out), self._parts(_memory(tensor)))

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        if not tensor.numel():
            return
        if root == self.rank:
            for peer in self._peers.values():
                peer.send(_memory(tensor))
        else:
            self._peers[root].expect(_memory(tensor))
        self._mesh.wait()

    def close(self) -> None:
        self._mesh.close()
        self._arena, self._scratch, self._inboxes = None, None, {}

    def _parts(self, memory: memoryview) -> list[memoryview]:
        size = len(memory) // self.world
        return [memory[rank * size : (rank + 1) * size] for rank in range(self.world)]

    def _swap(self, out: memoryview, outgoing: list[memoryview]) -> None:
        incoming = self._parts(out)
        for rank, peer in self._peers.items():
            peer.send(outgoing[rank])
            peer.expect(incoming[rank])
        incoming[self.rank][:] = outgoing[self.rank]
        self._mesh.wait()

    def _reduce_pair(self, flat: torch.Tensor) -> None:
        """Two ranks that swap everything send no more than by slices, and wait for each other only once.

        The later rank is done before its own bytes have crossed, so its time says nothing of the link.
        """
        [peer], theirs = self._peers.values(), torch.empty_like(flat)
        peer.send(_memory(flat))
        peer.expect(_memory(theirs))
        self._mesh.wait()
        torch.add(*((theirs, flat) if self.rank else (flat, theirs)), out=flat)

    def _reduce_by_slices(self, flat: torch.Tensor) -> None:
        """Each rank sums one slice, piece by piece while it is in cache, and sends each sum to the others.

        A sum overwrites bytes that its sender has already read, so those may be sent without a copy.
        """
        memory, width = _memory(flat), flat.element_size()
        lend = flat.nbytes >= _NO_COPY_BYTES
        offset = self._arena.offset(flat) if self._arena and lend else None

        def span(start: int, end: int) -> memoryview | FileSpan:
            if offset is None or self._arena is None:
                return memory[start * width : end * width]
            return FileSpan(self._arena.descriptor, offset + start * width, offset + end * width)

        edges = [flat.numel() * rank // self.world for rank in range(self.world + 1)]
        for rank, peer in self._peers.items():
            peer.send(span(edges[rank], edges[rank + 1]))
        inboxes = self._inboxes_for(flat.dtype)
        step, last = inboxes[0][0].numel(), edges[self.rank + 1]
        for start in range(edges[self.rank], last, step):
            end = min(start + step, last)
            self._add_incoming(flat[start:end], inboxes)
            for peer in self._peers.values():
                peer.send(span(start, end))
        for rank, peer in self._peers.items():
            peer.expect(memory[edges[rank] * width : edges[rank + 1] * width])
        self._mesh.wait()
        if lend:  # the caller may change the sums only when every peer has them
            self._swap(memoryview(bytearray(self.world)), [memoryview(b"\0")] * self.world)

    def _inboxes_for(self, dtype: torch.dtype) -> list[Inbox]:
        """Kept, because backward empties the caches between two wakes, and then every torch call is slow."""
        if dtype not in self._inboxes:
            if self._scratch is None:
                shape = len(self._peers), self._piece_bytes
                self._scratch = torch.empty(shape, dtype=torch.uint8, device="cpu")
            self._inboxes[dtype] = [(row.view(dtype), _memory(row)) for row in self._scratch]
        return self._inboxes[dtype]

    def _add_incoming(self, piece: torch.Tensor, inboxes: list[Inbox]) -> None:
        """In rank order, whichever comes first, so that a run can be repeated bit for bit."""
        nbytes = piece.nbytes
        for peer, (_, memory) in zip(self._peers.values(), inboxes, strict=True):
            peer.expect(memory[:nbytes])
        self._mesh.wait(flush=False)
        for tensor, memory in inboxes:
            piece.add_(tensor if nbytes == len(memory) else tensor[: piece.numel()])
