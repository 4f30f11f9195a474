"""Who left an elastic job and who joined it, when, and the time that it cost."""

from gradhooks.errors import name_ranks
from gradhooks.report.run import Record, Run
from gradhooks.report.text import count, ms, printable

SHOWN_CHANGES = 12


def describe(run: Run) -> list[str]:
    """The latest changes, a sentence for each."""
    began = run.attempts[0].began if run.attempts else 0.0
    earlier, shown = run.changes[:-SHOWN_CHANGES], run.changes[-SHOWN_CHANGES:]
    found = [_change(change, began) for change in shown]
    if earlier:
        cost = ms(1000 * sum(change["seconds"] or 0 for change in earlier))
        found.insert(0, f"{count(len(earlier), 'earlier change')} cost {cost}. `--json` lists them all.")
    return found


def _change(change: Record, began: float) -> str:
    what = _movers(change["left"]) + _movers([each | {"why": "joined"} for each in change["joined"]])
    when = f", {max(change['time'] - began, 0):,.0f} s in" if began else ""
    outcome = "The attempt ended there."
    if change["seconds"] is not None:
        outcome = f"That cost {ms(1000 * change['seconds'])}, and {count(change['ranks'], 'rank')} went on."
    return f"After step {change['step']:,}{when}: {'; '.join(what) or 'the ranks connected anew'}. {outcome}"


def _movers(movers: list[Record]) -> list[str]:
    ranks: dict[tuple[str, str], list[int]] = {}
    for each in movers:
        ranks.setdefault((each["host"], each["why"]), []).append(each["rank"])
    return [
        printable(f"{name_ranks(some)} on {host} {why.replace('was ', 'were ', len(some) > 1)}", 300)
        for (host, why), some in ranks.items()
    ]
