"""Parses single lines of a rank's file, and refuses those that later code could trip over."""

import json
import struct
from operator import itemgetter
from typing import Any

from gradhooks.telemetry.places import Place
from gradhooks.telemetry.stats import SAMPLED

STEP_COLUMNS = (
    "step",
    "plan",
    "time",
    "forward_start",
    "forward_wait",
    "forward_end",
    "backward_start",
    "backward_end",
    "end",
    "exposed_ms",
    "extra_bytes",
)
PHASES = ("before_forward", "optimizer", "forward", "backward")
"""What a rank's own work is divided into."""
COLLECTIVES = ("collective_before", "collective_forward", "collective_backward")
GATHERS = ("gather_before", "gather_forward", "gather_backward")
REDUCTIONS = ("reduction_before", "reduction_forward", "reduction_backward")
COLUMNS = (
    *STEP_COLUMNS,
    *("contention_ms", "input_ms", "optimizer_ms", "gc_ms", "skipped_steps", "skipped_step_ms"),
    *("cut_off_bytes", "no_grad_ms", "extra_reductions"),
    *REDUCTIONS,
    *COLLECTIVES,
    *GATHERS,
    *(f"place_{phase}" for phase in PHASES),
    *("has_buckets", "has_sites", "offset"),
)

ROW_BYTES = 8 * len(COLUMNS)

_step_values = itemgetter(*STEP_COLUMNS)
_pack = struct.Struct(f"{len(COLUMNS)}d").pack
_NOTHING_SKIPPED = {"steps": 0, "step_ms": 0}

_NUMBER = (int, float)
_MAYBE_NUMBER = (int, float, type(None))
_TIMING = {"index": int, "last": str} | dict.fromkeys(
    ("bytes", "ready", "launched", "started", "finished"), _NUMBER
)
_PARAMETER = {"name": str, "bytes": int, "dtype": str} | dict.fromkeys(
    ("ready", "dense_ready", "row_bytes"), _MAYBE_NUMBER
)
_MOVER = {"rank": int, "host": str, "why": str}
_SHAPES: dict[str, dict[str, Any]] = {
    "start": {"run_id": str, "attempt": int, "world": int, "host": str}
    | {"time": _NUMBER, "clock_offset": _NUMBER},
    "model": {"model": int, "name": str, "device": str, "transport": str, "config": dict},
    "plan": {"model": int, "plan": int, "strategy": str, "buckets": [{"bytes": int, "parameters": [str]}]},
    "profile": {"model": int, "step": int, "backward_ms": _NUMBER, "parameters": [_PARAMETER]},
    "optimizer": {"model": int, "name": str, "weight_bytes": int, "state_bytes": int},
    "scatter": {"model": int, "step": int, "on": bool},
    "event": {"time": _NUMBER, "level": str, "message": str, "ranks": [int]},
    "nonfinite": {"model": int, "step": int, "ranks": [int], "parameter": str, "overflow": bool},
    "span": {"name": str, "time": _NUMBER, "duration_ms": _NUMBER},
    "figures": {"model": int, "step": int},
    "finding": {"model": int, "finding": str, "step": int, "ranks": [int], "message": str},
    "resumed": {"time": _NUMBER},
    "dropped": {"counts": dict},
    "change": {"time": _NUMBER, "seconds": _MAYBE_NUMBER, "step": int, "ranks": int}
    | {"left": [_MOVER], "joined": [_MOVER]},
    "step": {"model": int},
}

DAMAGED = (ValueError, KeyError, TypeError, struct.error, RecursionError, OverflowError)
"""What the functions here raise for a line that is torn or malformed."""


def parse(line: bytes) -> dict[str, Any]:
    """One record. A step's buckets are checked only by `bucket_timings`, since few are ever used."""
    record = json.loads(line)
    if not _fits(record, _SHAPES.get(record["kind"], {})):
        raise ValueError("a field is missing or of the wrong type")
    return record


def step_row(record: dict[str, Any], offset: int, places: dict[Place, int]) -> bytes:
    """A step as doubles, in the order of `COLUMNS`. `offset` is where its line begins.

    A place is given by its number in `places`, which gains the new ones. 0 is none.
    """
    skipped, seen = record.get("skipped", _NOTHING_SKIPPED), record.get("places", ())
    return _pack(
        *_step_values(record),
        record.get("contention_ms", 0),
        record.get("input_ms", record["forward_start"]),
        record.get("optimizer_ms", 0),
        record.get("gc_ms", 0),
        skipped["steps"],
        skipped["step_ms"],
        record.get("cut_off_bytes", 0),
        max(record.get("no_grad_ms", 0), 0),
        record.get("extra_reductions", 0),
        *record.get("reduction_ms", (0, 0, 0)),
        *record.get("collective_ms", (0, 0, 0)),
        *record.get("gather_ms", (0, 0, 0)),
        *(
            places.setdefault(Place(*map(str, seen[phase])), len(places) + 1) if phase in seen else 0
            for phase in PHASES
        ),
        bool(record["buckets"]),
        bool(record.get("sites")),
        offset,
    )


def sampled_figures(record: dict[str, Any]) -> dict[str, float]:
    """Those that are sound. A norm may be far larger than any time or size."""
    values = ((name, record.get(name)) for name in SAMPLED)
    return {name: float(v) for name, v in values if isinstance(v, int | float) and 0 <= v < 1e300}


def layer_shares(record: dict[str, Any]) -> dict[str, float]:
    shares = record.get("layers")
    items = shares.items() if isinstance(shares, dict) else ()
    return {name: share for name, share in items if isinstance(share, int | float) and 0 <= share <= 1}


def rows_before(rows: bytearray, step: int) -> bytearray:
    """These `step_row`s, without the latest ones whose step is not before this one."""
    while rows and struct.unpack_from("d", rows, len(rows) - ROW_BYTES)[0] >= step:
        rows = rows[:-ROW_BYTES]
    return rows


def bucket_timings(line: bytes) -> list[dict[str, Any]]:
    """The buckets of a step's line, in the plan's order; none if they are damaged."""
    try:
        timings = json.loads(line)["buckets"]
        return sorted(timings, key=itemgetter("index")) if _fits(timings, [_TIMING]) else []
    except DAMAGED:
        return []


def call_sites(line: bytes) -> dict[str, list[float]]:
    """The calls and the ms at each call site in a step's line. Damaged entries are left out."""
    try:
        sites = json.loads(line)["sites"]
    except DAMAGED:
        return {}
    return {
        site: cost
        for site, cost in (sites.items() if isinstance(sites, dict) else ())
        if _fits(cost, [_NUMBER]) and len(cost) == 2 and min(cost) >= 0
    }


def count_in(record: dict[str, Any], key: str) -> int | None:
    """An optional field that counts something, or None if it is absent or damaged."""
    value = record.get(key)
    return value if type(value) is int and 0 <= value < 1e15 else None


def _fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(_fits(value.get(key), part) for key, part in shape.items())
    if isinstance(shape, list):
        return isinstance(value, list) and all(_fits(item, shape[0]) for item in value)
    return isinstance(value, shape) and (not isinstance(value, _NUMBER) or abs(value) < 1e15)
