"""A run, weighed: its analyses, where it loses time, and what there is to gain."""

from collections.abc import Mapping
from functools import cached_property

from gradhooks.report import causes
from gradhooks.report.advice import Advice
from gradhooks.report.analysis import Analysis
from gradhooks.report.wall_clock import whole_run


class Judgement:
    def __init__(self, analysis: Analysis, advice: Advice, whole: bool) -> None:
        """`analysis` is of one attempt. With `whole`, the other attempts' time counts too."""
        self.analysis, self.advice, self.run = analysis, advice, analysis.run
        self.attempt = [attempt is analysis.attempt for attempt in self.run.attempts].index(True)
        self.attempts = list(range(len(self.run.attempts))) if whole else [self.attempt]

    @cached_property
    def analyses(self) -> dict[int, Analysis]:
        """By attempt, of the same wrapper."""
        found = {}
        for number in self.attempts:
            attempt = self.run.attempts[number]
            wrapper = attempt.wrappers.get(self.analysis.wrapper.number)
            if wrapper and len(wrapper.table):
                found[number] = (
                    self.analysis if number == self.attempt else Analysis(self.run, attempt, wrapper)
                )
        return found

    @cached_property
    def seconds(self) -> Mapping[str, float]:
        """The wall-clock time, by part."""
        return whole_run([(self.run.attempts[number], self.analyses.get(number)) for number in self.attempts])

    @cached_property
    def causes(self) -> list[str]:
        """The losses that matter, the largest first."""
        large = causes.large_losses(self.analysis, bool(self.advice.exact or self.advice.shared_memory))
        if len(self.attempts) > 1 and self.run.restarts:
            large["restarts"] = 1000 * self.seconds["restarts"] / self.analysis.account.total_ms
        if len(self.attempts) > 1 and self.seconds["membership"] > causes.LARGE * sum(self.seconds.values()):
            large["membership"] = self.seconds["membership"] / sum(self.seconds.values())
        return sorted(large, key=lambda cause: -large[cause])

    @property
    def overflows(self) -> int:
        """Not those that turned out to be the start of a fault."""
        wrapper = self.analysis.wrapper
        return sum(not wrapper.nonfinite or step < wrapper.nonfinite[0]["step"] for step in wrapper.overflows)

    @property
    def most_to_gain(self) -> float:
        """How many times as fast a mean step would be with nothing lost."""
        return 1 / max(1 - sum(causes.losses(self.analysis).values()), 0.001)
