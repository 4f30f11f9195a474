"""Find the step at which a gradient's norm jumps far above its recent range, and which ranks had the jump."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

from gradhooks.errors import name_ranks

_RECENT, _FEWEST = 100, 16  # passes
_SPIKE, _RAISED = 10.0, 3.0  # times the largest recent norm


class Jump(NamedTuple):
    """Of one pass, as it travels in the control round. A rank reports one if its norm is raised at all."""

    is_spike: bool
    factor: float  # over the usual norm, on the rank where that is largest
    rank: int
    parameter: str
    ranks: str  # a bitmap in hexadecimal, of those whose norm is raised


def merge_jumps(one: Sequence[Any], other: Sequence[Any]) -> Jump:
    smaller, larger = sorted((Jump(*one), Jump(*other)))
    return larger._replace(ranks=f"{int(smaller.ranks, 16) | int(larger.ranks, 16):x}")


class RecentNorms:
    def __init__(self, rank: int) -> None:
        self._rank, self._latest = rank, -1
        self._norms: deque[float] = deque(maxlen=_RECENT)
        self.raised = math.inf  # a norm above this is reported

    def see(self, backward: int, norm: float, parameter: str) -> Jump | None:
        """A pass that is seen again is left out."""
        if backward <= self._latest or not 0 < norm < math.inf:
            return None
        jump, norms, self._latest = None, self._norms, backward
        if norm > self.raised:
            # Where norms vary widely anyway, a spike must be as far above their range as that range is wide.
            is_spike = norm > max(norms) * max(_SPIKE, max(norms) / min(norms))
            jump = Jump(
                is_spike, round(norm / median(norms), 1), self._rank, parameter, f"{1 << self._rank:x}"
            )
        norms.append(norm)
        self.raised = _RAISED * max(norms) if len(norms) >= _FEWEST else math.inf
        return jump


def describe(step: int, jump: Jump, ranks: Sequence[int], world: int) -> str:
    """`ranks` are global, and `world` is the size of their group."""
    what = f"at step {step} the gradient's norm jumped to {jump.factor:,.0f} times its usual size"
    where = f"most of all in {jump.parameter!r}"
    if world == 1:
        return f"{what}, {where}. Look at that step's batch and at the learning rate."
    if len(ranks) == world:
        cure = "That points to the learning rate: lower it, or warm up for longer."
        return f"{what} on all ranks, {where}. {cure}"
    return f"{what} on {name_ranks(ranks)} only, {where}. That points to the batch or the device there."
