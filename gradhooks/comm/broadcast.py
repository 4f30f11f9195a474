"""Copy one rank's parameters or buffers to the others."""

from collections.abc import Iterable, Iterator
from itertools import islice

import torch

from gradhooks._torch import dtensor
from gradhooks._torch.autograd import flatten, foreach_copy, unflatten
from gradhooks.comm.communicator import Communicator
from gradhooks.comm.stream import Work

CHUNK_BYTES = 4 << 20


def is_resident(tensor: torch.Tensor) -> bool:
    """False for an empty tensor, and for one whose memory has been offloaded."""
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0


def chunks(tensors: Iterable[torch.Tensor], most_bytes: float = CHUNK_BYTES) -> Iterator[list[torch.Tensor]]:
    """Lists of one dtype and device, each closed once it has that many bytes."""
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[torch.Tensor], int]] = {}
    for tensor in filter(is_resident, tensors):
        kind = tensor.dtype, tensor.device
        chunk, nbytes = filling.pop(kind, ([], 0))
        chunk.append(tensor)
        if nbytes + tensor.nbytes >= most_bytes:
            yield chunk
        else:
            filling[kind] = chunk, nbytes + tensor.nbytes
    yield from (chunk for chunk, _ in filling.values())


def start_broadcast(comm: Communicator, flat: torch.Tensor, root: int) -> Work:
    """`flat` holds the root's values once the caller has waited."""
    channel = comm.broadcast_channel(flat.device, flat.nbytes)
    return channel.submit(
        lambda transport: transport.broadcast(flat, root), f"rank {comm.members[root]}'s weights or buffers"
    )


def pack(chunk: list[torch.Tensor]) -> torch.Tensor:
    """Of a tensor subclass, such as a quantised weight, this asks only `view` and `cat`, as DDP does."""
    if _are_plain(chunk):
        return flatten(chunk)
    return flatten([*chunk, torch.empty(0, dtype=chunk[0].dtype, device=chunk[0].device)])


def unpack(flat: torch.Tensor, chunk: list[torch.Tensor]) -> None:
    if _are_plain(chunk):  # through .data, so that a graph that saved a buffer can still run backward
        foreach_copy([tensor.data for tensor in chunk], unflatten(flat, chunk))
    else:
        for tensor, values in zip(chunk, unflatten(flat, chunk), strict=True):
            tensor.detach().copy_(values)


def _are_plain(chunk: list[torch.Tensor]) -> bool:
    return set(map(type, chunk)) <= {torch.Tensor, torch.nn.Parameter}


def broadcast(comm: Communicator, tensors: Iterable[torch.Tensor], root: int = 0) -> None:
    """Collective. A few chunks at a time, which bounds the extra memory."""

    def flat(chunk: list[torch.Tensor]) -> torch.Tensor:
        if comm.rank == root:
            return pack(chunk)
        return torch.empty(sum(map(torch.Tensor.numel, chunk)), dtype=chunk[0].dtype, device=chunk[0].device)

    waiting = chunks(map(dtensor.local, tensors) if comm.world > 1 else ())
    while under_way := [(flat(chunk), chunk) for chunk in islice(waiting, 2)]:
        comm.wait_for([start_broadcast(comm, values, root) for values, _ in under_way])
        while under_way and comm.rank != root:
            unpack(*under_way.pop())
