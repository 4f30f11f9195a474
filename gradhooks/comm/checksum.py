"""Checksums that are computed on a tensor's own device, and that depend on each bit and on its place."""

import random
from collections.abc import Mapping
from functools import cache

import torch

from gradhooks._torch.autograd import flatten
from gradhooks._torch.ddp import plain_torch
from gradhooks.comm.broadcast import chunks

_SIDE = 2048  # words are summed in squares of this side, which bounds the extra memory
_WORDS = {1: torch.uint8, 2: torch.int16}


def checksums(weights: Mapping[str, torch.Tensor]) -> tuple[list[list[str]], torch.Tensor]:
    """Groups of names, and a sum for each on the first weight's device. Small weights share a group."""
    names = {id(weight): name for name, weight in weights.items()}
    device = next(iter(weights.values())).device
    groups = list(chunks(weights.values(), 1 << 20))
    with plain_torch():
        factors = {each: _factors().to(each, non_blocking=True) for each in {g[0].device for g in groups}}
        tensors = (flatten(group) if group[1:] else group[0] for group in groups)
        sums = [_checksum(tensor, factors[tensor.device]).to(device) for tensor in tensors]
        stacked = torch.stack(sums) if sums else torch.zeros(0, device=device)
    return [[names[id(weight)] for weight in group] for group in groups], stacked


def _checksum(tensor: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """The wrapping sum of each word times a factor for its column and another for its row."""
    words = tensor.detach().contiguous().view(-1).view(_WORDS.get(tensor.element_size(), torch.int32))
    total = factors.new_zeros(())
    for piece in words.split(_SIDE * _SIDE):
        square = factors.new_zeros(-(-len(piece) // _SIDE), _SIDE)
        square.view(-1)[: len(piece)] = piece
        rows = square.mul_(factors[0]).sum(1).mul_(factors[1, : len(square)])
        total = total * factors[0, 0] + rows.sum()
    return total


@cache
def _factors() -> torch.Tensor:
    """Odd, so that no bit is lost, and the same on every rank."""
    rng = random.Random(0)
    return torch.tensor([rng.getrandbits(63) | 1 for _ in range(2 * _SIDE)], device="cpu").view(2, _SIDE)
