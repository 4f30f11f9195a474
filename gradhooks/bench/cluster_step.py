"""One contender's whole training step on GPUs, real or modelled, in a process that runs nothing else."""

import os
import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist

from gradhooks.bench.large_models import MODELS
from gradhooks.bench.spec import Job
from gradhooks.bench.trainer import make_optimizer, wrap


def measure(job: Job, device: torch.device, progress: Callable[[str], None]) -> dict[str, Any]:
    """Rank 0's steps. `loss.item()` ends each, so all ranks take as long."""
    [contender] = job.contenders
    torch.manual_seed(0)
    with device:
        net = MODELS[job.workload]()
    net.samples = job.batch or net.samples
    batch = [tensor.to(device) for tensor in net.batch(torch.manual_seed(dist.get_rank()))]
    model = wrap(net, contender, job, device)
    optimizer = make_optimizer(net, contender, job)

    def step() -> torch.cuda.Event:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(*batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    for index in range(contender.warm_up):
        progress(f"warming up {contender.name}, step {index + 1} of {contender.warm_up}")
        step()
    sent = _bytes_sent()
    ends = [step() for _ in range(job.steps + 1)]
    torch.cuda.synchronize()
    slowdown = float(os.environ.get("CUDASIM_SLOWDOWN", 1))
    return {
        "step_ms": [start.elapsed_time(end) / slowdown for start, end in pairwise(ends)],
        "peak_bytes": torch.cuda.max_memory_allocated(),
        "requested_bytes": torch.cuda.memory_stats()["requested_bytes.all.peak"],
        "sent_bytes": None if sent is None else ((_bytes_sent() or 0) - sent) // len(ends),
        "plan": str(model.plan) if contender.kind == "gradhooks" else None,
    }


def _bytes_sent() -> int | None:
    """Only the simulator counts them."""
    simulator = sys.modules.get("cudasim_kernels")
    return simulator.counters()["bytes_sent"] if simulator else None
