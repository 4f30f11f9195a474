"""`optimizer.master_weights`: the float32 copy of a 16-bit parameter that the optimizer steps."""

import weakref
from collections.abc import Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gradhooks._torch.autograd import flatten, foreach_copy, unflatten
from gradhooks.errors import UnsupportedError
from gradhooks.optim.early_load import MASTER
from gradhooks.optim.share import Share, State

_SMALL = 1 << 16  # values. Masters below this size are dealt with together, which saves kernels
_of_each_memory = WeakIdKeyDictionary()  # by parameter, the masters that optimizers keep of it


class Master:
    """One optimizer's, of one parameter. Its values lie in the optimizer's state.

    Two optimizers may step one parameter, and two parameters may be one memory. Each then starts from the
    values that the other has left, or every update that is too small for 16 bits would be lost.
    """

    def __init__(self, share: Share, memory: torch.Tensor) -> None:
        """`memory` is the first parameter that has the same memory, which is usually the share's own."""
        self._share = share
        everyone: weakref.WeakSet[Master] = _of_each_memory.setdefault(memory, weakref.WeakSet())
        self._others = weakref.WeakSet(everyone) if everyone else None
        for other in everyone:
            other._others = other._others or weakref.WeakSet()
            other._others.add(self)
        everyone.add(self)
        self._stepping: torch.Tensor | None = None
        self._newer: tuple[Share, torch.Tensor] | None = None  # the values that another has left since

    def was_loaded(self) -> None:
        self._newer = None

    def take(self, state: State) -> tuple[torch.Tensor, bool]:
        """The values to step, and whether they have to `follow` the weights first.

        They are taken out of `state`, where the optimizer does not expect them.
        """
        values = state.pop(MASTER, None)
        if self._others and (
            stepping := [each._stepping for each in self._others if each._stepping is not None]
        ):
            self._stepping, has_history = stepping[0].detach(), False
        elif values is None:
            self._stepping, has_history = self._share.weights.float(), False
        else:
            self._take_newer(values)
            self._stepping, has_history = values, True
        return self._stepping, has_history

    def put_back(self, state: State) -> torch.Tensor:
        """Returns the new values, which the caller rounds into the parameter."""
        values, self._stepping, self._newer = self._stepping, None, None
        assert values is not None
        state[MASTER] = values
        for other in self._others or ():
            other._newer = self._share, values
        return values

    def _take_newer(self, values: torch.Tensor) -> None:
        if self._newer is None:
            return
        share, newer = self._newer
        if share.split != self._share.split:
            raise UnsupportedError(
                f"two optimizers step {share.name!r}, and optimizer.shard divides it differently for each, "
                "so they cannot share its master weights. Give it to one optimizer."
            )
        values.copy_(newer)


def follow(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """For pairs of a master and its weights: a weight that the loop has changed replaces its master."""
    small: dict[object, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    for master, weights in pairs:
        if master.numel() >= _SMALL:
            _follow(master, weights)
        else:
            masters, all_weights = small.setdefault((weights.dtype, weights.device), ([], []))
            masters.append(master)
            all_weights.append(weights)
    for masters, all_weights in small.values():
        foreach_copy(masters, unflatten(_follow(flatten(masters), flatten(all_weights)), masters))


def _follow(master: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return torch.where(master.to(weights.dtype) == weights, master, weights, out=master)
