"""The collectives that a codec or the reducer may call."""

from abc import ABC, abstractmethod

import torch

POLL_SECONDS = 0.1
"""How long a thread waits for a peer before it looks whether the job has failed."""


class ConnectionLost(Exception):
    """A transfer failed. The watchdog turns this into an error that names the cause."""


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Moving data needs no dtype, and no backend knows them all."""
    return tensor.view(-1).view(torch.uint8)


class Transport(ABC):
    """Collectives among the ranks of one job, on contiguous tensors.

    Calls read as if they blocked. On CPU they do, on a side thread; on CUDA they are queued on the
    current stream, which is the communication stream. Every rank must make the same calls in the same order.
    """

    name: str
    rank: int
    world: int
    busy_since: float | None = None
    """A hint about the running job: when this rank launched it, if it has more of backward to compute."""
    measuring = False
    """Whether the running job's time is taken for the link's. It is the same on all ranks."""

    def can_average(self, dtype: torch.dtype) -> bool:
        """Whether `average` is at hand for this dtype, and cannot overflow."""
        return False

    def average(self, tensor: torch.Tensor) -> None:
        """Like `all_reduce`, but leave the mean."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Give up connections and threads."""

    def empty(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """A flat tensor in the memory that this transport reduces fastest."""
        return torch.empty(numel, dtype=dtype, device=device)

    @abstractmethod
    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Sum over ranks in place. Every rank gets the same bits."""

    @abstractmethod
    def all_gather(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        """Fill `out`, which is `world` times as large, with each rank's `tensor` in rank order."""

    @abstractmethod
    def all_to_all(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        """Send the r-th of `world` equal parts of `tensor` to rank r; `out` gets one part from each."""

    @abstractmethod
    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        """Overwrite `tensor` with rank `root`'s."""
