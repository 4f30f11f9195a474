"""What forward and backward cost the host on the CUDA path. A GPU that the host cannot keep fed sits idle.

On the simulator kernels are skipped, so no value means anything, and the ranks meet over Gloo.
"""

import gc
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from gradhooks.bench.spec import Job
from gradhooks.bench.timing import schedule
from gradhooks.bench.trainer import Trainer
from gradhooks.comm.stream import Readback

_COUNTED_STEPS = 10


def measure(job: Job, device: torch.device, progress: Callable[[str], None]) -> dict[str, Any]:
    hosts, simulated = dist.new_group(backend="gloo"), "cudasim_kernels" in sys.modules
    if simulated:
        _read_back_zeros()
    trainers = [Trainer(contender, job, device) for contender in job.contenders]
    for trainer in trainers:
        progress(f"{job.workload}: warming up {trainer.contender.name}")
        for index in range(trainer.contender.warm_up):
            _step(trainer, index, hosts, _time_ms)
    progress(f"{job.workload}: timing")
    gc.collect()
    gc.freeze()  # or a collection would walk every contender's objects on one contender's time
    times = torch.zeros(len(trainers), job.steps, dtype=torch.float64)
    for position, index in schedule(len(trainers), job.steps):
        times[position, index] = _step(trainers[position], index, hosts, _time_ms)
    dist.all_reduce(times, dist.ReduceOp.MAX, hosts)
    count = _count_on_simulator if simulated else _count_on_gpu
    rows = []
    for trainer, step_ms in zip(trainers, times.tolist(), strict=True):
        counts = torch.tensor([_step(trainer, index, hosts, count) for index in range(_COUNTED_STEPS)])
        dist.all_reduce(counts, dist.ReduceOp.MAX, hosts)
        launches, syncs = counts.double().mean(0).tolist()
        rows.append({"step_ms": step_ms, "launches": launches, "host_syncs": syncs})
    return {"contenders": rows}


def _read_back_zeros() -> None:
    """The check of weights still runs, but what skipped kernels leave must not fail it."""
    read = Readback.value

    def zeros(readback: Readback) -> Any:
        value = read(readback)
        return [0] * len(value) if isinstance(value, list) else value and 0

    Readback.value = zeros  # type: ignore[method-assign,assignment]


def _step(trainer: Trainer, index: int, hosts: Any, gauge: Callable[[Callable[[], None]], Any]) -> Any:
    """Forward and backward under the gauge, begun by all ranks together on idle devices."""
    batch = trainer.batch(index)
    trainer.optimizer.zero_grad()
    torch.cuda.synchronize()
    dist.barrier(hosts)
    reading = gauge(lambda: trainer.loss(batch).backward())
    trainer.optimizer.step()
    return reading


def _time_ms(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1000


def _count_on_simulator(work: Callable[[], None]) -> list[int]:
    """Launches, collectives among them, and host syncs."""
    counters = sys.modules["cudasim_kernels"].counters
    before = counters()
    work()
    added = {name: count - before[name] for name, count in counters().items()}
    return [added["kernels"] + added["collectives"], added["host_syncs"]]


def _count_on_gpu(work: Callable[[], None]) -> list[int]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            work()
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    launches = sum(event.device_type.name == "CUDA" for event in profile.events() or ())
    return [launches, sum("called a synchronizing" in str(warning.message) for warning in caught or ())]
