"""Which of a job's losses are large enough to be a cause, in order of weight."""

from gradhooks.report.analysis import Analysis

LARGE = 0.10
"""Of the time. Half as much is large if a rank is to blame, or if an exact change would save it."""
LARGE_IN_ALL = 0.20
_LEAST_INPUT_MS = 1.0  # any loop spends about this between steps


def losses(analysis: Analysis) -> dict[str, float]:
    """By cause, the share of the steps' time. Evaluation is no loss, nor is a little time between steps."""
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
