"""Find a loop that accumulates gradients without `no_sync`, and so reduces every micro-batch."""

from statistics import median

from gradhooks.telemetry.records import StepRecord

_STEPS = 4  # in a row


class UnneededSync:
    def __init__(self) -> None:
        self._steps: list[StepRecord] | None = []  # None once it has been found

    def see(self, record: StepRecord) -> str | None:
        """Returns the message, once."""
        if self._steps is None:
            return None
        steps = self._steps = [*self._steps, record] if "extra_reductions" in record else []
        if len(steps) < _STEPS:
            return None
        self._steps = None
        cost_ms = median(each.get("reduction_ms", [0.0] * 3)[1] for each in steps)
        share = cost_ms / max(median(each["end"] for each in steps), 0.001)
        return (
            f"each step reduces its gradients {record['extra_reductions'] + 1} times, because the loop "
            f"accumulates without no_sync. That costs {cost_ms:,.1f} ms, or {share:.0%} of a step. Run the "
            "forward and backward of all but the last micro-batch inside `with model.no_sync():`."
        )
