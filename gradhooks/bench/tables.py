"""Prints the benchmark's results."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from gradhooks.bench.clusters import CLUSTERS

_RIVALS = {
    "ddp": "default DDP",
    "best_ddp": "the best DDP",
    "best_fp16": "DDP's fp16 hook",
    "zero": "ZeroRedundancyOptimizer",
    "fsdp2": "FSDP2",
    "floor": "the floor",
}


def print_setting(console: Console, setting: dict[str, Any]) -> None:
    hardware = setting["gpu"] or f"{setting['cores']} cores of {setting['cpu']}"
    link = f"a {setting['link_bits_per_s'] / 1e6:g} Mbit/s link" if setting["link_bits_per_s"] else "one host"
    remarks = ", compiled" if setting["compile"] else ""
    remarks += ", AdamW" if setting["optimizer"] == "adamw" else ""
    remarks += f", {setting['autocast']} autocast" if setting["autocast"] else ""
    if cluster := CLUSTERS.get(setting["cluster"]):
        link, hardware = (
            f"the cluster {setting['cluster']}",
            f"a timed model of {cluster.about}, and not a GPU",
        )
    ranks = "1 rank" if setting["ranks"] == 1 else f"{setting['ranks']} ranks"
    console.print(f"{ranks} on {link}; {hardware}; torch {setting['torch']}{remarks}")


def print_workload(console: Console, entry: dict[str, Any], plans: bool) -> None:
    rows = entry["contenders"]
    size = f"{entry['parameters']:,} tensors, {entry['bytes'] / 2**20:.3g} MiB, batch {entry['batch']}"
    console.print(f"\n{entry['workload']}: {size}, {len(rows[0]['step_ms'])} steps each", style="bold")
    second = {"reserved": "reserved_bytes"} if rows[0]["reserved_bytes"] else {"steady": "steady_peak_bytes"}
    memory = {"peak MiB": "peak_bytes", **second} if rows[0]["peak_bytes"] is not None else {}
    memory |= {"sent MiB": "sent_bytes"} if rows[0]["sent_bytes"] is not None else {}
    table = _table("contender", "median ms", "quartiles", "over floor", "DDP / this", *memory)
    for row in rows:
        table.add_row(
            *_times(row),
            _number(row["over_floor_ms"], "+.1f"),
            _number(row["speedup"].get("ddp", row["speedup"].get("best_ddp")), ".3f"),
            *(_number(row[key], ".1f", 2**20) for key in memory.values()),
        )
    console.print(table)
    for row in rows:
        if row["kind"] == "gradhooks":
            console.print(_verdict(row, entry["best"]), soft_wrap=True)
            if plans:
                console.print(row["plan"], soft_wrap=True)


def _verdict(row: dict[str, Any], best: dict[str, str]) -> str:
    ratios = [
        f"{ratio:.3f}x {_RIVALS[label]}" + (f" ({best[label]})" if label.startswith("best") else "")
        for label, ratio in row["speedup"].items()
    ]
    if row["weight_gap"] is None:
        weights = "not checked, since no exact DDP ran"
    else:
        finding = {True: "match DDP's", False: "DIFFER from DDP's", None: "lossy"}[row["weights_match"]]
        weights = (
            f"{finding} (gap {row['weight_gap']:.1e}; of one step's gradients {row['gradient_gap']:.1e})"
        )
    return f"{row['name']}\n  speed: {', '.join(ratios) or 'nothing to compare with'}\n  weights: {weights}"


def print_host_time(console: Console, entry: dict[str, Any]) -> None:
    ranks, rows = entry["ranks"], entry["contenders"]
    size = f"{ranks} rank{'s' * (ranks > 1)}, {len(rows[0]['step_ms'])} steps each"
    console.print(f"\n{entry['workload']}: host time of forward and backward, {size}", style="bold")
    table = _table("contender", "median ms", "quartiles", "this / DDP", "launches", "host syncs")
    for row in rows:
        table.add_row(
            *_times(row),
            _number(row["over_ddp"], ".3f"),
            f"{row['launches']:.1f}",
            f"{row['host_syncs']:g}",
        )
    console.print(table)


def print_cluster(console: Console, entry: dict[str, Any], plans: bool) -> None:
    rows = entry["contenders"]
    console.print(f"\n{entry['workload']}: {len(rows[0]['step_ms'])} steps each", style="bold")
    table = _table("contender", "median ms", "quartiles", "best DDP / this", "peak GiB", "sent MiB")
    for row in rows:
        table.add_row(
            *_times(row),
            _number(row["speedup"].get("best_ddp"), ".3f"),
            _number(row["peak_bytes"], ".3f", 2**30),
            _number(row["sent_bytes"], ".0f", 2**20),
        )
    console.print(table)
    for row in rows:
        if plans and row["plan"]:
            console.print(f"{row['name']}\n{row['plan']}", soft_wrap=True)


def print_lengths(console: Console, entry: dict[str, Any]) -> None:
    rows = entry["contenders"]
    size = f"{entry['lengths']} sequences, {len(rows[0]['step_ms'])} steps each"
    console.print(f"\n{entry['workload']}: {size}", style="bold")
    table = _table("contender", "mean ms", "slowest rank's tokens", "DDP / this", "grouped / this")
    for row in rows:
        table.add_row(
            row["name"],
            _number(row["mean_ms"], ".1f"),
            _number(row["mean_slowest_tokens"], ",.0f"),
            *(_number(row["speedup"].get(label), ".3f") for label in ("best_ddp", "grouped")),
        )
    console.print(table)


def print_hook_costs(console: Console, costs: Sequence[dict[str, Any]]) -> None:
    console.print("\nms added to the floor's step", style="bold")
    table = _table("contender", "1,000 parameters", "10,000 parameters", "growth")
    for cost in costs:
        table.add_row(
            cost["name"], *(_number(cost[key], ".1f") for key in ("ms_at_1k", "ms_at_10k", "growth"))
        )
    console.print(table)


def _times(row: dict[str, Any]) -> tuple[str, str, str]:
    """The first cells of a contender's row."""
    return row["name"], f"{row['median_ms']:.1f}", "{:.1f}-{:.1f}".format(*row["quartiles_ms"])


def _table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(first, overflow="fold", min_width=len(first))
    for heading in others:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _number(value: float | None, style: str, unit: int = 1) -> str:
    return "-" if value is None else format(value / unit, style)
