"""`optimizer.master_weights`: the float32 copy of a 16-bit parameter that the optimizer steps."""

import weakref

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gradhooks.errors import UnsupportedError
from gradhooks.optim.early_load import MASTER
from gradhooks.optim.share import Share, State

_of_each_memory = WeakIdKeyDictionary()  # by parameter, the masters that optimizers keep of it


class Master:
    """One optimizer's, of one parameter. Its values lie in the optimizer's state.

    Two optimizers may step one parameter, and two parameters may be one memory. Each then starts from the
    values that the other has left, or every update that is too small for 16 bits would be lost.
    """

    def __init__(self, share: Share, memory: torch.Tensor) -> None:
        """`memory` is the first parameter that has the same memory, which is usually the share's own."""
        self._share = share
        self._all: weakref.WeakSet[Master] = _of_each_memory.setdefault(memory, weakref.WeakSet())
        self._all.add(self)
        self._stepping: torch.Tensor | None = None
        self._newer: tuple[Share, torch.Tensor] | None = None  # the values that another has left since

    def was_loaded(self) -> None:
        self._newer = None

    def begin_step(self, state: State) -> torch.Tensor:
        """The tensor to step. It is taken out of `state`, where the optimizer does not expect it."""
        values, weights = state.pop(MASTER, None), self._share.weights()
        others = (
            [each._stepping for each in self._all if each._stepping is not None] if len(self._all) > 1 else []
        )
        if others:
            values = others[0].detach()
        elif values is None:
            values = weights.float()
        else:
            self._take_newer(values)
            # Where the loop has changed a weight, as by loading, clamping or pruning, that replaces its master.
            values = torch.where(values.to(weights.dtype) == weights, values, weights, out=values)
        self._stepping = values
        return values.detach()

    def end_step(self, stepped: torch.Tensor, state: State) -> None:
        """Round the new values into the parameter."""
        values, self._stepping = self._stepping, None
        assert values is not None
        if not stepped.is_set_to(values):  # the optimizer has assigned to its `.data`
            values.copy_(stepped)
        self._share.weights().copy_(values)
        state[MASTER], self._newer = values, None
        for other in self._all if len(self._all) > 1 else ():
            if other is not self:
                other._newer = self._share, values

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
