"""Sample the mean gradient's norm, and this rank's memory. Neither makes the host wait for the device."""

import math
import resource
import time
from collections import deque
from collections.abc import Callable, Mapping
from heapq import nlargest
from typing import Any, NamedTuple

import psutil
import torch

from gradhooks._torch.autograd import foreach_norm
from gradhooks.comm.stream import Clock, Readback, Stamp
from gradhooks.telemetry.sampling import STRIDE

_SHARE_OF_A_STEP = 0.002  # that each kind of sample may take
_FREE_MS = 0.1  # a norm that costs less is taken in every step
_MS_PER_TENSOR, _MS_PER_BYTE = 0.003, {"cpu": 0.1e-6, "cuda": 0.5e-9}
_MEMORY_EVERY_STEPS, _MEMORY_EVERY_SECONDS = 2, 0.01
_SHOWN_LAYERS = 5


class _Sample(NamedTuple):
    step: int
    names: list[str]
    norms: Readback
    stamps: tuple[Stamp, ...]  # before and after its kernels, unless they cost next to nothing


class MeanNorm:
    """The mean needs a read of its own, so a large model's norm is taken only every so many steps."""

    def __init__(self, clock: Clock, emit: Callable[[Mapping[str, Any]], None]) -> None:
        self._clock, self._emit = clock, emit
        self._step, self._next_step, self._layers_at, self._taken_at = -1, 0, -STRIDE, time.monotonic()
        self._travelling: deque[_Sample] = deque()
        self._device_ms = 0.0  # that the latest sample to arrive took

    def is_due(self, step: int) -> bool:
        """Each pass of a step is measured, since none is known to be the last."""
        return step >= self._next_step or step <= self._step

    def measure(
        self, step: int, grads: Mapping[str, torch.Tensor], loss_scale: torch.Tensor | None, began: float
    ) -> None:
        """`grads` are the dense means, on the clock's device. The caller has listed them since `began`,
        which is in `time.thread_time()`.
        """
        if not grads:
            return
        tensors, now = list(grads.values()), time.monotonic()
        is_narrow = any(each.element_size() < 4 for each in tensors) and not any(
            map(torch.is_complex, tensors)
        )
        is_narrow = is_narrow and all(each.dtype != torch.float64 for each in tensors)
        nbytes = sum(each.numel() * each.element_size() for each in tensors)
        guess_ms = (
            len(tensors) * _MS_PER_TENSOR + nbytes * _MS_PER_BYTE["cpu" if tensors[0].is_cpu else "cuda"]
        )
        is_free = guess_ms < _FREE_MS
        start = None if is_free else self._clock.now()
        norms = torch.stack(list(foreach_norm(tensors, ord=2, dtype=torch.float32 if is_narrow else None)))
        norms = norms if loss_scale is None else norms / loss_scale
        stamps = () if is_free else (start, self._clock.now())
        self._travelling.append(_Sample(step, list(grads), Readback(norms, self._clock), stamps))
        if step != self._step:
            step_ms = 1000 * (now - self._taken_at) / max(step - self._step, 1)
            cost_ms = max(self._device_ms or guess_ms, 1000 * (time.thread_time() - began))
            stride = 1 if is_free else math.ceil(cost_ms / max(_SHARE_OF_A_STEP * step_ms, 1e-6))
            self._step, self._next_step, self._taken_at = step, step + min(stride, 10 * STRIDE), now

    def read(self) -> None:
        while self._travelling and (norms := self._travelling[0].norms.value()) is not None:
            step, names, _, stamps = self._travelling.popleft()
            if stamps:
                [self._device_ms] = self._clock.elapsed_ms(stamps[0], stamps[1:])
                self._clock.recycle(stamps)
            if not math.isfinite(total := math.hypot(*norms)):
                continue
            figures: dict[str, Any] = {"step": step, "grad_norm": total}
            if step >= self._layers_at + STRIDE and total:
                largest, self._layers_at = nlargest(_SHOWN_LAYERS, zip(norms, names, strict=True)), step
                figures["layers"] = {name: round((norm / total) ** 2, 4) for norm, name in largest}
            self._emit(figures)


class Memory(NamedTuple):
    host: int  # in use now, without files that are mapped or cached
    device: int  # in tensors now; 0 on CPU
    peak: int  # of the device that trains


class MemoryGauge:
    def __init__(self, device: torch.device) -> None:
        self._device, self._process = device, psutil.Process()
        self._step, self._taken_at = -_MEMORY_EVERY_STEPS, 0.0

    def sample(self, step: int) -> Memory | None:
        """After a step's first backward, so that samples can be compared. None if it is too soon."""
        now = time.monotonic()
        if 0 <= step - self._step < _MEMORY_EVERY_STEPS or now < self._taken_at + _MEMORY_EVERY_SECONDS:
            return None
        host, self._step = self._process.memory_info(), step
        own = host.rss - getattr(host, "shared", 0)
        if self._device.type == "cuda":
            allocated = torch.cuda.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"]
            found = Memory(own, allocated["current"], allocated["peak"])
        else:
            found = Memory(own, 0, max(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10, host.rss))
        self._taken_at = now + min((time.monotonic() - now) / _SHARE_OF_A_STEP, 0.05)
        return found
