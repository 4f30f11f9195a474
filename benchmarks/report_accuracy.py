"""How right and how cheap the report is: the figures of docs/report.md. Run it from the repository's root.

    python -m benchmarks.report_accuracy PART

    record [CASE ...]                   real links, so as root; about 12 minutes
    score                               their reports, beside the measurements
    troubles [RANKS [KIND [DEVICE [MS]]]]
                                        planted troubles, beside the clock
    healthy [RANKS [KIND [MS]]]         false alarms in 20 healthy runs
    cost                                the CPU time of telemetry and the NaN check
    watching                            the CPU time of watching DDP and FSDP2
    scale                               time and memory on generated runs

KIND is what wraps the model: gradhooks, or for a watched job ddp, fsdp2 or "by hand".
MS is how long the job's forward takes, and its backward: 30 unless it is given.
Runs are kept under runs/accuracy. `record` makes the cases that are not there yet, or remakes those named.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch

import gradhooks
from gradhooks.bench.spec import Contender, Job, ours
from gradhooks.bench.trainer import Trainer
from gradhooks.observe.nonfinite import NonFiniteCheck
from gradhooks.observe.own_norms import OwnNorms
from gradhooks.observe.run_log import RunLog
from gradhooks.observe.stopwatch import Stopwatch
from gradhooks.observe.timeline import Timeline
from gradhooks.observe.watch.job import WatchedJob
from gradhooks.report.network import parse_rate
from gradhooks.report.replay import Scenario
from gradhooks.report.summary import summarize

RUNS = Path("runs/accuracy")
STEPS, COST_STEPS = 60, 30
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


class _Clocks(NamedTuple):
    step_ms: float  # rank 0's mean step
    work_ms: Sequence[float]  # of that step, each rank's forward and backward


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
        exposed, blamed = data["exposed_ms"] + data["late_ms"], (data["culprit"] or {}).get("parameter")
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


def troubles(world: str = "2", kind: str = "gradhooks", device: str = "cpu", ms: str = "30") -> None:
    """The most to gain by the clock is the mean step over that of the run with no trouble."""
    planted = import_module("tests.report.troubles")
    print("| Trouble | Right | Mean step | Error | Most to gain | By the clock | Error |")
    untroubled_ms = 0.0
    for trouble, truth in planted.TROUBLES.items():
        if (trouble, kind) == ("validation on one rank", "fsdp2") or (trouble, device) == (
            "slow link",
            "cuda",
        ):
            continue  # FSDP2 needs all ranks in each forward, and the slow link is between CPU ranks
        data, (clock_ms, _) = _planted(int(world), trouble, device, kind=kind, unit=float(ms) / 1000)
        untroubled_ms = untroubled_ms or clock_ms
        said, gain = planted.found(data), 1.0 if truth.cause == "healthy" else clock_ms / untroubled_ms
        right = said._replace(doing=truth.doing and said.doing) == truth or said
        print(
            f"| {trouble} | {right} | {clock_ms:.1f} | {data['mean_step_ms'] / clock_ms - 1:+.1%} "
            f"| {data['most_to_gain']:.2f} | {gain:.2f} | {data['most_to_gain'] / gain - 1:+.1%} |",
            flush=True,
        )


def healthy(world: str = "2", kind: str = "gradhooks", ms: str = "30") -> None:
    """Every other run keeps its core busy, and so meets the machine's own noise. Half validate and save.

    A shared machine's cores can differ in speed. So each rank's mean work is given too, by its own clock.
    """
    print("| Trouble | Cause | Late rank | Most to gain | Mean step | Each rank's forward and backward |")
    for number in range(20):
        trouble, work = "validation" if number % 4 > 1 else "none", _multiply if number % 2 else time.sleep
        options = {"work": work, "kind": kind, "unit": float(ms) / 1000}
        data, (clock_ms, work_ms) = _planted(int(world), trouble, "cpu", **options)
        print(
            f"| {trouble} | {data['cause']} | {data['straggler']} | {data['most_to_gain']:.2f} "
            f"| {clock_ms:.1f} | {', '.join(f'{each:.1f}' for each in work_ms)} |",
            flush=True,
        )


def _planted(world: int, trouble: str, device: str, **options: Any) -> tuple[dict[str, Any], _Clocks]:
    """The report's JSON, and what the script's own clocks said."""
    with tempfile.TemporaryDirectory() as folder:
        if trouble == "slow link":
            planted = import_module("tests.report.troubles")
            clocks = _Clocks(planted.train_over_a_slow_link(world, folder, steps=STEPS, **options)[0][1], ())
        else:
            tests = import_module("tests.ranks")
            with tests.Ranks(world, tests.gpu_env(world) if device == "cuda" else None) as ranks:
                results = ranks.run(_train_on_rank, device, folder, trouble, **options)
            clocks = _Clocks(results[0][0], [work_ms for _, work_ms in results])
        return summarize(Path(folder)).to_json(), clocks


def _train_on_rank(
    *arguments: Any, work: Callable[[float], None] = time.sleep, **options: Any
) -> tuple[float, float]:
    """This rank's mean step, and the ms of a mean step that it spent in `work`."""
    spent = []

    def timed_work(seconds: float) -> None:
        began = time.perf_counter()
        work(seconds)
        spent.append(time.perf_counter() - began)

    _, step_ms, _ = import_module("tests.report.troubles").train(
        *arguments, steps=STEPS, work=timed_work, **options
    )
    return step_ms, sum(spent) * 1000 / STEPS


def _multiply(seconds: float) -> None:
    """A fixed amount of work, of very roughly that length."""
    matrix = torch.ones(256, 256)
    for _ in range(round(seconds * 2500)):
        matrix @ matrix


def cost() -> None:
    """Timing whole steps cannot resolve 1%. So count the CPU time of these parts in a real run."""
    print("| Workload | Step | Telemetry | Its writer | NaN check | Share |")
    for workload in ("transformer", "resnet18"):
        _print_costs(workload, 2, _cost_on_rank, workload)


def watching() -> None:
    """Likewise for a watch, on one rank that sends nothing."""
    print("| Workload | Step | Callbacks | Threads | Module calls | Share |")
    for workload in ("transformer", "resnet18", "tensors"):
        for kind in ("ddp", "fsdp2"):
            _print_costs(f"{workload}, {kind}", 1, _watching_on_rank, workload, kind)


def _print_costs(label: str, world: int, measure: Callable[..., list[float]], *arguments: str) -> None:
    with tempfile.TemporaryDirectory() as folder, import_module("tests.ranks").Ranks(world) as ranks:
        step_ms, *parts = ranks.run(measure, folder, *arguments, timeout=600)[0]
    figures = " | ".join(f"{ms:.2f}" for ms in parts)
    print(f"| {label} | {step_ms:.0f} | {figures} | {sum(parts) / step_ms:.2%} |", flush=True)


class _Meter:
    """Adds up the CPU time of some methods."""

    def __init__(self, methods: Mapping[type, str]) -> None:
        self.seconds = 0.0
        for owner, names in methods.items():
            for name in names.split():
                setattr(owner, name, self._counted(getattr(owner, name)))

    def _counted(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            began = time.thread_time()
            result = method(*args, **kwargs)
            self.seconds += time.thread_time() - began
            return result

        return call


def _thread_seconds(*names: str) -> float:
    threads = {each.name: each.ident or 0 for each in threading.enumerate()}
    return sum(time.clock_gettime(time.pthread_getcpuclockid(threads[name])) for name in names)


def _trainer(contender: Contender, workload: str, folder: str | None) -> Trainer:
    return Trainer(
        contender, Job("time", workload, [contender], 0, "cpu", False, folder), torch.device("cpu")
    )


def _ms_a_step(trainer: Trainer, warm_up: int, totals: Callable[[], list[float]]) -> list[float]:
    """The median step, and then the mean ms by which each of the totals grows in a step."""
    for index in range(warm_up):
        trainer.step(index)
    before, step_ms = totals(), statistics.median(map(trainer.step, range(COST_STEPS)))
    return [step_ms, *((now - then) * 1000 / COST_STEPS for now, then in zip(totals(), before, strict=True))]


def _cost_on_rank(rank: int, world: int, folder: str, workload: str) -> list[float]:
    telemetry = _Meter(
        {
            Timeline: "forward_began forward_ended backward_began backward_ended step_ended",
            Stopwatch: "optimizer_began optimizer_ended wait_began wait_ended pass_began sample",
            RunLog: "catch_up count_pass sample_figures",
        }
    )
    check = _Meter({NonFiniteCheck: "start findings", OwnNorms: "check_gradients check_slots pass_ended"})
    contender = ours("gradhooks", {})
    return _ms_a_step(
        _trainer(contender, workload, folder),
        contender.warm_up,
        lambda: [telemetry.seconds, _thread_seconds("gradhooks-telemetry"), check.seconds],
    )


def _watching_on_rank(rank: int, world: int, folder: str, workload: str, kind: str) -> list[float]:
    """A module's call is too short to time in place, so its added cost is timed apart and multiplied."""
    callbacks = _Meter(
        {
            WatchedJob: "forward_began ddp_forward_ended backward_began backward_returned optimizer_stepped",
            Stopwatch: "optimizer_began optimizer_ended wait_began wait_ended pass_began",
        }
    )
    trainer, unwatched = _trainer(Contender(kind, kind), workload, None), _module_call_seconds()
    called: list[None] = []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: called.append(None)):
        trainer.step(0)
    with gradhooks.watch({"telemetry": {"dir": folder}}):
        added_ms = (_module_call_seconds() - unwatched) * 1000 * len(called)
        threads = "gradhooks-telemetry", "gradhooks-observer"
        return [*_ms_a_step(trainer, 5, lambda: [callbacks.seconds, _thread_seconds(*threads)]), added_ms]


def _module_call_seconds() -> float:
    chain = torch.nn.Sequential(*(torch.nn.Identity() for _ in range(1000)))
    return min(timeit.repeat(lambda: chain(0), number=1, repeat=100)) / len(chain)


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
    parts = {part.__name__: part for part in (record, score, troubles, healthy, cost, watching, scale)}
    if not sys.argv[1:] or sys.argv[1] not in parts:
        sys.exit(__doc__)
    parts[sys.argv[1]](*sys.argv[2:])
