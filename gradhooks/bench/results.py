"""Turns the ranks' measurements into the benchmark's JSON: medians, spread, ratios and the weight check."""

import statistics
from collections.abc import Sequence
from typing import Any

from gradhooks.bench.spec import Contender

GRADIENT_TOLERANCE = 0.01
# Training magnifies rounding: with three ranks, DDP's own bucket sizes end some percent apart on ResNet-18.
# A contender that does not reduce ends near 1.
WEIGHT_TOLERANCE = 0.25


def summarize(workload: str, contenders: Sequence[Contender], measured: dict[str, Any]) -> dict[str, Any]:
    """One workload's entry. `measured` is the timing job's result, with any memory figures merged in."""
    rows = [_row(contender, row) for contender, row in zip(contenders, measured["contenders"], strict=True)]
    exact_ddp = [row for row in rows if row["kind"] == "ddp" and not row["lossy"]]
    rivals = {
        "ddp": [row for row in rows if row["name"] == "ddp"],
        "best_ddp": exact_ddp,
        "best_fp16": [row for row in rows if row["kind"] == "ddp" and row["lossy"]],
        **{kind: [row for row in rows if row["kind"] == kind] for kind in ("zero", "fsdp2", "floor")},
    }
    best = {label: min(group, key=lambda row: row["median_ms"]) for label, group in rivals.items() if group}
    tolerance = max([WEIGHT_TOLERANCE, *(2 * row["weight_gap"] for row in exact_ddp)])
    for row in rows:
        row["speedup"] = {label: rival["median_ms"] / row["median_ms"] for label, rival in best.items()}
        row["over_floor_ms"] = row["median_ms"] - best["floor"]["median_ms"] if "floor" in best else None
        row["weights_match"] = None
        if row["kind"] == "gradhooks" and not row["lossy"] and exact_ddp:
            row["weights_match"] = (
                row["gradient_gap"] <= GRADIENT_TOLERANCE and row["weight_gap"] <= tolerance
            )
    return {
        "workload": workload,
        "parameters": measured["parameters"],
        "bytes": measured["bytes"],
        "batch": measured["batch"],
        "best": {label: row["name"] for label, row in best.items()},
        "contenders": rows,
    }


def _row(contender: Contender, measured: dict[str, Any]) -> dict[str, Any]:
    times = measured["step_ms"]
    low, median, high = statistics.quantiles(times, n=4, method="inclusive") if times[1:] else times * 3
    return {
        "name": contender.name,
        "kind": contender.kind,
        "lossy": contender.lossy,
        "config": contender.config,
        "median_ms": median,
        "quartiles_ms": [low, high],
        "peak_bytes": None,
        "steady_peak_bytes": None,
        "reserved_bytes": None,
        "sent_bytes": None,
        **measured,
    }


def summarize_host_time(
    workload: str, ranks: int, contenders: Sequence[Contender], measured: dict[str, Any]
) -> dict[str, Any]:
    """One entry of the host-time table. A ratio is a contender's time over that of the quickest DDP."""
    rows = [_row(contender, row) for contender, row in zip(contenders, measured["contenders"], strict=True)]
    ddp = min((row["median_ms"] for row in rows if row["kind"] == "ddp"), default=None)
    for row in rows:
        row["over_ddp"] = ddp and row["median_ms"] / ddp
    return {"workload": workload, "ranks": ranks, "contenders": rows}


def summarize_cluster(
    workload: str, contenders: Sequence[Contender], measured: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """One entry of a cluster's table. A speed-up is the time of the quickest exact DDP over a contender's."""
    rows = list(map(_row, contenders, measured))
    ddp = min((row["median_ms"] for row in rows if row["kind"] == "ddp" and not row["lossy"]), default=None)
    for row in rows:
        row["speedup"] = {"best_ddp": ddp / row["median_ms"]} if ddp else {}
    return {"workload": workload, "contenders": rows}


def summarize_lengths(
    workload: str, contenders: Sequence[Contender], measured: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """One entry of --lengths. Steps differ in size, so ratios are of means, and so of the epoch's time."""
    rows = list(map(_row, contenders, measured))
    for row in rows:
        row["mean_ms"] = statistics.fmean(row["step_ms"])
        row["mean_slowest_tokens"] = statistics.fmean(row["slowest_tokens"])
    rivals: dict[str, float] = {}
    for contender, row in zip(contenders, rows, strict=True):
        if contender.kind == "ddp" and not contender.lossy:
            label = "grouped" if contender.groups_by_length else "best_ddp"
            rivals[label] = min(row["mean_ms"], rivals.get(label, row["mean_ms"]))
    for row in rows:
        row["speedup"] = {label: mean_ms / row["mean_ms"] for label, mean_ms in rivals.items()}
    return {"workload": workload, "contenders": rows}


def hook_costs(entries: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """What each contender adds to the floor's step at 1,000 and 10,000 parameters, if both were run."""
    by_name = {entry["workload"]: entry["contenders"] for entry in entries}
    costs = []
    for few, many in zip(by_name.get("hooks-1k", ()), by_name.get("hooks-10k", ()), strict=False):
        small, large = few["over_floor_ms"], many["over_floor_ms"]
        if few["kind"] != "floor" and small is not None:
            growth = large / small if small > 0 else None
            costs.append({"name": few["name"], "ms_at_1k": small, "ms_at_10k": large, "growth": growth})
    return costs


def wrong_weights(entries: Sequence[dict[str, Any]]) -> list[str]:
    return [
        f"{row['name']} on {entry['workload']}"
        for entry in entries
        for row in entry["contenders"]
        if row["weights_match"] is False
    ]
