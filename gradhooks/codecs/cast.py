"""Codecs that send 16-bit floats."""

import threading

import torch

from gradhooks.codecs.base import Codec, Payload
from gradhooks.comm.transport import Transport
from gradhooks.config import CodecConfig


class _Cast(Codec):
    dtype: torch.dtype
    capturable = True

    def __init__(self, config: CodecConfig) -> None:
        super().__init__(config)
        self._local = threading.local()

    def reduce(self, payload: Payload, transport: Transport) -> None:
        buffer = payload.buffer
        if transport.world == 1 or buffer.numel() == 0:
            return
        if buffer.itemsize <= self.dtype.itemsize:  # a cast would lose range or precision, and save nothing
            transport.all_reduce(buffer)
            return
        wire = self._scratch(buffer).copy_(buffer)
        transport.all_reduce(wire)
        buffer.copy_(wire)

    def warm_up(self, payload: Payload, transport: Transport) -> None:
        self.reduce(payload, transport)

    def cast_dtype(self) -> torch.dtype | None:
        return self.dtype if type(self).reduce is _Cast.reduce else None

    def _scratch(self, buffer: torch.Tensor) -> torch.Tensor:
        """CUDA's allocator reuses memory itself. On the host, a new large tensor means page faults."""
        if not buffer.is_cpu:
            return torch.empty_like(buffer, dtype=self.dtype)
        scratch = getattr(self._local, "scratch", None)
        if scratch is None or len(scratch) < len(buffer):
            scratch = self._local.scratch = torch.empty_like(buffer, dtype=self.dtype)
        return scratch[: len(buffer)]


class Bf16(_Cast):
    """The range of float32, with 8 significant bits."""

    dtype = torch.bfloat16


class Fp16(_Cast):
    """11 significant bits. Values above 65,504 become infinite, and those under 3e-8 zero."""

    dtype = torch.float16
