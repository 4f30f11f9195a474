"""Join the records of a step's backward passes into one record for the step."""

import sys
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, cast

from gradhooks.telemetry.places import call_site
from gradhooks.telemetry.records import StepRecord

_MOST_SITES = 4
_WAITS = "collective_ms", "gather_ms", "reduction_ms"
_SUMS = "forward_wait", "input_ms", "optimizer_ms", "no_grad_ms", "gc_ms"
_MOMENTS = "forward_end", "backward_start", "backward_end", "end"


def costliest_sites(calls: Iterable[tuple[str, float, float]]) -> dict[str, list[float]]:
    """Add up the calls and the ms of each site, and keep the few that took longest."""
    totals: dict[str, list[float]] = {}
    for site, count, ms in calls:
        earlier = totals.get(site, (0, 0.0))
        totals[site] = [earlier[0] + count, round(earlier[1] + ms, 3)]
    return dict(sorted(totals.items(), key=lambda item: -item[1][1])[:_MOST_SITES])


def fold(earlier: StepRecord, later: StepRecord, is_repeat: bool) -> StepRecord:
    """One record for two passes of a step. The earlier pass counts as part of the step's forward.

    `is_repeat` says that the earlier pass was reduced, and that the later one comes from the same line. If no
    optimizer has stepped between them, the earlier one could have run under `no_sync`.
    """
    first, second = cast(dict[str, Any], earlier), cast(dict[str, Any], later)
    shift = earlier["end"]
    both = second | {name: second[name] + shift for name in _MOMENTS}
    both |= {name: first[name] + second.get(name, 0.0) for name in _SUMS if name in first}
    both |= {name: first[name] for name in ("time", "forward_start")} | {"passes": first.get("passes", 1) + 1}
    if needless := first.get("extra_reductions", 0) + (is_repeat and not second["optimizer_ms"]):
        both["extra_reductions"] = needless
    both |= {"recount": True} if "recount" in first else {}
    for name in _WAITS:
        one, other = (each.get(name, (0.0, 0.0, 0.0)) for each in (first, second))
        reduced = first["exposed_ms"] + first.get("contention_ms", 0.0) if name == "reduction_ms" else 0.0
        waits = [one[0] + other[0], one[1] + one[2] + reduced + other[1], other[2]]
        both |= {name: [round(ms, 3) for ms in waits]} if any(waits) else {}
    both["buckets"] = [
        each | {moment: each[moment] + shift for moment in ("ready", "launched", "started", "finished")}
        for each in second["buckets"]
    ]
    if places := first.get("places"):
        both["places"] = second.get("places", {}) | places
    if sites := [(site, *cost) for each in (first, second) for site, cost in each.get("sites", {}).items()]:
        both["sites"] = costliest_sites(sites)
    return cast(StepRecord, both)


class StepAssembler:
    """Turns the records of passes, which a device gives late, into one record for each step."""

    def __init__(self, emit: Callable[[StepRecord], None]) -> None:
        self._emit = emit
        self._expected: deque[tuple[bool, bool]] = deque()  # whether each pass begins a step, and is a repeat
        self._forward_site: str | None = None  # of the first forward since the latest pass
        self._reduced_at: str | None = None  # the same for the latest pass, if that was reduced
        self._step: StepRecord | None = None  # the latest step's passes so far
        self.is_holding = False  # that record has not been emitted

    def forward_began(self) -> None:
        self._forward_site = self._forward_site or call_site(sys._getframe(1))

    def expect(self, begins_step: bool, reduces: bool) -> None:
        """A pass has ended. Two from different lines, as for real and fake samples, are no micro-batches."""
        site, self._forward_site = self._forward_site, None
        self._expected.append((begins_step, site is not None and site == self._reduced_at))
        self._reduced_at = site if reduces else None

    def add(self, record: StepRecord) -> None:
        """Of the oldest pass that is expected. While the loop accumulates, a step waits for its last pass."""
        earlier, (begins_step, is_repeat) = self._step, self._expected.popleft()
        if earlier is not None and not begins_step:
            self._step, self.is_holding = fold(earlier, record, is_repeat), True
            return
        self.release()
        if earlier is not None and earlier["step"] >= record["step"]:
            record["recount"] = True
        self._step, self.is_holding = record, True
        if earlier is None or "passes" not in earlier:
            self.release()

    def step_ended(self) -> None:
        """No pass will be added to the latest step, apart from those that are expected already."""
        if not self._expected:
            self.release()

    def release(self) -> None:
        if self.is_holding and self._step is not None:
            self.is_holding = False
            self._emit(self._step)
