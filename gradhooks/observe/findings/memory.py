"""Find memory that grows with every step, as when a script keeps each loss with its graph."""

from itertools import pairwise
from statistics import median

import psutil
import torch

_WARM_UP_STEPS = 10
_PARTS = 8  # of the stretch that is judged. Memory must grow about as fast in each
_LEAST_STEPS, _LEAST_BYTES = 32, 32 << 20  # of that stretch
_MOST_SAMPLES = 512
_HORIZON_STEPS = 10**6  # growth that takes longer to fill the memory does no harm


class Growth:
    """Of one kind of memory on this rank."""

    def __init__(self) -> None:
        self._samples: (
            list[tuple[int, int]] | None
        ) = []  # each a step and its bytes; None once it has stopped
        self._spacing = 1  # in steps

    def stop(self) -> None:
        self._samples = None

    def see(self, step: int, nbytes: int) -> float | None:
        """The bytes that each step adds, if memory is growing steadily."""
        samples = self._samples
        if samples is None or step < _WARM_UP_STEPS or (samples and step < samples[-1][0] + self._spacing):
            return None
        samples.append((step, nbytes))
        if len(samples) > _MOST_SAMPLES:  # a slow leak shows only over a long stretch
            samples[:] = samples[::2]
            self._spacing = samples[-1][0] - samples[-2][0]
        stride = 1
        while _PARTS * stride < len(samples):
            points, stride = samples[-1 - _PARTS * stride :: stride], 2 * stride
            if points[-1][0] - points[0][0] >= _LEAST_STEPS and points[-1][1] - points[0][1] >= _LEAST_BYTES:
                rates = [(later[1] - one[1]) / (later[0] - one[0]) for one, later in pairwise(points)]
                if min(rates) > (usual := median(rates)) / 2 > 0:
                    return usual
        return None


def free_host_bytes() -> int:
    return psutil.virtual_memory().available


def free_gpu_bytes(device: torch.device, used: int) -> int:
    """A step needs room on top of what stays between steps, so its peak counts."""
    peak = max(torch.cuda.max_memory_allocated(device), used)
    return max(torch.cuda.get_device_properties(device).total_memory - peak, 0)


def describe(rank: int, where: str, bytes_per_step: float, free_bytes: int) -> str | None:
    """None if the memory will last."""
    steps = free_bytes / bytes_per_step
    if steps > _HORIZON_STEPS:
        return None
    return (
        f"the {where} memory of rank {rank} grows by {bytes_per_step / (1 << 20):,.2f} MiB in each "
        f"step, and will run out in about {float(f'{steps:.2g}'):,.0f} steps. Look for a list or a running "
        "sum that keeps tensors, and keep loss.item() or a detached sum instead. "
        "A cache that fills once does no harm."
    )
