"""How right and how cheap the report is: the figures of docs/report.md. Run it from the repository's root.

    python -m benchmarks.report_accuracy record [CASE ...]   # real links, so as root; about 12 minutes
    python -m benchmarks.report_accuracy score               # their reports, beside the measurements
    python -m benchmarks.report_accuracy troubles [RANKS]    # planted troubles, beside the clock
    python -m benchmarks.report_accuracy healthy [RANKS]     # false alarms in 20 runs with no trouble
    python -m benchmarks.report_accuracy cost                # the CPU time of telemetry and the NaN check
    python -m benchmarks.report_accuracy scale               # time and memory on generated runs

Runs are kept under runs/accuracy. `record` makes the cases that are not there yet, or remakes those named.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any

from gradhooks.config import TelemetryConfig
from gradhooks.report.network import parse_rate
from gradhooks.report.replay import Scenario
from gradhooks.report.summary import summarize
from gradhooks.telemetry import Recorder

RUNS = Path("runs/accuracy")
SIZE = {"strategy.name": "size"}
CASES: dict[str, tuple[str, str, dict[str, Any]]] = {  # workload, link, settings
    "transformer": ("transformer", "2gbit", {}),
    "transformer-size": ("transformer", "2gbit", SIZE),
    "transformer-slow": ("transformer", "500mbit", {}),
    "transformer-size-slow": ("transformer", "500mbit", SIZE),
    "resnet": ("resnet18", "2gbit", {}),
    "resnet-single": ("resnet18", "2gbit", {"strategy.name": "single"}),
    "resnet-slow": ("resnet18", "500mbit", {}),
    "resnet-slow-fp16": ("resnet18", "500mbit", {"codec.name": "fp16"}),
    "resnet-slow-int8": ("resnet18", "500mbit", {"codec.name": "int8"}),
}
PREDICTIONS = [  # from, to
    ("transformer", "transformer-slow"),
    ("transformer-size", "transformer-size-slow"),
    ("resnet", "resnet-slow"),
    ("transformer-slow", "transformer"),
    ("resnet-slow", "resnet"),
    ("transformer-size", "transformer"),
    ("transformer", "transformer-size"),
    ("resnet", "resnet-single"),
    ("resnet-slow", "resnet-slow-fp16"),
    ("resnet-slow", "resnet-slow-int8"),
    ("resnet", "resnet-slow-int8"),
]


def record(*names: str) -> None:
    for name in names or [name for name in CASES if not measured(name)]:
        workload, link, settings = CASES[name]
        shutil.rmtree(RUNS / name, ignore_errors=True)
        command = [
            sys.executable,
            "-m",
            "gradhooks",
            "bench",
            "--json",
            "--no-memory",
            "--out",
            str(RUNS / name),
        ]
        command += [
            "--workload",
            workload,
            "--link",
            link,
            "--contenders",
            "floor,gradhooks",
            "--steps",
            "36",
        ]
        command += [f"--set={key}={value}" for key, value in settings.items()]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
        (RUNS / name / "bench.json").write_text(done.stdout)


def measured(name: str) -> dict[str, float]:
    """The benchmark's median step of each contender; empty if the case is not recorded."""
    if not (path := RUNS / name / "bench.json").exists():
        return {}
    return {
        row["name"]: row["median_ms"] for row in json.loads(path.read_text())["workloads"][0]["contenders"]
    }


def score() -> None:
    print("| Run | Step less floor | Reported exposed | Error | Of that, CPU | Blames |")
    for name in filter(measured, CASES):
        truth = measured(name)["gradhooks"] - measured(name)["floor"]
        data = summarize(RUNS / name).to_json()
        exposed, blamed = data["exposed_ms"], (data["culprit"] or {}).get("parameter")
        print(
            f"| {name} | {truth:.0f} | {exposed:.0f} | {exposed / truth - 1:+.0%} "
            f"| {data['contention_ms']:.0f} | {blamed} |"
        )
    print("\n| From | To | Predicted step | Measured | Error | Floors | Error on equal floors |")
    for source, target in PREDICTIONS:
        if measured(source) and measured(target):
            predicted = summarize(RUNS / source, _change(source, target)).asked[0].step_ms
            truth = measured(target)["gradhooks"]
            # A shared machine's own speed drifts between runs, which no prediction can know.
            before, after = measured(source)["floor"], measured(target)["floor"]
            print(
                f"| {source} | {target} | {predicted:.0f} | {truth:.0f} | {predicted / truth - 1:+.0%} "
                f"| {before:.0f}, {after:.0f} | {(predicted + after - before) / truth - 1:+.0%} |"
            )


def _change(source: str, target: str) -> Scenario:
    (_, old_link, old), (_, link, new) = CASES[source], CASES[target]
    defaults = {"strategy.name": "auto", "codec.name": "none"}
    settings = {key: value for key, value in (defaults | new).items() if (defaults | old)[key] != value}
    return Scenario(settings, parse_rate(link) if link != old_link else None)


def cost() -> None:
    """Timing whole steps cannot resolve 1%. So replay real records at their real pace, and count CPU time."""
    for name in filter(measured, ("transformer", "transformer-size", "resnet")):
        records = map(json.loads, (RUNS / name / "rank-0.jsonl").read_text().splitlines())
        steps = [record for record in records if record["kind"] == "step"][-15:]
        step_ms = measured(name)["gradhooks"]
        with tempfile.TemporaryDirectory() as folder:
            recorder = Recorder(TelemetryConfig(dir=folder), rank=0, world=2, run_id=name, clock_offset=0)
            began = time.process_time()
            for step in steps:
                recorder.emit(step)
                time.sleep(step_ms / 1000)
            recorder.flush()
            cpu_ms = (time.process_time() - began) * 1000 / len(steps)
            size = (Path(folder) / "rank-0.jsonl").stat().st_size / len(steps)
        print(f"{name}: {cpu_ms:.3f} ms, {cpu_ms / step_ms:.3%} of {step_ms:.0f} ms; {size:.0f} bytes a step")


def scale() -> None:
    generated = import_module("tests.report.generated")
    print("| Ranks | Steps | Input MB | Seconds | Peak MB |")
    for ranks, steps in ((128, 1000), (512, 250), (512, 1000)):
        with tempfile.TemporaryDirectory() as folder:
            job = generated.Job(ranks, steps, gbit=25, latency_ms=0.002, delay=generated.late(77, 1))
            path = job.write(Path(folder))
            megabytes = sum(file.stat().st_size for file in path.iterdir()) / 1e6
            began = time.perf_counter()
            child = subprocess.Popen(
                [sys.executable, "-m", "gradhooks", "report", path], stdout=subprocess.PIPE
            )
            assert child.stdout is not None and b"Rank 77 arrives" in child.stdout.read()
            peak = os.wait4(child.pid, 0)[2].ru_maxrss * 1024 / 1e6
            print(f"| {ranks} | {steps} | {megabytes:.0f} | {time.perf_counter() - began:.1f} | {peak:.0f} |")


if __name__ == "__main__":
    parts = {"record": record, "score": score, "cost": cost, "scale": scale}
    if not sys.argv[1:] or sys.argv[1] not in parts:
        sys.exit(__doc__)
    parts[sys.argv[1]](*sys.argv[2:])
