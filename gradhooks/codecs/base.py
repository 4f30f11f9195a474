"""What a codec is given and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradhooks.config.schema import CodecConfig
from gradhooks.transport.base import Transport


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

    def __init__(self, config: CodecConfig) -> None:
        self.config = config

    @abstractmethod
    def reduce(self, payload: Payload, transport: Transport) -> None:
        """Replace `payload.buffer` with its sum over ranks, the same bits on every rank.

        Runs with autograd off, on the side stream or a side thread, so it must not read a CUDA value on
        the host. Two buckets may be in here at once, on different threads.
        """

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, such as error feedback, keyed by parameter so that it outlives a plan."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Restore what `state_dict` returned."""
