"""Puts a run's attempts in order, and gives their steps numbers that count through the whole job."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from operator import attrgetter

from gradhooks.report.run import Attempt, Record, Wrapper


def arrange(attempts: Iterable[Attempt], changes: Sequence[Record]) -> list[Attempt]:
    """The attempts that are worth reporting, in order, each with its changes of ranks and its numbers."""
    kept = _without_idle_groups(sorted(attempts, key=attrgetter("began", "number")))
    _assign_changes(kept, [change for change in changes if change["seconds"] is not None])
    next_steps: dict[int, int] = {}  # by wrapper: the step after the last one that it has made so far
    for position, attempt in enumerate(kept):
        latest = next((each.last_step for each in reversed(kept[:position]) if each.steps), None)
        for number, wrapper in attempt.wrappers.items():
            following = next_steps.get(number, 0 if latest is None else latest + 1)
            wrapper.table = replace(wrapper.table, first_step=_first_step(attempt, wrapper, following))
            if len(wrapper.table):
                next_steps[number] = int(wrapper.table.numbers[-1]) + 1
    return kept


def _without_idle_groups(attempts: list[Attempt]) -> list[Attempt]:
    """Leave out the process groups in which nothing happened, unless the job restarted for one.

    A script has such a group if it is watched first and wrapped later, and an elastic job has one before
    `elastic.run` or between two changes. An elastic job's latest group stays, since its ranks are the job's.
    """
    kept: list[Attempt] = []
    for attempt, following in pairwise([*attempts, None]):
        assert attempt is not None
        is_replaced = following is not None and following.continues(attempt)
        is_extra = bool(kept) and attempt.continues(kept[-1]) and not attempt.is_elastic
        has_nan = any(wrapper.nonfinite for wrapper in attempt.wrappers.values())
        if attempt.steps or attempt.events or has_nan or not (is_replaced or is_extra):
            kept.append(attempt)
    return kept


def _assign_changes(attempts: list[Attempt], changes: list[Record]) -> None:
    """Give each change to the attempt in which training went on."""
    for attempt in attempts:
        attempt.changes = []
    regrouped = [
        later for earlier, later in pairwise(attempts) if later.is_elastic and later.continues(earlier)
    ]
    # The launcher's clock may differ from rank 0's, so times decide only where the order cannot.
    if len(regrouped) == len(changes):
        for attempt, change in zip(regrouped, changes, strict=True):
            attempt.changes.append(change)
        return
    for change in changes:
        if found := next((each for each in attempts if each.began >= change["time"]), None):
            found.changes.append(change)


def _first_step(attempt: Attempt, wrapper: Wrapper, following: int) -> int:
    if wrapper.first_steps and (recorded := wrapper.first_steps[min(wrapper.first_steps)]):
        return recorded
    return max(attempt.changes[-1]["step"], 0) if attempt.changes else following
