"""One byte for each value, with a scale for each block, and error feedback.

A sum of int8 would wrap, so each rank owns one shard of the bucket:

1. encode the shards that other ranks own, and send each to its owner (all-to-all);
2. add what came to our own shard, in floats, and encode that sum;
3. gather the encoded sums, and decode them. All ranks decode the same bytes.

One residual serves both encodings, since a value passes through only one of them on any rank.
The work goes tile by tile, so that each value comes from main memory once to encode and goes back once.
"""

from dataclasses import dataclass

import torch

from gradhooks.codecs.base import Payload
from gradhooks.codecs.feedback import FeedbackCodec, working_dtype
from gradhooks.comm.transport import Transport

# Values in a tile. On the host it stays in cache; on a GPU it only bounds the scratch memory.
HOST_TILE = 1 << 17
DEVICE_TILE = 1 << 24
# Keeps an all-zero block from dividing by zero, and a dwindling residual from turning denormal.
SMALLEST_SCALE = 1e-30


@dataclass(frozen=True)
class _Tile:
    """Some whole shards, or part of one. Its tensors are views, shaped (shards, blocks, values or 1)."""

    span: slice
    """Where it lies in the buffer. Padding makes the last tiles longer than this."""
    residual: torch.Tensor
    unpadded_residual: torch.Tensor
    codes: torch.Tensor
    scales: torch.Tensor


class _Wire:
    """One message for each rank: a shard's scales, then its codes."""

    def __init__(self, shape: torch.Size, like: torch.Tensor) -> None:
        world, blocks, block_size = shape
        head, body = blocks * like.itemsize, blocks * block_size
        self.messages = like.new_zeros((world, head + body + -body % like.itemsize), dtype=torch.int8)
        self.scales = self.messages[:, :head].view(like.dtype).unsqueeze(2)
        self.codes = self.messages[:, head : head + body].view(shape)


class _Workspace:
    """A bucket's residual and messages, with every view that a step needs made once."""

    def __init__(self, buffer: torch.Tensor, block_size: int, rank: int, world: int) -> None:
        self.length = len(buffer)
        blocks = -(-self.length // (world * block_size))
        self.residual = buffer.new_zeros((world, blocks, block_size), dtype=working_dtype(buffer))
        self.smallest_scale = self.residual.new_full((), SMALLEST_SCALE)
        # `outer` is sent in step 1 and filled in step 3; `inner` is filled in step 1 and sent in step 3.
        self.outer, self.inner = (_Wire(self.residual.shape, self.residual) for _ in range(2))
        limit = max(1, (HOST_TILE if buffer.is_cpu else DEVICE_TILE) // block_size)
        pieces = _slices(0, blocks, limit)
        together = max(1, limit // blocks)
        peers = _slices(0, rank, together) + _slices(rank + 1, world, together)
        own = slice(rank, rank + 1)
        self.outgoing = [self._tile(self.outer, shards, piece) for shards in peers for piece in pieces]
        self.sums = [
            (self._tile(self.inner, own, piece), [self._tile(self.inner, shards, piece) for shards in peers])
            for piece in pieces
        ]
        self.results = [
            self._tile(self.outer, s, piece) for s in _slices(0, world, together) for piece in pieces
        ]
        self.scratch_size = max(tile.residual.numel() for tile in self.outgoing + self.results)

    def _tile(self, wire: _Wire, shards: slice, blocks: slice) -> _Tile:
        residual = self.residual[shards, blocks]
        start = int(residual.storage_offset())
        span = slice(min(start, self.length), min(start + residual.numel(), self.length))
        unpadded = self.residual.view(-1)[span]
        return _Tile(span, residual, unpadded, wire.codes[shards, blocks], wire.scales[shards, blocks])


def _slices(start: int, stop: int, most: int) -> list[slice]:
    """As few slices of at most `most` as cover the range, of nearly equal length."""
    count = -(-(stop - start) // most)
    return [
        slice(start + (stop - start) * i // count, start + (stop - start) * (i + 1) // count)
        for i in range(count)
    ]


class Int8(FeedbackCodec[_Workspace]):
    def _prepare(self, payload: Payload, transport: Transport) -> tuple[torch.Tensor, _Workspace]:
        workspace = _Workspace(payload.buffer, self.config.block_size, transport.rank, transport.world)
        return workspace.residual.view(-1), workspace

    def _exchange(self, buffer: torch.Tensor, workspace: _Workspace, transport: Transport) -> torch.Tensor:
        outer, inner = workspace.outer, workspace.inner
        scratch = workspace.residual.new_empty(workspace.scratch_size)
        for tile in workspace.outgoing:
            _encode(buffer, tile, scratch, workspace.smallest_scale)
        transport.all_to_all(inner.messages.view(-1), outer.messages.view(-1))
        for tile, received in workspace.sums:
            for part in received:
                _accumulate(tile.residual, part, scratch)
            _encode(buffer, tile, scratch, workspace.smallest_scale)
        transport.all_gather(outer.messages.view(-1), inner.messages[transport.rank])
        for tile in workspace.results:
            _decode(buffer, tile, scratch)
        return outer.scales.max() < torch.inf


def _shaped(flat: torch.Tensor, tile: _Tile) -> torch.Tensor:
    return flat.as_strided(tile.residual.shape, tile.residual.stride())


def _encode(buffer: torch.Tensor, tile: _Tile, scratch: torch.Tensor, smallest_scale: torch.Tensor) -> None:
    """Encode buffer plus residual, and leave the error in the residual.

    An inf or NaN makes its block's scale non-finite, and so the whole block on every rank.
    """
    values, work = tile.residual, _shaped(scratch, tile)
    tile.unpadded_residual.add_(buffer[tile.span])
    peaks = torch.abs(values, out=work).amax(2, keepdim=True)
    torch.add(smallest_scale, peaks, alpha=1 / 127, out=tile.scales)
    torch.div(values, tile.scales, out=work).round_()
    tile.codes.copy_(work)
    values.addcmul_(work, tile.scales, value=-1)


def _accumulate(total: torch.Tensor, part: _Tile, scratch: torch.Tensor) -> None:
    work = _shaped(scratch, part).copy_(part.codes)
    if work.shape[0] == 1:
        total.addcmul_(work, part.scales)
    else:
        total.add_(work.mul_(part.scales).sum(0))


def _decode(buffer: torch.Tensor, tile: _Tile, scratch: torch.Tensor) -> None:
    out = buffer[tile.span]
    if out.dtype == scratch.dtype and out.numel() == tile.codes.numel():
        _shaped(out, tile).copy_(tile.codes).mul_(tile.scales)
    else:
        _shaped(scratch, tile).copy_(tile.codes).mul_(tile.scales)
        out.copy_(scratch[: out.numel()])
