"""Two plans take turns, and the whole step decides between them.

Turns cancel a machine's drift, which is often larger than the difference between two plans.
"""

from collections.abc import Sequence
from statistics import fmean, stdev

from gradhooks.plan import Plan
from gradhooks.planning.samples import Sample

# Whose step it is: 0 for the new plan. Each plan pays for as many switches, and has odd steps and even ones.
_TURNS = (0, 1, 1, 0, 0, 1, 1, 0, 0, 1)
_STANDARD_ERRORS = 2.13  # Student's t for five pairs: an equal plan loses one trial in twenty


class Trial:
    def __init__(self, new: Plan, earlier: Plan) -> None:
        self.plans = new, earlier
        self.samples: tuple[list[Sample], list[Sample]] = [], []
        self._steps = 0

    @property
    def turn(self) -> int:
        return 0 if self.is_over else _TURNS[self._steps]

    @property
    def is_over(self) -> bool:
        return self._steps >= len(_TURNS)

    def advance(self) -> None:
        self._steps += 1

    def losses(self) -> list[float] | None:
        """The ms that the new plan lost in each pair of neighbouring steps. None until all have been read."""
        new, earlier = self.samples
        if len(earlier) < len(_TURNS) // 2 or len(new) < len(earlier):
            return None
        return [one.step_ms - other.step_ms for one, other in zip(new, earlier, strict=False)]


def winner(losses_by_rank: Sequence[Sequence[float]]) -> int:
    """The cost model prefers the new plan, so that stays unless it lost by more than chance would explain."""
    losses = [fmean(pair) for pair in zip(*losses_by_rank, strict=True)]
    return int(fmean(losses) > _STANDARD_ERRORS * stdev(losses) / len(losses) ** 0.5)
