"""What a run folder lacks, and what the figures rest on."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from gradhooks.errors import name_ranks
from gradhooks.report.analysis import Analysis
from gradhooks.report.replay import ONLY_STOCK_DDP
from gradhooks.report.run import Attempt, Run
from gradhooks.report.sample import WARM_UP_STEPS
from gradhooks.report.text import count
from gradhooks.telemetry.sampling import EVERY_STEP_UNTIL, STRIDE

_DROPPED = {
    "disk": "records, as the disk was full or could not be written",
    "queue": "records, as they came faster than the disk took them",
    "malformed": "records that could not be encoded",
    "buckets": "steps' bucket timings, to keep within the size bound",
    "places": "steps' lines of code, to keep within the size bound",
    "nonfinite": "records of overflows, to keep within the size bound",
    "figures": "samples of norms and memory, to keep within the size bound",
    "spans": "spans, to keep within the size bound",
    "plans": "plans or profiles, to keep within the size bound",
    "events": "warnings, to keep within the size bound",
}


def missing(run: Run, analysis: Analysis | None) -> list[str]:
    notes = list(run.problems)
    if run.torn:
        notes.append(f"The last line of {name_ranks(run.torn)} is torn, and was skipped.")
    if damaged := +run.damaged:
        notes.append(f"Skipped {count(damaged.total(), 'torn or damaged line')} of {name_ranks(damaged)}.")
    if len(run.attempts) > 1:
        steps = ", ".join(f"{attempt.steps:,}" for attempt in run.attempts[:20])
        which = f" The figures are for attempt {run.attempts.index(analysis.attempt)}." if analysis else ""
        had = f"The job had {count(run.restarts, 'restart')}. " if run.restarts else ""
        if run.restarts < len(run.attempts) - 1:
            elastic = any(attempt.is_elastic for attempt in run.attempts)
            had += f"Each {'set of ranks' if elastic else 'process group'} counts as an attempt. "
        notes.append(f"{had}Steps made in each attempt, from attempt 0: {steps}.{which}")
    for number, attempt in list(enumerate(run.attempts))[-5:]:
        if any(later.is_elastic and later.continues(attempt) for later in run.attempts[number + 1 :][:1]):
            continue  # a lost rank's last lines are always missing
        prefix = f"Attempt {number}: " if len(run.attempts) > 1 else ""
        notes += [prefix + note for note in (*_absent(attempt), *_stopped(attempt), *_dropped(attempt))]
    return notes + (list(_basis(analysis)) if analysis else [])


def _absent(attempt: Attempt) -> Iterator[str]:
    if absent := set(range(attempt.world)) - attempt.starts.keys():
        yield f"Telemetry is missing for {name_ranks(absent)} of {attempt.world}. A late rank could be there."
    stepped = {int(rank) for wrapper in attempt.wrappers.values() for rank in wrapper.table.ranks}
    if stepped and (idle := attempt.starts.keys() - stepped):
        yield f"All steps are missing for {name_ranks(idle)}."


def _stopped(attempt: Attempt) -> Iterator[str]:
    if not attempt.tables:
        return
    table = max(attempt.tables, key=len)
    last = table.numbers[len(table) - 1 - np.argmax(table.present[::-1], axis=0)]
    early = defaultdict(list)
    for rank, step in zip(table.ranks.tolist(), last.tolist(), strict=True):
        if step < last.max():
            early[step].append(rank)
    if early:
        ranks = name_ranks(early[min(early)])
        yield f"Steps after {min(early):,} are missing for {ranks}; others reach step {last.max():,}."


def _dropped(attempt: Attempt) -> Iterator[str]:
    totals: Counter[str] = Counter()
    ranks = defaultdict(list)
    for rank, counts in attempt.dropped.items():
        for why, number in counts.items():
            if why in _DROPPED and isinstance(number, int):
                totals[why] += number
                ranks[why].append(rank)
    for why, number in totals.items():
        yield f"{name_ranks(ranks[why]).capitalize()} left out {number:,} or more {_DROPPED[why]}."


def _basis(analysis: Analysis) -> Iterator[str]:
    table = analysis.wrapper.table
    if left_out := set(table.ranks.tolist()) - set(analysis.steady.ranks.tolist()):
        yield f"The figures leave out {name_ranks(left_out)}, for having too few steps."
    if analysis.steady.steps[-1] < WARM_UP_STEPS:
        yield "The run is short, so its figures may still reflect warm-up."
    steady, settled = (int((t.steps >= WARM_UP_STEPS).sum()) for t in (analysis.steady, analysis.settled))
    if steady < 0.75 * settled:
        share = f"{steady} of {settled} steps"
        yield f"The plan changed during the run. The medians are for the most used plan, on {share}."
    if np.nansum(table["skipped_steps"]):
        sampled_from = table.first_step + EVERY_STEP_UNTIL
        yield f"From step {sampled_from:,} on, one step in {STRIDE} is on disk, and the slow ones."
    if analysis.wrapper.profile is None and analysis.wire and analysis.attempt.world > 1:
        yield "The gradients' profile, made after ten steps, is missing, so no other strategy was tried."
    if analysis.wire is None and analysis.wrapper.watched == "ddp" and analysis.attempt.world > 1:
        yield f"Nothing is predicted. {ONLY_STOCK_DDP}"
    elif analysis.wire is None and not analysis.wrapper.watched and analysis.attempt.world > 1:
        yield "Bucket timings are missing, so no bucket is named and nothing is predicted."
