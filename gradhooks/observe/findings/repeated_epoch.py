"""Find a shuffling `DistributedSampler` that gives the same order in each epoch.

Validation often has such a sampler too, and there the order does not matter. So an epoch counts only if its
indices were drawn between several training passes.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from operator import length_hint
from typing import Any

from torch.utils.data import DistributedSampler

from gradhooks._torch.patches import Patch, patch

_DRAWS = 3  # after so many passes between which indices were drawn, an epoch is one of training
_MOST_EPOCHS = 8
_checks: "weakref.WeakSet[RepeatedEpoch]" = weakref.WeakSet()
_with_set_epoch: set[int] = set()  # the ids of the samplers whose epoch the script has set


@dataclass(eq=False)
class _Epoch:
    order: tuple[Any, ...]  # all that decides it
    source: Callable[[], object]  # a weak reference to the dataset, or failing that to the sampler
    name: str  # of the sampler's class
    indices: Iterator[int]
    left: int
    draws: int = 0


class RepeatedEpoch:
    def __init__(self) -> None:
        self._running: list[_Epoch] = []
        self._trained: list[_Epoch] = []
        _checks.add(self)

    def began(self, epoch: _Epoch) -> None:
        self._running = [*self._running, epoch][-_MOST_EPOCHS:]

    def forget(self) -> None:
        self._trained = [each for each in self._trained if each in self._running]

    def advance(self) -> str | None:
        """After each backward. Returns the message, once."""
        for epoch in self._running:
            left = length_hint(epoch.indices)
            epoch.draws, epoch.left = epoch.draws + (left < epoch.left), left
            if epoch.draws == _DRAWS and epoch not in self._trained:
                if any(
                    each.order == epoch.order and each.source() is epoch.source() for each in self._trained
                ):
                    _checks.discard(self)
                    self._running = []
                    return (
                        f"the {epoch.name} gives the same order as in an earlier epoch, so every epoch has "
                        "the same batches. Call sampler.set_epoch(epoch) before each epoch."
                    )
                self._trained = [*self._trained, epoch][-_MOST_EPOCHS:]
        if self._running:
            self._running = [each for each in self._running if each.left]
        return None


@patch("distributed samplers")
def distributed_samplers(changes: Patch) -> None:
    changes.wrap(DistributedSampler, "__iter__", _noticing_epochs)
    changes.wrap(DistributedSampler, "set_epoch", _noticing_set_epoch)


def _noticing_set_epoch(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def set_epoch(sampler: Any, *args: Any, **kwargs: Any) -> None:
        if id(sampler) not in _with_set_epoch:
            _with_set_epoch.add(id(sampler))
            weakref.finalize(sampler, _with_set_epoch.discard, id(sampler))
        original(sampler, *args, **kwargs)

    return set_epoch


def _noticing_epochs(original: Callable[[Any], Iterator[int]]) -> Callable[[Any], Iterator[int]]:
    """The script gets torch's own iterator. How far it has got is read from its length hint."""

    @wraps(original)
    def iterate(sampler: Any) -> Iterator[int]:
        indices = original(sampler)
        if sampler.shuffle and id(sampler) not in _with_set_epoch:
            source: Callable[[], object] = weakref.ref(sampler)
            with suppress(TypeError):  # a list has no weak references
                source = weakref.ref(sampler.dataset)  # a script may make a new sampler for each epoch
            order = sampler.seed, sampler.epoch, sampler.num_replicas, len(sampler)
            for check in list(_checks):
                check.began(_Epoch(order, source, type(sampler).__name__, indices, length_hint(indices)))
        return indices

    return iterate
