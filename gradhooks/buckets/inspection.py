"""What reads this rank's own gradients on their way in: the check of their norms, and the planner.

An all-reduce overwrites its bucket, so a check of the bucket would have to come first, and hold the transfer
up. On a device, the check therefore reads autograd's own tensors instead, once their copy has been launched.
"""

import math
from collections.abc import Sequence
from threading import get_ident
from typing import Protocol

import torch

from gradhooks._torch.autograd import foreach_norm


class Check(Protocol):
    def check_gradients(
        self, grads: Sequence[torch.Tensor], numbers: Sequence[int], scale: float = 1.0
    ) -> None:
        """Read these gradients or parts of gradients, which have been multiplied by `scale`."""

    def check_slots(self, region: torch.Tensor, numbers: Sequence[int], row_size: int, scale: float) -> None:
        """Read neighbouring slots, whose sizes are multiples of `row_size`."""


def largest_magnitudes(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """One for each, which is NaN if it holds a NaN. None of them may be empty."""
    if not tensors[0].is_cpu or tensors[0].is_complex():
        return torch.stack(list(foreach_norm(tensors, ord=math.inf)))
    lows, highs = zip(*map(torch.aminmax, tensors), strict=True)  # a norm is not vectorised on CPU
    return torch.maximum(torch.stack(highs), -torch.stack(lows))


class Inspector:
    """For one pass."""

    def __init__(self, check: Check | None, takes_samples: bool, has_peers: bool) -> None:
        self.check, self.takes_samples = check, takes_samples
        self.checks_later = check is not None and has_peers  # one rank alone has no transfer to hold up
        self.samples: list[tuple[Sequence[int], torch.Tensor]] = []  # gradients, and their largest magnitudes
        self._sampled: set[int] = set()
        # By thread, since autograd has one for each device, and each works on its own stream.
        self._waiting: dict[int, list[tuple[Sequence[int], Sequence[torch.Tensor]]]] = {}

    def sample(self, numbers: Sequence[int], grads: Sequence[torch.Tensor]) -> None:
        """Of a gradient that comes in parts, only the first part is sampled."""
        new = {
            number: grad
            for number, grad in zip(numbers, grads, strict=True)
            if number not in self._sampled and grad.dtype == torch.float32 and grad.numel()
        }
        if new:
            self._sampled.update(new)
            self.samples.append((list(new), largest_magnitudes(list(new.values()))))

    def check_later(self, numbers: Sequence[int], grads: Sequence[torch.Tensor]) -> None:
        """For tensors that no transfer overwrites. `catch_up` must follow on the same stream."""
        self._waiting.setdefault(get_ident(), []).append((numbers, grads))

    def catch_up(self) -> None:
        """Once whatever could leave has been launched."""
        for numbers, grads in self._waiting.pop(get_ident(), ()):
            assert self.check is not None
            self.check.check_gradients(grads, numbers)
