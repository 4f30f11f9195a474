"""One contender's peak memory, in a process that runs nothing else."""

import contextlib
import ctypes
import gc
import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from gradhooks.bench.spec import Job
from gradhooks.bench.trainer import Trainer

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def measure(job: Job, device: torch.device) -> dict[str, Any]:
    """Bytes above an idle rank, on the largest rank: over the whole run, and in its last step alone."""
    dist.barrier()
    try:
        gauge = _DeviceGauge(device) if device.type == "cuda" else _HostGauge()
    except (OSError, KeyError):  # not Linux, or a sandbox without these files
        return {}
    trainer = Trainer(job.contenders[0], job, device)
    peaks = [gauge.peak()]
    for index in range(trainer.contender.warm_up):
        trainer.step(index)
        peaks.append(gauge.peak())
    largest = torch.tensor([max(peaks), peaks[-1], *gauge.reserved[-1:]], device=device)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return dict(zip(("peak_bytes", "steady_peak_bytes", "reserved_bytes"), largest.tolist(), strict=False))


class _DeviceGauge:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.idle = torch.cuda.memory_allocated(device)
        self.reserved = [0]  # the most that the caching allocator has held so far, at each reading

    def peak(self) -> int:
        """The most that tensors held since the last call."""
        peak = torch.cuda.max_memory_allocated(self.device)
        self.reserved.append(max(self.reserved[-1], torch.cuda.max_memory_reserved(self.device)))
        torch.cuda.reset_peak_memory_stats(self.device)
        return peak - self.idle


class _HostGauge:
    """Reads the kernel's high-water mark, so it sees Gloo's buffers and shared memory as well as tensors."""

    def __init__(self) -> None:
        gc.collect()
        with contextlib.suppress(AttributeError):  # a C library other than glibc
            # By default malloc keeps some of what is freed, and how much varies from run to run.
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_THRESHOLD, 64 << 10)
            libc.mallopt(_M_TRIM_THRESHOLD, 64 << 10)
            libc.malloc_trim(0)
        self.reserved: list[int] = []
        self.idle = self._mapped = self._share = 0
        self.peak()
        self.idle = self.peak()

    def peak(self) -> int:
        """Collective. The most resident since the last call, less code, with shared memory divided equally.

        The high-water mark includes the peers' buckets, as far as this rank had them mapped. That varies,
        so what was mapped at the fuller end of the interval is taken out, and an equal share put in.
        """
        text = Path("/proc/self/status").read_text() + Path("/proc/self/smaps_rollup").read_text()
        kib = {name: int(value) for name, value in re.findall(r"^(\w+):\s+(\d+) kB", text, re.MULTILINE)}
        Path("/proc/self/clear_refs").write_text("5")
        dist.all_reduce(shared := torch.tensor(kib["Pss_Shmem"]))
        mapped, share = kib["RssShmem"], int(shared) // dist.get_world_size()
        peak = kib["VmHWM"] - kib["RssFile"] - max(mapped, self._mapped) + max(share, self._share)
        self._mapped, self._share = mapped, share
        return (peak << 10) - self.idle
