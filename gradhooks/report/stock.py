"""A watched DDP's buckets. They cannot be timed from outside, so their times are worked out.

The profile says when each bucket is ready, and the steps say how long the wait after backward is. The last
bucket is ready only as backward ends, so a slower link always means a longer wait. One rate therefore fits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradhooks.report.buckets import Bucket, Wire, shared_time
from gradhooks.report.network import USUAL_LATENCY_MS
from gradhooks.report.run import Table, Wrapper

# DDP copies each mean from its bucket into `.grad`. These are the times of a fast core and a fast GPU.
_COPY_MS_PER_BYTE = {"cpu": 0.15e-6, "cuda": 1e-9}


class _Planned(NamedTuple):
    names: list[str]
    nbytes: int
    last: str  # the parameter that is ready last
    ready_share: float  # how far into backward that is


class StockDDP:
    def __init__(self, wrapper: Wrapper, buckets: Sequence[_Planned]) -> None:
        device = "cuda" if wrapper.model["device"].startswith("cuda") else "cpu"
        self._buckets, self._latency_ms = buckets, USUAL_LATENCY_MS[device]
        self._sizes = np.array([max(each.nbytes, 1) for each in buckets], dtype=float)
        self._copy_ms = self._sizes * _COPY_MS_PER_BYTE[device] * (wrapper.model.get("copies_back") is True)

    @classmethod
    def of(cls, wrapper: Wrapper) -> "StockDDP | None":
        """None unless this is a watched DDP that has been profiled."""
        plan, profile = wrapper.plans.get(0), wrapper.profile
        if wrapper.watched != "ddp" or not plan or not profile:
            return None
        whole_ms = max(profile["backward_ms"], 0.001)
        shares = {each["name"]: (each.get("ready") or whole_ms) / whole_ms for each in profile["parameters"]}
        buckets = []
        for bucket in (each for each in plan["buckets"] if each["parameters"]):
            last = max(bucket["parameters"], key=lambda name: shares.get(name, 1.0))
            ready = float(np.clip(shares.get(last, 1.0), 0, 1))
            buckets.append(_Planned(bucket["parameters"], bucket["bytes"], last, ready))
        return cls(wrapper, buckets) if buckets else None

    def wire(self, table: Table) -> Wire:
        """A typical step of the rank that waits least. Its `tail_ms` is what the copies add."""
        backward_ms, waited_ms = _last_rank(table)
        ms_per_byte = self._fit(backward_ms, waited_ms)
        started, finished = self._transfers(backward_ms, ms_per_byte)
        exposed = shared_time(np.maximum(started, backward_ms), np.maximum(finished, backward_ms))
        times = np.stack([self._ready(backward_ms), started, finished, finished - started, exposed], axis=1)
        buckets = [
            Bucket(index, each.nbytes, each.names, None, each.last, *row)
            for index, (each, row) in enumerate(zip(self._buckets, times.tolist(), strict=True))
        ]
        return Wire(buckets, backward_ms, max(waited_ms - float(exposed.sum()), 0.0))

    def hidden_delay_ms(self, table: Table, prompt: np.ndarray) -> float:
        """How much of a rank's slower backward costs nothing, because the link is busy anyway."""
        late_ms, waited_ms = _last_rank(table)
        prompt_ms = float(np.median((table["backward_end"] - table["backward_start"])[:, prompt]))
        without = self._wait(min(prompt_ms, late_ms), self._fit(late_ms, waited_ms))
        return max(without - waited_ms, 0.0)

    def _ready(self, backward_ms: float) -> np.ndarray:
        return np.array([each.ready_share for each in self._buckets]) * backward_ms

    def _transfers(self, backward_ms: float, ms_per_byte: float) -> tuple[np.ndarray, np.ndarray]:
        """When each bucket starts and finishes, if the link takes them one at a time."""
        lengths = self._latency_ms + self._sizes * ms_per_byte
        finished = _in_turn(self._ready(backward_ms), lengths)
        return finished - lengths, finished

    def _wait(self, backward_ms: float, ms_per_byte: float) -> float:
        finished = self._transfers(backward_ms, ms_per_byte)[1]
        return float(_in_turn(np.maximum(finished, backward_ms), self._copy_ms)[-1]) - backward_ms

    def _fit(self, backward_ms: float, waited_ms: float) -> float:
        low, high = 0.0, (backward_ms + waited_ms) / self._sizes.sum()
        for _ in range(40):
            middle = (low + high) / 2
            low, high = (middle, high) if self._wait(backward_ms, middle) < waited_ms else (low, middle)
        return high


def _in_turn(earliest: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """When each job of a queue ends."""
    done = lengths.cumsum()
    return done + np.maximum.accumulate(earliest - (done - lengths))


def _last_rank(table: Table) -> tuple[float, float]:
    """The medians of backward's own work and of the wait after it, on the rank that waits least."""
    cells = np.arange(len(table)), table["exposed_ms"].argmin(axis=1)
    backward = (table["backward_end"] - table["backward_start"])[cells]
    return max(float(np.median(backward)), 0.001), max(float(np.median(table["exposed_ms"][cells])), 0.0)
