"""How much of a late rank's delay costs nothing, because the link is busy anyway.

A bucket cannot move until every rank has launched it. So a rank that is late with the first bucket delays the
whole reduction, but one that falls behind while the link still carries earlier buckets may delay nothing.
Such a rank just waits less than its peers. Without its delay, it would spend the same time waiting for the
link, so that time is exposed communication and is not charged to the rank.
"""

import numpy as np

from gradhooks.report.run import GATHERS, Run, Table

REPLAYED_STEPS = 100
_REPLAYED_TIMINGS = 100_000
_REPLAYED_LATE_RANKS = 4


def behind_buckets(
    run: Run, table: Table, prompt: np.ndarray, usable: np.ndarray, floor_ms: float
) -> tuple[np.ndarray, np.ndarray]:
    """By step: how long after a prompt rank the last one ends its backward, and how much of that is hidden.

    `prompt` marks the ranks that are not known to be late. `usable` marks the steps whose times in the table
    are still the ones that their bucket timings count from.
    """
    waits, rows = table["exposed_ms"], np.arange(len(table))
    references = np.flatnonzero(prompt)[waits[:, prompt].argsort(axis=1)[:, prompt.sum() // 2]]
    least = waits.min(axis=1)
    gaps = waits[rows, references] - least
    timed = rows[usable & (gaps > 0) & table["has_buckets"].all(axis=1)]
    replayed = _replay_some(run, table, timed[gaps[timed].argsort()], references, prompt)

    hidden, largest = np.zeros(len(table)), 0.0
    if replayed:
        # The replayed steps span all sizes of gap, so each other step gets what a similar gap hid.
        known = list(replayed)
        hidden, largest = np.interp(gaps, gaps[known], list(replayed.values())), gaps[known[-1]]
        hidden[known] = list(replayed.values())
    # With no bucket timings to go by, a delay shows as hidden if the last rank waited less than usual.
    unusual = gaps > max(largest, np.median(gaps) + floor_ms)
    hidden = np.where(unusual, np.maximum(hidden, np.median(least + hidden) - least), hidden)
    return gaps, np.clip(hidden, 0, gaps)


def behind_gather(table: Table, prompt: np.ndarray) -> np.ndarray:
    """By step, the delay that is hidden behind the gather that `optimizer.overlap` runs in the background.

    The gather starts when the last rank has stepped its optimizer. Only a delay in the optimizer holds it up.
    """
    waits, updates = table.waits[GATHERS].sum(axis=0), table["optimizer_ms"]
    held_up = updates.max(axis=1, keepdims=True) - updates
    unhindered = np.quantile((waits - held_up)[:, prompt], 0.5, axis=1, method="higher")
    return (unhindered - waits.min(axis=1)).clip(0)


def _replay_some(
    run: Run, table: Table, rows: np.ndarray, references: np.ndarray, prompt: np.ndarray
) -> dict[int, float]:
    """The hidden ms of some of these rows, evenly spread over them and in their order."""
    if not len(rows):
        return {}
    buckets = max(len(run.buckets(table, rows[0], 0)), 1)
    most = min(len(rows), REPLAYED_STEPS, 2 + _REPLAYED_TIMINGS // (3 * buckets))
    late = np.flatnonzero(~prompt)[:_REPLAYED_LATE_RANKS].tolist()
    chosen = rows[np.linspace(0, len(rows) - 1, most).round().astype(int)].tolist()
    found = {row: _replay(run, table, row, int(references[row]), late) for row in chosen}
    return {row: hidden for row, hidden in found.items() if hidden is not None}


def _replay(run: Run, table: Table, row: int, reference: int, late: list[int]) -> float | None:
    """Send one step's buckets again as if every rank had launched them when the prompt `reference` did.

    All ranks leave a step together, so moments count from its end. None if the bucket timings are damaged.
    """
    ends, waits = table["end"][row], table["exposed_ms"][row]
    last, last_to_begin = int(waits.argmin()), int((table["backward_start"][row] - ends).argmax())
    timings = {each: run.buckets(table, row, each) for each in {reference, last, last_to_begin, *late}}
    if not timings[last] or any(len(own) != len(timings[last]) for own in timings.values()):
        return None
    launched = {
        column: np.array([timing["launched"] for timing in own]) - ends[column]
        for column, own in timings.items()
    }
    finished = np.maximum.accumulate([timing["finished"] - ends[last] for timing in timings[last]])
    # A bucket has the link from when all ranks have launched it and the bucket before it has finished.
    could_start = np.maximum(np.max(list(launched.values()), axis=0), np.append(-np.inf, finished[:-1]))
    on_the_link = (finished - could_start).clip(0)
    would_finish = (launched[reference] + on_the_link[::-1].cumsum()[::-1]).max()
    gain = max(finished[-1], -waits[last]) - max(would_finish, -waits[reference])
    gap = waits[reference] - waits[last]
    return float(gap - np.clip(gain, 0, gap))
