"""What a codec is given and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradhooks.comm.transport import Transport
from gradhooks.config.schema import CodecConfig


@dataclass(frozen=True)
class Payload:
    """One bucket on its way out."""

    buffer: torch.Tensor
    """Flat and real-valued. It holds this rank's gradients, already divided by the number of ranks."""
    names: Sequence[str]
    views: Sequence[torch.Tensor]
    """One for each name, shaped and strided like the parameter. They tile `buffer` in order, with no gaps."""


class Codec(ABC):
    """Reduces a bucket in fewer bytes. Subclass it to write a plugin."""

    capturable = False
    """Whether `reduce` may be recorded into a CUDA graph. It then must keep no state between calls."""

    def __init__(self, config: CodecConfig) -> None:
        self.config = config

    @abstractmethod
    def reduce(self, payload: Payload, transport: Transport) -> None:
        """Replace `payload.buffer` with its sum over ranks, the same bits on every rank.

        Runs with autograd off, on the side stream or a side thread, so it must not read a CUDA value on
        the host. Two buckets may be in here at once, on different threads.
        """

    def warm_up(self, payload: Payload, transport: Transport) -> None:
        """On NCCL, make each kind of call that `reduce` will, at its size, and change no state."""
        buffer = payload.buffer
        shard = len(buffer) // transport.world
        whole = buffer[: shard * transport.world]
        transport.all_reduce(buffer)
        transport.all_to_all(received := torch.empty_like(whole), whole)
        transport.all_gather(received, whole[:shard])

    def cast_dtype(self) -> torch.dtype | None:
        """If this codec only casts and sums, the dtype that it casts to. Such a sum can be scattered."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, such as error feedback, keyed by parameter so that it outlives a plan."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Restore what `state_dict` returned."""
