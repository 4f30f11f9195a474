"""Gradients that the user has placed in `.grad`, or still holds from a local backward.

Autograd would add to them in place. So they get the mean, and go back into `.grad`, as they do under DDP.
"""

import sys
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache

import torch

from gradhooks._torch.autograd import storage_owners
from gradhooks._torch.subclasses import Memoryless
from gradhooks.buckets.packing import gradient_of, with_gradients


class PlacedGradients:
    def __init__(self, parameters: Sequence[torch.Tensor], views: Sequence[torch.Tensor]) -> None:
        """At the start of a pass."""
        self._parameters = parameters
        present = with_gradients(parameters)
        self._grads = {n: gradient_of(parameters[n]) for n in present if parameters[n].grad is not views[n]}
        # Whether the loop has left the last pass's gradients in `.grad`.
        self.found_means = len(self._grads) < len(present) or any(map(_is_sharded, self._grads.values()))
        self._keep_held()

    def fill(self, replaced: Collection[int]) -> None:
        """With the means in `.grad`. Autograd itself has `replaced` some, under `create_graph`."""
        self._keep_held()
        for number, grad in self._grads.items():
            mean = self._parameters[number].grad
            if number not in replaced and mean is not None and mean is not grad:
                self._parameters[number].grad = (
                    grad.zero_().add_(mean) if mean.is_sparse else grad.copy_(mean)
                )
        self._grads = {}

    def put_back(self) -> None:
        """After a pass that gave no means. Zeros are right even if the loop has cleared them by now."""
        self._keep_held()
        for number, grad in self._grads.items():
            if self._parameters[number].grad is None:
                self._parameters[number].grad = grad.zero_()
        self._grads = {}

    def _keep_held(self) -> None:
        """One that only its parameter knows of may as well move into the buffer."""
        if not self._grads:
            return
        grads = self._grads = {n: g for n, g in self._grads.items() if not (g.is_sparse or g.requires_grad)}
        aliased = _aliased(grads)
        self._grads = {
            n: grads[n]
            for n in grads
            if n in aliased or _references(grads, n) > _unheld(self._parameters[n].grad is grads[n])
        }


def _is_sharded(grad: torch.Tensor) -> bool:
    return isinstance(grad, Memoryless)


def _aliased(grads: dict[int, torch.Tensor]) -> set[int]:
    """The numbers of those whose memory is shared with a tensor that is no gradient."""
    places = {n: grad.untyped_storage().data_ptr() for n, grad in grads.items() if not _is_sharded(grad)}
    sharers, owners = Counter(places.values()), storage_owners(torch.empty(1, device="cpu"))
    return {n for n, place in places.items() if storage_owners(grads[n]) - sharers[place] >= owners} | {
        n for n, grad in grads.items() if isinstance(grad, Memoryless) and grad.has_alias()
    }


def _references(grads: dict[int, torch.Tensor], number: int) -> int:
    return sys.getrefcount(grads[number])


@cache
def _unheld(attached: bool) -> int:
    """The references of a gradient that no one else holds, while it is a `.grad` or after."""
    parameter, grads = torch.empty(1, device="cpu"), {0: torch.empty(1, device="cpu")}
    parameter.grad = grads[0] if attached else None
    return _references(grads, 0)
