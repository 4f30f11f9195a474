"""Find memory that grows with every step, as when a script keeps each loss with its graph."""

from array import array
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
        self._steps, self._bytes = array("q"), array("q")
        self._spacing = 1  # in steps
        self._has_stopped = False

    def stop(self) -> None:
        self._has_stopped = True

    def see(self, step: int, nbytes: int) -> float | None:
        """The bytes that each step adds, if memory is growing steadily."""
        steps, sizes = self._steps, self._bytes
        if self._has_stopped or step < (steps[-1] + self._spacing if steps else _WARM_UP_STEPS):
            return None
        steps.append(step)
        sizes.append(nbytes)
        if len(steps) > _MOST_SAMPLES:  # a slow leak shows only over a long stretch
            del steps[1::2], sizes[1::2]
            self._spacing = steps[-1] - steps[-2]
        stride = 1
        while _PARTS * stride < len(steps):
            places, stride = range(-1 - _PARTS * stride, 0, stride), 2 * stride
            if step - steps[places[0]] >= _LEAST_STEPS and nbytes - sizes[places[0]] >= _LEAST_BYTES:
                rates = [(sizes[b] - sizes[a]) / (steps[b] - steps[a]) for a, b in pairwise(places)]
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
