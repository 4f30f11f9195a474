"""The collectives of a compact bucket: its 16-bit values go out, and their float32 mean comes back.

An all-reduce is a reduce-scatter and an all-gather. Here the first is an all-to-all of the 16-bit values,
which each rank adds up in float32. Two ranks just swap their values, and each makes the whole mean.
"""

import torch
import torch.nn.functional as F

from gradhooks.comm.transport import Transport


def compact_mean(transport: Transport, memory: torch.Tensor, dtype: torch.dtype, piece: int) -> None:
    """`memory` begins with as many values of `dtype` as it has room for in float32, and gets their mean.

    No more than about `piece` values move at a time, which bounds the memory that they are received into.
    The last piece goes first, because a mean overwrites the 16-bit values of the pieces behind it.
    """
    narrow, step = memory.view(dtype), -(-piece // (64 * transport.world)) * 64 * transport.world
    for start in reversed(range(0, len(memory), step)):
        mean = memory[start : start + step]
        (_swap if transport.world == 2 else _scatter)(transport, narrow[start : start + len(mean)], mean)


def _swap(transport: Transport, values: torch.Tensor, mean: torch.Tensor) -> None:
    parts = values.new_empty(2, len(values))
    transport.all_gather(parts, values)
    torch.mean(parts, 0, dtype=torch.float32, out=mean)


def _scatter(transport: Transport, values: torch.Tensor, mean: torch.Tensor) -> None:
    world = transport.world
    padding = -len(values) % world
    parts = values.new_empty(world, (len(values) + padding) // world)
    transport.all_to_all(parts, F.pad(values, (0, padding)) if padding else values)
    whole = mean.new_empty(parts.numel()) if padding else mean
    transport.all_gather(whole, parts.mean(0, dtype=torch.float32))
    if padding:
        mean.copy_(whole[: len(mean)])
