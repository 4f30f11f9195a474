"""What is wrong with a job, in order of weight."""

from collections.abc import Iterator
from dataclasses import dataclass

from gradhooks.report.analysis import Analysis
from gradhooks.report.run import Record, Run

LARGE = 0.10
"""Of the time. Half as much is large if a rank is to blame, or if an exact change would save it."""
LARGE_IN_ALL = 0.20
_LEAST_INPUT_MS = 1.0  # any loop spends about this between steps


@dataclass(frozen=True)
class NonFinite:
    """The first step in which some rank's own gradient was not finite."""

    step: int
    rank: int
    ranks: list[int]  # all that had one in that step
    parameter: str  # the first on `rank`
    wrapper: int
    attempt: int


def first_nonfinite(run: Run, attempts: range | list[int]) -> NonFinite | None:
    """Of several wrappers, the one where it began on fewest ranks: the others will have got it from there."""
    found = []
    for number in attempts:
        for wrapper in run.attempts[number].wrappers.values():
            if records := wrapper.nonfinite:
                first = min(records, key=lambda record: min(record["ranks"]))
                ranks = sorted({rank for record in records for rank in record["ranks"]})
                found.append(
                    NonFinite(first["step"], ranks[0], ranks, first["parameter"], wrapper.number, number)
                )
    return min(found, key=lambda each: (each.attempt, len(each.ranks), each.step), default=None)


def losses(analysis: Analysis) -> dict[str, float]:
    """By cause, the share of the steps' time. A little time between steps is part of any job, and no loss."""
    account = analysis.account
    lost = {cause: account.share(cause) for cause in ("input", "communication", "late_rank", "pauses")}
    in_loader = account.blame["input"].doing == "data_loader"
    if not in_loader and (lost["input"] < LARGE or account.mean_ms["input"] < _LEAST_INPUT_MS):
        del lost["input"]
    if not analysis.stragglers:
        lost["uneven"] = lost.pop("late_rank")
    return lost


def large_losses(analysis: Analysis, curable: bool = False) -> dict[str, float]:
    """The largest comes first. `curable`: an exact change is predicted to cut communication."""
    lost = dict(sorted(losses(analysis).items(), key=lambda item: -item[1]))
    halved = {"late_rank": True, "communication": curable}
    large = [cause for cause, share in lost.items() if share >= LARGE / (1 + halved.get(cause, False))]
    if not large and sum(lost.values()) < LARGE_IN_ALL:
        return {}
    least = min(lost[cause] for cause in large or list(lost)[:1])
    return {cause: share for cause, share in lost.items() if share >= least}


def faults(analysis: Analysis) -> Iterator[Record]:
    """Errors, and warnings about a rank after which no step was made: the job is stuck, or died so."""
    attempt = analysis.attempt
    for event in sorted(attempt.events.values(), key=lambda e: (e["level"] != "error", e["time"])):
        time = event["time"] + attempt.starts[min(event["said"])]["clock_offset"]
        if event["level"] == "error" or (event["ranks"] and time > analysis.account.ended + 1):
            yield event
