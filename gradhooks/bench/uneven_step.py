"""Times an epoch of sequences of unequal length, in which each contender divides the batches its own way."""

import os
import time
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import torch
import torch.distributed as dist

from gradhooks.bench import sequences
from gradhooks.bench.spec import GLOBAL_BATCH, Contender, Job
from gradhooks.bench.timing import schedule
from gradhooks.bench.trainer import make_optimizer, wrap
from gradhooks.data.balance import cost


def measure(job: Job, device: torch.device, progress: Callable[[str], None]) -> dict[str, Any]:
    """Rank 0's time for each step, and the slowest rank's tokens. The contenders take turns."""
    loops = [_Loop(contender, job, device) for contender in job.contenders]
    for loop in loops:
        progress(f"warming up {loop.contender.name}")
        loop.warm_up()
    for position, index in schedule(len(loops), job.steps):
        progress(f"timing step {index + 1} of {job.steps}")
        loops[position].timed_step()
    hosts = dist.new_group(backend="gloo")  # a modelled GPU's collectives move no data
    tokens = torch.tensor([loop.tokens for loop in loops])
    dist.all_reduce(tokens, dist.ReduceOp.MAX, group=hosts)
    rows = zip(loops, tokens.tolist(), strict=True)
    return {"contenders": [{"step_ms": loop.step_ms, "slowest_tokens": each} for loop, each in rows]}


class _Loop:
    def __init__(self, contender: Contender, job: Job, device: torch.device) -> None:
        """Collective."""
        self.contender, self._device, self._padded = contender, device, job.lengths == "padded"
        torch.manual_seed(0)
        with device:
            net: Any = sequences.SequenceModel(job.workload)
        self._model: Any = wrap(net, contender, job, device)
        self._optimizer = make_optimizer(net, contender, job)
        self._lengths = sequences.draw_lengths(job.steps * GLOBAL_BATCH)
        self._batches = sequences.batches(contender, self._lengths, self._padded)
        self.step_ms: list[float] = []
        self.tokens: list[float] = []

    def warm_up(self) -> None:
        batches = sequences.batches(self.contender, self._lengths, self._padded)
        for batch in islice(cycle(batches), self.contender.warm_up):
            self._step(batch)

    def timed_step(self) -> None:
        """The time includes the sampler's. Every rank ends a step together, after the last all-reduce."""
        if self._device.type == "cuda":
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            self._step(batch := next(self._batches))
            end.record()
            end.synchronize()
            self.step_ms.append(start.elapsed_time(end) / float(os.environ.get("CUDASIM_SLOWDOWN", 1)))
        else:
            dist.barrier()
            began = time.perf_counter()
            self._step(batch := next(self._batches))
            self.step_ms.append((time.perf_counter() - began) * 1000)
        self.tokens.append(cost([self._lengths[sample] for sample in batch], self._padded))

    def _step(self, batch: list[int]) -> None:
        lengths, device = [self._lengths[sample] for sample in batch], self._device
        tokens, targets = sequences.collate(lengths, self._padded)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = self._model(tokens.to(device), targets.to(device), None if self._padded else lengths)
        (self._model.weighted(loss, sum(lengths)) if self.contender.kind == "gradhooks" else loss).backward()
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        loss.item()
