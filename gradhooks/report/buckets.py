"""What each bucket costs, and how fast the link is.

Both come from the rank that waited least in each step. Its peers were there before it, so its buckets
spent their time on the wire and not in waiting for somebody.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from gradhooks.plan import COMPACT_DTYPES
from gradhooks.report.run import Record, Run, Table
from gradhooks.strategies.cost import Link

SAMPLED_STEPS = 100
SAMPLED_TIMINGS = 200_000


@dataclass(frozen=True)
class Bucket:
    """Medians over steps. Moments are ms after backward began."""

    index: int
    bytes: int
    parameters: list[str]
    split: str | None
    last: str  # the parameter that most often came last
    ready_ms: float
    started_ms: float
    finished_ms: float
    wire_ms: float  # its share of the link's busy time
    exposed_ms: float  # the part of that after backward's own work
    compact: str | None = None


@dataclass(frozen=True)
class Wire:
    buckets: list[Bucket]
    backward_ms: float
    tail_ms: float  # from the last bucket's end to the step's: the ranks' final round, and `extra_bytes`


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


def measure(run: Run, table: Table, plan: Record | None) -> Wire | None:
    """None if no step has bucket timings."""
    samples = _samples(run, table, len(plan["buckets"]) if plan else 1)
    if not samples:
        return None
    medians = np.median([_step_costs(timings, *moments) for timings, moments in samples], axis=0)
    planned = plan["buckets"] if plan else []
    buckets = []
    for position, timing in enumerate(samples[-1][0]):
        last = Counter(timings[position]["last"] for timings, _ in samples).most_common(1)[0][0]
        index = timing["index"]
        known: Record = planned[index] if 0 <= index < len(planned) else {"parameters": [last]}
        split = known.get("split") if known.get("split") in ("tied", "rows") else None
        identity = index, int(timing["bytes"]), known["parameters"], split, last
        ready, started, finished, wire, exposed = medians[:, position].tolist()
        buckets.append(
            Bucket(*identity, ready, started, finished, wire, exposed, compact_dtype(known, "compact"))
        )
    tails = [end - max(done, *(t["finished"] for t in timings)) for timings, (_, done, end) in samples]
    backward = [done - began for _, (began, done, _) in samples]
    return Wire(buckets, float(np.median(backward)), max(float(np.median(tails)), 0.0))


def compact_dtype(record: Record, key: str) -> str | None:
    """Of a planned bucket, or of a profiled parameter."""
    return record[key] if record.get(key) in COMPACT_DTYPES else None


def _samples(run: Run, table: Table, buckets: int) -> list[tuple[list[Record], list[float]]]:
    """Bucket timings, with backward's start and end and the step's end, of steps spread over the run."""
    columns = table["exposed_ms"].argmin(axis=1)
    rows = np.flatnonzero(table["has_buckets"][np.arange(len(table)), columns])
    most = min(SAMPLED_STEPS, 1 + SAMPLED_TIMINGS // max(buckets, 1))
    samples = []
    for row in rows[:: 1 + len(rows) // most]:
        moments = [
            float(table[name][row, columns[row]]) for name in ("backward_start", "backward_end", "end")
        ]
        if timings := run.buckets(table, row, columns[row]):
            samples.append((timings, moments))
    usual = Counter(len(timings) for timings, _ in samples).most_common(1)
    return [sample for sample in samples if len(sample[0]) == usual[0][0]]


def _step_costs(timings: list[Record], began: float, done: float, _: float) -> np.ndarray:
    ready, started, finished = (
        np.array([t[key] for t in timings]) for key in ("ready", "started", "finished")
    )
    finished = np.maximum(started, finished)
    wire = shared_time(started, finished)
    exposed = shared_time(np.maximum(started, done), np.maximum(finished, done))
    return np.array([ready - began, started - began, finished - began, wire, exposed])


def shared_time(started: np.ndarray, finished: np.ndarray) -> np.ndarray:
    """Each interval's length, where a moment that several share is divided among them."""
    edges = np.unique(np.concatenate([started, finished]))
    active = np.searchsorted(np.sort(started), edges, "right") - np.searchsorted(
        np.sort(finished), edges, "right"
    )
    earned = np.concatenate([[0.0], np.cumsum(np.diff(edges) / np.maximum(active[:-1], 1))])
    return earned[np.searchsorted(edges, finished)] - earned[np.searchsorted(edges, started)]


def find_culprit(wire: Wire, profile: Record | None) -> Culprit | None:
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


def fit_link(sizes: list[float], times: list[float], usual_latency_ms: float) -> Link:
    """A latency and a rate under which these buckets take, in all, as long as they did.

    Buckets of much the same size cannot tell the two apart; the latency is then a usual one.
    """
    x, y = np.array(sizes, dtype=float), np.array(times)
    small = x <= x.max() / 8
    if x.max() < 64 << 10:
        latency = 0.9 * float(y.mean())
    elif small.any():
        slope = max((y[~small].mean() - np.median(y[small])) / (x[~small].mean() - np.median(x[small])), 0)
        latency = float(np.median(y[small] - slope * x[small]))
    else:
        latency = min(usual_latency_ms, 0.5 * float(y.mean()))
    latency = min(max(latency, 0.0), 0.9 * float(y.mean()))
    return Link(latency, float((y.sum() - latency * len(y)) / max(x.sum(), 1)))
