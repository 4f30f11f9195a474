"""The whole run's time by part: each attempt's steps, and the gaps before them."""

from collections.abc import Mapping, Sequence

import numpy as np

from gradhooks.report.account import PARTS
from gradhooks.report.analysis import Analysis
from gradhooks.report.run import Attempt


def whole_run(attempts: Sequence[tuple[Attempt, Analysis | None]]) -> Mapping[str, float]:
    """Seconds by part, from the first wrapping to the last step's end. A finished step is never a loss."""
    seconds = dict.fromkeys((*PARTS, "start_up", "restarts", "membership"), 0.0)
    clock, previous = attempts[0][0].began, None
    for attempt, analysis in attempts:
        first_began = counted_from = ended = attempt.began
        first_steps = 0.0  # what the start-up steps would have taken as ordinary steps
        if analysis:
            recorded, counted, account = analysis.wrapper.table, analysis.sample.table, analysis.account
            first_began = float(np.nanmin(attempt.origins(recorded)[0]))
            counted_from, ended = float(attempt.origins(counted)[0].min()), attempt.end_of(recorded)
            first_steps = min(float(counted.steps[0]) * analysis.step_ms / 1000, counted_from - first_began)
            for part in PARTS:
                seconds[part] += account.share(part) * account.total_ms / 1000
        clock = clock or first_began
        gap, lost = max(counted_from - clock, 0.0), 0.0
        if previous and not attempt.continues(previous):
            lost = max(gap - max(first_steps, 0.0), 0.0)
            seconds["restarts"] += lost
        elif attempt.changes and len(attempts) > 1:
            lost = sum(max(change["seconds"], 0.0) for change in attempt.changes)
            seconds["membership"] += lost
        elif previous and attempt.is_elastic:  # the launcher's record of the change is missing
            lost = max(first_began - clock, 0.0)
            seconds["membership"] += lost
        seconds["start_up"] += max(gap - lost, 0.0)
        clock, previous = ended, attempt
    return seconds
