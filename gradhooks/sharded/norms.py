"""The norms of whole gradients, made from those of their shares. With them, clipping needs no peer."""

import math
from collections.abc import Collection, Sequence

import torch

from gradhooks._torch.autograd import foreach_norm
from gradhooks.buckets.inspection import largest_magnitudes
from gradhooks.comm.stream import Channel, Work
from gradhooks.sharded.edits import UNEDITED, Edits


class Norms:
    """For the gradients of one dtype and device, after one backward. Every rank gets the same bits."""

    def __init__(self, shares: Sequence[torch.Tensor], orders: Collection[float], asked: set[float]) -> None:
        """No share may be empty, so padding is included. Orders that are missed are added to `asked`."""
        self._orders, self._asked = sorted(orders), asked
        self._own = torch.stack([_norms(shares, order) for order in self._orders])
        self._combined: dict[float, torch.Tensor] = {}

    def exchange(self, channel: Channel) -> Work:
        """Collective. The caller waits for the transfer before any norm is read."""
        everyone = self._everyone = self._own.new_empty(channel.transports[0].world, *self._own.shape)
        own = self._own
        return channel.submit(lambda transport: transport.all_gather(everyone, own), "the gradients' norms")

    def knows(self, order: float, edits: Edits) -> bool:
        if order > 0 and order not in self._orders:
            self._asked.add(order)
        return not edits.clamps and (order in self._orders or (edits.starts_from_zero and order > 0))

    def of(self, order: float, edits: Edits) -> torch.Tensor:
        """What each gradient's norm would be after these edits, in a new tensor."""
        if edits.starts_from_zero:
            return (torch.zeros_like(self._own[0]) * edits.factor).abs_()
        if order not in self._combined:
            shares = self._everyone[:, self._orders.index(order)]
            self._combined[order] = torch.linalg.vector_norm(shares, order, 0)
        return (
            self._combined[order].clone()
            if edits is UNEDITED
            else (self._combined[order] * edits.factor).abs_()
        )


def _norms(shares: Sequence[torch.Tensor], order: float) -> torch.Tensor:
    """In float32 at least."""
    dtype = torch.promote_types(shares[0].dtype, torch.float32)
    if order == math.inf:
        return largest_magnitudes(shares).to(dtype.to_real())
    return torch.stack(list(foreach_norm(shares, ord=order, dtype=dtype)))
