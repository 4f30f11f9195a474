"""Two or three plans take turns, and the whole step decides between them.

Turns cancel a machine's drift, which is often larger than the difference between two plans.
"""

from collections.abc import Sequence
from statistics import fmean, median

from gradhooks.plan import Plan
from gradhooks.planning.samples import Sample

# Whose step it is, by the number of plans. Each plan has odd steps and even ones, and comes first in some
# rounds and last in others.
_TURNS = {2: (0, 1, 1, 0, 0, 1, 1, 0, 0, 1), 3: (0, 1, 2, 2, 0, 1, 1, 2, 0)}
_STEPS = 10


class Trial:
    def __init__(self, plans: Sequence[Plan]) -> None:
        """`plans` are in the cost model's order of preference, and the last is the one in use."""
        self.plans, self._turns = plans, _TURNS[len(plans)]
        self.samples: list[Sample] = []
        self._steps = 0

    @property
    def turn(self) -> int:
        return self._turns[self._steps] if self._steps < len(self._turns) else 0

    @property
    def is_over(self) -> bool:
        return self._steps >= _STEPS

    def advance(self) -> None:
        self._steps += 1

    def samples_of(self, plan: int) -> list[Sample]:
        return [sample for turn, sample in zip(self._turns, self.samples, strict=False) if turn == plan]

    def times(self) -> list[list[float]] | None:
        """Each plan's steps in ms, or None until all have been read.

        A step counts from its backward to the next one. A host that has waited for its device is no longer
        ahead of it, and the next forward pays for that.
        """
        if len(self.samples) < _STEPS:
            return None
        times: list[list[float]] = [[] for _ in self.plans]
        following = [*self.samples[1:], self.samples[-1]]
        for turn, sample, after in zip(self._turns, self.samples, following, strict=False):
            times[turn].append(sample.step_ms - sample.before_backward_ms + after.before_backward_ms)
        return times


def winner(times_by_rank: Sequence[Sequence[Sequence[float]]]) -> int:
    """A plan replaces a less preferred one only if its steps are no slower, as far as their scatter shows."""
    times = [list(map(fmean, zip(*plan, strict=True))) for plan in zip(*times_by_rank, strict=True)]
    best = len(times) - 1
    for rival in reversed(range(best)):
        losses = [new - old for new, old in zip(times[rival], times[best], strict=True)]
        # Medians, since a plan's first step often has to allocate memory.
        loss = median(losses)
        if loss <= median(abs(each - loss) for each in losses) / len(losses) ** 0.5:
            best = rival
    return best
