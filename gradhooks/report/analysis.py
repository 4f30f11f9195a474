"""One wrapper's steps in one attempt, boiled down to the figures that the verdict rests on."""

from dataclasses import dataclass

import numpy as np

from gradhooks.report import buckets
from gradhooks.report.buckets import Bucket, Wire
from gradhooks.report.lateness import FEWEST_STEPS, Straggler, find_straggler
from gradhooks.report.run import Attempt, Record, Run, Table, Wrapper
from gradhooks.telemetry.sampling import EVERY_STEP_UNTIL, STRIDE

WARM_UP_STEPS = 20


@dataclass(frozen=True)
class Culprit:
    """The bucket behind most of the exposed time on the wire."""

    bucket: int
    bytes: int
    exposed_ms: float
    parameter: str
    parameter_bytes: int | None  # set if it is named for its size, and not for coming last
    embedding: str | None  # "tied" or "plain", if the parameter is a large embedding
    ready_share: float  # how far into backward the bucket was ready
    held_back: int  # buckets that were ready before it, and had to wait their turn


@dataclass(frozen=True)
class Analysis:
    """Times are medians over the steady steps, of the median rank."""

    attempt: Attempt
    wrapper: Wrapper
    model: Record  # the wrapper's device, transport and config during the steady steps
    plan: Record | None
    settled: Table  # the complete steps after warm-up
    steady: Table  # those of them under the most used plan
    step_ms: float
    exposed_ms: float
    wire_ms: float  # the part of `exposed_ms` that even the last rank to arrive waits
    contention_ms: float  # the part that the reduction's work takes from backward, on CPU ranks
    phases_ms: dict[str, float]
    extra_bytes: float
    straggler: Straggler | None
    wire: Wire | None
    culprit: Culprit | None

    @property
    def late_ms(self) -> float:
        return max(self.exposed_ms - self.wire_ms - self.contention_ms, 0.0)

    @property
    def exposed_share(self) -> float:
        return self.exposed_ms / self.step_ms

    @property
    def floor_ms(self) -> float:
        """The step with free communication and nobody late."""
        return max(self.step_ms - self.exposed_ms, self.step_ms / 1000)

    @property
    def buckets(self) -> list[Bucket]:
        return self.wire.buckets if self.wire else []


def analyse(run: Run, attempt: Attempt, wrapper: Wrapper) -> Analysis:
    settled = _after_warm_up(wrapper.table.complete())
    number = _most_used_plan(settled)
    chosen = settled["plan"][:, 0].astype(int) == number
    steady = settled if chosen.all() else settled.rows(chosen)
    plan = wrapper.plans.get(number)
    model = plan["of"] if plan and plan["of"]["config"] else wrapper.model
    wire = buckets.measure(run, steady, plan)
    exposed_ms = max(typical(steady.exposed), 0.0)
    wire_ms = float(np.clip(np.median(steady.waited.min(axis=1)), 0, exposed_ms))
    phases_ms = {phase: typical(times) for phase, times in steady.phases.items()}
    return Analysis(
        attempt=attempt,
        wrapper=wrapper,
        model=model,
        plan=plan,
        settled=settled,
        steady=steady,
        step_ms=max(typical(steady["end"]), 0.001),
        exposed_ms=exposed_ms,
        wire_ms=wire_ms,
        contention_ms=float(np.clip(typical(steady["contention_ms"]), 0, exposed_ms - wire_ms)),
        phases_ms=phases_ms,
        extra_bytes=typical(steady["extra_bytes"]),
        straggler=find_straggler(settled, model["device"]),
        wire=wire,
        culprit=_culprit(wire, wrapper.profile) if wire else None,
    )


def typical(times: np.ndarray) -> float:
    return float(np.median(np.median(times, axis=1)))


def _after_warm_up(table: Table) -> Table:
    chosen = np.arange(len(table)) >= min(WARM_UP_STEPS, (len(table) + 1) // 3)
    # A long run is sampled. Sample its start alike, or that would outweigh all the rest.
    sampled = chosen & (table.steps % STRIDE == 0)
    long = table.steps[-1] >= 1.5 * EVERY_STEP_UNTIL and sampled.sum() >= 30
    return table.rows(sampled if long else chosen)


def _most_used_plan(table: Table) -> int:
    """Of equals, the later. The plans that `auto` tries during warm-up count only in a very short run."""
    used = table["plan"][:, 0]
    after = used[table.steps >= WARM_UP_STEPS]
    plans, counts = np.unique(after if len(after) >= FEWEST_STEPS else used, return_counts=True)
    return int(plans[::-1][counts[::-1].argmax()])


def _culprit(wire: Wire, profile: Record | None) -> Culprit | None:
    bucket = max(wire.buckets, key=lambda b: b.exposed_ms)
    if bucket.exposed_ms <= 0:
        return None
    blocker, held = _blocker(wire)
    bucket = blocker if held else bucket
    members = set(bucket.parameters)
    known = [p for p in (profile["parameters"] if profile else ()) if p["name"] in members]
    largest = max(known, key=lambda p: p["bytes"], default=None)
    by_size = largest is not None and not held and largest["bytes"] * 2 > bucket.bytes
    named = largest if by_size else next((p for p in known if p["name"] == bucket.last), None)
    return Culprit(
        bucket=bucket.index,
        bytes=bucket.bytes,
        exposed_ms=bucket.exposed_ms + sum(b.exposed_ms for b in held),
        parameter=named["name"] if named else bucket.last,
        parameter_bytes=named["bytes"] if named and by_size else None,
        embedding=_embedding(named) if named else None,
        ready_share=min(max(bucket.ready_ms / max(wire.backward_ms, 0.001), 0.0), 1.0),
        held_back=len(held),
    )


def _blocker(wire: Wire) -> tuple[Bucket, list[Bucket]]:
    """The bucket that is ready last, and those it holds back, if they make most of the exposed time."""
    last = max(wire.buckets, key=lambda b: b.ready_ms)
    well_before = last.ready_ms - 0.1 * wire.backward_ms
    held = [b for b in wire.buckets if b.index > last.index and b.ready_ms < well_before]
    matters = 2 * sum(b.exposed_ms for b in held) > sum(b.exposed_ms for b in wire.buckets)
    return last, held if matters else []


def _embedding(parameter: Record) -> str | None:
    if parameter.get("embedding") in ("tied", "plain"):
        return parameter["embedding"]
    if parameter.get("dense_ready") is not None:
        return "tied"
    return None if parameter.get("row_bytes") is None else "plain"
