"""Who left an elastic job and who joined it, when, and the time that it cost."""

from itertools import groupby, pairwise

from gradhooks.errors import name_ranks
from gradhooks.report.run import Attempt, Record, Run
from gradhooks.report.text import count, ms, printable

SHOWN_CHANGES = 12
_SHOWN_RANGES = 4


def describe(run: Run) -> list[str]:
    """The latest changes, a sentence for each."""
    began = run.attempts[0].began if run.attempts else 0.0
    earlier, shown = run.changes[:-SHOWN_CHANGES], run.changes[-SHOWN_CHANGES:]
    renumbered = {
        id(later.changes[-1]): renumbering(before, later)
        for before, later in pairwise(run.attempts)
        if later.changes
    }
    found = [f"{_change(change, began)} {renumbered.get(id(change), '')}".rstrip() for change in shown]
    if earlier:
        cost = ms(1000 * sum(change["seconds"] or 0 for change in earlier))
        found.insert(0, f"{count(len(earlier), 'earlier change')} cost {cost}. `--json` lists them all.")
    return found


def renumbering(before: Attempt, after: Attempt) -> str:
    """A sentence on the processes that have another rank in `after`. Empty if there are none."""
    old = before.processes if after.continues(before) else {}
    moves = sorted((old[each], rank) for each, rank in after.processes.items() if old.get(each, rank) != rank)
    ranges = []
    # Neighbours that moved by the same amount are named together.
    for _, group in groupby(enumerate(moves), lambda each: (each[1][0] - each[0], each[1][1] - each[0])):
        (first, new_first), *rest = (move for _, move in group)
        if rest:
            ranges.append(f"ranks {first} to {rest[-1][0]} became {new_first} to {rest[-1][1]}")
        else:
            ranges.append(f"rank {first} became rank {new_first}")
    more = ", and so on" if ranges[_SHOWN_RANGES:] else ""
    return f"The ranks were renumbered: {', '.join(ranges[:_SHOWN_RANGES])}{more}." if ranges else ""


def _change(change: Record, began: float) -> str:
    what = _movers(change["left"]) + _movers([each | {"why": "joined"} for each in change["joined"]])
    # The record counts the steps that had been made, and steps are numbered from 0.
    step = f"After step {change['step'] - 1:,}" if change["step"] > 0 else "Before the first step"
    when = f", {max(change['time'] - began, 0):,.0f} s in" if began else ""
    outcome = "The attempt ended there."
    if change["seconds"] is not None:
        outcome = f"That cost {ms(1000 * change['seconds'])}, and {count(change['ranks'], 'rank')} went on."
    return f"{step}{when}: {'; '.join(what) or 'the ranks connected anew'}. {outcome}"


def _movers(movers: list[Record]) -> list[str]:
    ranks: dict[tuple[str, str], list[int]] = {}
    for each in movers:
        ranks.setdefault((each["host"], each["why"]), []).append(each["rank"])
    return [
        printable(f"{name_ranks(some)} on {host} {why.replace('was ', 'were ', len(some) > 1)}", 300)
        for (host, why), some in ranks.items()
    ]
