"""Which steps go to disk. The rule reads a step's number and length, on which the ranks all but agree."""

from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

from gradhooks.telemetry.records import StepRecord
from gradhooks.telemetry.stats import SAMPLED, exposed_ms

EVERY_STEP_UNTIL = 2000
STRIDE = 47  # a prime, so that it does not fall in with work that a loop does every 10 or 100 steps
EVERY_BUCKET_UNTIL = 32
BUCKETS_PER_LINE = 64  # on average, while every step is written
BUCKETS_PER_SAMPLE = 16  # and after that
SLOW = 1.5  # times the usual step
_SLOWER = 1.2  # times the last slow step that was written within this stride


def keeps_buckets(step: int, buckets: int) -> bool:
    """A plan of many buckets has their timings written on fewer steps."""
    if step < EVERY_BUCKET_UNTIL:
        return True
    if step < EVERY_STEP_UNTIL:
        return step % (1 + buckets // BUCKETS_PER_LINE) == 0
    return step // STRIDE % (1 + buckets // BUCKETS_PER_SAMPLE) == 0


class Sampler:
    """Passes one wrapper's chosen steps on, each with a summary of those left out before it."""

    def __init__(self, write: Callable[[StepRecord], None]) -> None:
        self._write = write
        self._held: StepRecord | None = None
        self._steps = 0
        self._step_ms = self._exposed_ms = self._max_step_ms = 0.0
        self._releases = self._slow_steps = 0
        self._lengths: list[float] = []  # of the steps in this stride
        self._strides: dict[str, int] = {}  # in which each figure was last sampled
        self._bar = float("inf")  # a longer step is written

    def add(self, record: StepRecord) -> None:
        held, self._held = self._held, None
        if held is not None and held["step"] < record["step"]:  # or else this record replaces it
            self._steps += 1
            self._step_ms += held["end"]
            self._exposed_ms += exposed_ms(held)
            self._max_step_ms = max(self._max_step_ms, held["end"])
        step, length = record["step"], record["end"]
        self._lengths.append(length)
        if step % STRIDE == 0:
            # If slow steps come more often than one to a stride, the bar rises, which bounds the file.
            too_many = max(self._slow_steps - step // STRIDE, 0)
            self._bar, self._lengths = SLOW * median(self._lengths) * 2 ** (too_many / 100), []
        if step < EVERY_STEP_UNTIL or step % STRIDE == 0:
            self._pass_on(record, keeps_buckets(step, len(record["buckets"])))
        elif length > self._bar:
            self._bar, self._slow_steps = _SLOWER * length, self._slow_steps + 1
            self._pass_on(record, with_buckets=False)
        else:
            self._held = record

    def wants_figures(self, record: Mapping[str, Any]) -> bool:
        """A long run keeps one sample of each figure in each stride. It also keeps those that are notable."""
        figure, step = next(key for key in SAMPLED if key in record), record["step"]
        is_new_stride = step // STRIDE != self._strides.get(figure)
        self._strides[figure] = step // STRIDE
        return step < EVERY_STEP_UNTIL or is_new_stride or "layers" in record or "is_notable" in record

    def release(self) -> None:
        """Write the newest step though the rule would not, so that the file says how far the job came."""
        held = self._held
        # Rationed, or a loop that flushes at each step would escape the size bound.
        if held is not None and self._releases < held["step"] // 1000 + 16:
            self._held = None
            self._releases += 1
            self._pass_on(held, with_buckets=False)

    def _pass_on(self, record: StepRecord, with_buckets: bool) -> None:
        record = record.copy()
        if not with_buckets:
            record["buckets"] = []
        if steps := self._steps:
            record["skipped"] = {
                "steps": steps,
                "step_ms": round(self._step_ms / steps, 3),
                "exposed_ms": round(self._exposed_ms / steps, 3),
                "max_step_ms": round(self._max_step_ms, 3),
            }
            self._steps = 0
            self._step_ms = self._exposed_ms = self._max_step_ms = 0.0
        self._write(record)
