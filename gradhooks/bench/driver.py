"""Runs the benchmark's jobs, one workload after another."""

import contextlib
import dataclasses
import os
import platform
import re
import sys
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gradhooks
from gradhooks.bench import link, results
from gradhooks.bench.clusters import CLUSTERS
from gradhooks.bench.pool import Pool, cores
from gradhooks.bench.spec import CLUSTER_STEPS, DEFAULT_STEPS, HOST_TIME_STEPS, LENGTHS_STEPS, Contender, Job
from gradhooks.errors import UnsupportedError


@dataclass(frozen=True)
class Benchmark:
    workloads: list[str]
    contenders: list[Contender]
    ranks: int = 2
    steps: int | None = None
    rate: int | None = None
    """The link's bits a second. Unset: one host."""
    device: str = "auto"
    compile: bool = False
    memory: bool = True
    out: Path | None = None
    batch: int | None = None
    """Samples on each rank. Unset: the workload's own number."""
    optimizer: str = "sgd"
    autocast: str | None = None
    cluster: str | None = None
    lengths: str | None = None

    def job(self, measure: str, workload: str, steps: int, device: str, run_folder: str | None = None) -> Job:
        """`steps` is the default."""
        options = self.compile, run_folder, self.batch, self.optimizer, self.autocast, self.rate is not None
        return Job(measure, workload, self.contenders, self.steps or steps, device, *options, self.lengths)


def run(
    benchmark: Benchmark, progress: Callable[[str], None]
) -> Generator[tuple[dict[str, Any], dict[str, Any]], None, None]:
    """The setting and each workload's entry, as soon as that workload is done."""
    with link.places(benchmark.ranks, benchmark.rate) as places, contextlib.closing(Pool(places)) as pool:
        for workload in benchmark.workloads:
            yield _run_workload(benchmark, workload, pool, progress)
        sys.stderr.write(pool.output())


def run_host_time(
    benchmark: Benchmark, progress: Callable[[str], None]
) -> Generator[tuple[dict[str, Any], dict[str, Any]], None, None]:
    """Like `run`, for the host's time on the CUDA path. The simulator, if it is there, skips its kernels."""
    with (
        link.places(benchmark.ranks, benchmark.rate) as places,
        contextlib.closing(Pool(places, {"CUDASIM_SKIP_KERNELS": "1"})) as pool,
    ):
        for workload in benchmark.workloads:
            job = benchmark.job("host_time", workload, HOST_TIME_STEPS, "cuda")
            measured = pool.run(job, progress)
            entry = results.summarize_host_time(workload, benchmark.ranks, benchmark.contenders, measured)
            yield _setting(benchmark) | measured["machine"], entry


def run_cluster(
    benchmark: Benchmark, progress: Callable[[str], None]
) -> Generator[tuple[dict[str, Any], dict[str, Any]], None, None]:
    """Like `run`, for the large models on a modelled cluster, or on this machine's GPUs."""
    env = _cluster_variables(benchmark)
    with link.places(benchmark.ranks, None) as places, contextlib.closing(Pool(places, env)) as pool:
        for workload in benchmark.workloads:
            job = benchmark.job("cluster", workload, CLUSTER_STEPS, "cuda", _run_folder(benchmark, workload))
            rows = [
                pool.run(dataclasses.replace(job, contenders=[contender]), progress)
                for contender in job.contenders
            ]
            machines = [row.pop("machine") for row in rows]
            entry = results.summarize_cluster(workload, job.contenders, rows) | {"telemetry": job.run_folder}
            yield _setting(benchmark) | machines[0], entry


def run_lengths(
    benchmark: Benchmark, progress: Callable[[str], None]
) -> Generator[tuple[dict[str, Any], dict[str, Any]], None, None]:
    """Like `run`, for sequences of unequal length. On a cluster, each contender has the GPUs to itself."""
    env, contenders = _cluster_variables(benchmark), benchmark.contenders
    device, groups = ("cuda", [[each] for each in contenders]) if benchmark.cluster else ("cpu", [contenders])
    with (
        link.places(benchmark.ranks, benchmark.rate) as places,
        contextlib.closing(Pool(places, env)) as pool,
    ):
        for workload in benchmark.workloads:
            job = benchmark.job("lengths", workload, LENGTHS_STEPS, device, _run_folder(benchmark, workload))
            measured = [pool.run(dataclasses.replace(job, contenders=group), progress) for group in groups]
            rows = [row for each in measured for row in each["contenders"]]
            entry = results.summarize_lengths(workload, contenders, rows)
            entry |= {"lengths": benchmark.lengths, "telemetry": job.run_folder}
            yield _setting(benchmark) | measured[0]["machine"], entry


def _cluster_variables(benchmark: Benchmark) -> dict[str, str]:
    cluster = CLUSTERS.get(benchmark.cluster or "")
    if cluster is None:
        return {}
    if "CUDASIM" not in os.environ:
        raise UnsupportedError(
            f"--cluster {benchmark.cluster} is modelled, and needs the simulator. In a checkout, put "
            "tests/cudasim/run before this command. For this machine's own GPUs, pass --cluster here."
        )
    # A variable that is set already overrides the cluster's rate.
    return {name: os.environ.get(name, value) for name, value in cluster.variables().items()}


def _run_workload(
    benchmark: Benchmark, workload: str, pool: Pool, progress: Callable[[str], None]
) -> tuple[dict[str, Any], dict[str, Any]]:
    folder, contenders = _run_folder(benchmark, workload), benchmark.contenders
    job = benchmark.job("time", workload, DEFAULT_STEPS[workload], benchmark.device, folder)
    measured = pool.run(job, lambda text: progress(f"{workload}: {text}"))
    # On the host, the compiler's own memory would drown the contender's.
    if benchmark.memory and not (benchmark.compile and measured["machine"]["device"] == "cpu"):
        for contender, row in zip(contenders, measured["contenders"], strict=True):
            progress(f"{workload}: memory of {contender.name}")
            alone = dataclasses.replace(job, measure="memory", contenders=[contender], run_folder=None)
            row |= pool.run(alone, progress)
    entry = results.summarize(workload, contenders, measured) | {"telemetry": folder}
    return _setting(benchmark) | measured["machine"], entry


def _run_folder(benchmark: Benchmark, workload: str) -> str | None:
    if benchmark.out is None or all(contender.name != "gradhooks" for contender in benchmark.contenders):
        return None
    from gradhooks.telemetry.folder import create

    return str(create(benchmark.out / workload if benchmark.workloads[1:] else benchmark.out).resolve())


def _setting(benchmark: Benchmark) -> dict[str, Any]:
    return {
        "gradhooks": gradhooks.__version__,
        "cpu": _processor(),
        "cores": cores(),
        "ranks": benchmark.ranks,
        "link_bits_per_s": benchmark.rate,
        "compile": benchmark.compile,
        "optimizer": benchmark.optimizer,
        "autocast": benchmark.autocast,
        "cluster": benchmark.cluster,
    }


def _processor() -> str:
    with contextlib.suppress(OSError):
        if name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.machine()
