"""The collectives that a codec or the reducer may call."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from gradhooks._torch.autograd import flatten, foreach_copy, unflatten

POLL_SECONDS = 0.1
"""How long a thread waits for a peer before it looks whether the job has failed."""
_MOST_PADDING = 1.5
_MOST_STAGED_BYTES = 256 << 20


class ConnectionLost(Exception):
    """A transfer failed. The watchdog turns this into an error that names the cause."""


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Moving data needs no dtype, and no backend knows them all."""
    return tensor.view(-1).view(torch.uint8)


def add_up(parts: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    """Sum the parts into `out` in their order, so that a run can be repeated bit for bit."""
    torch.add(parts[0], parts[1], out=out) if len(parts) > 1 else out.copy_(parts[0])
    for part in parts[2:]:
        out.add_(part)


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
    was_captured = False
    """Whether a CUDA graph has recorded one of its collectives."""

    def close(self) -> None:  # noqa: B027
        """Give up connections and threads."""

    def empty(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """A flat tensor in the memory that this transport reduces fastest."""
        return torch.empty(numel, dtype=dtype, device=device)

    def reduce_scatter(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        """Give rank r the sum over ranks of the r-th of `world` equal parts. `tensor` may be overwritten."""
        parts = tensor.new_empty(self.world, out.numel())
        self.all_to_all(parts, tensor)
        add_up(parts.unbind(), out)

    def all_gather_in_place(self, tensors: Sequence[torch.Tensor]) -> None:
        """Each tensor has a row for each rank. Every rank gives its own row, and gets the others."""
        for rows in tensors:
            self.all_gather(rows, rows[self.rank])

    def all_gather_uneven(self, parts: Sequence[list[torch.Tensor]]) -> None:
        """Overwrite the tensors in `parts[r]` with rank r's. They have one dtype, and any strides."""
        sizes = [sum(map(torch.Tensor.numel, tensors)) for tensors in parts]
        like, width = next(filter(None, parts))[0], -(-max(sizes) // 16) * 16
        if self.world * width > min(_MOST_PADDING * sum(sizes), _MOST_STAGED_BYTES / like.element_size()):
            for root, tensors in enumerate(parts):
                self._broadcast_each(tensors, root)
            return
        rows = like.new_empty(self.world, width)
        if mine := parts[self.rank]:
            foreach_copy(unflatten(rows[self.rank], mine), mine)
        self.all_gather(rows, rows[self.rank])
        theirs = [(row, tensors) for row, tensors in zip(rows, parts, strict=True) if tensors is not mine]
        if targets := [tensor for _, tensors in theirs for tensor in tensors]:
            foreach_copy(targets, [view for row, tensors in theirs for view in unflatten(row, tensors)])

    def _broadcast_each(self, tensors: list[torch.Tensor], root: int) -> None:
        if len(tensors) == 1 and tensors[0].is_contiguous():
            self.broadcast(tensors[0], root)
        elif tensors and root == self.rank:
            self.broadcast(flatten(tensors), root)
        elif tensors:
            flat = tensors[0].new_empty(sum(map(torch.Tensor.numel, tensors)))
            self.broadcast(flat, root)
            foreach_copy(tensors, unflatten(flat, tensors))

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
