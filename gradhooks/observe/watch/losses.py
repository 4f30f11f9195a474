"""Find the step and the rank at which a watched job's loss first is a NaN or an infinity.

A rank's own gradients cannot be read cheaply under DDP or FSDP2, but its loss is at hand.
"""

import math
import time
from collections import deque
from collections.abc import Sequence

import torch

from gradhooks.comm.stream import Readback
from gradhooks.observe.run_log import RunLog
from gradhooks.telemetry.records import THE_LOSS

_READ_EVERY = 1.0  # seconds
_LAST_WAIT = 1.0


class LossCheck:
    def __init__(self, log: RunLog, rank: int, is_on: bool) -> None:
        self._log, self._rank, self._is_on = log, rank, is_on
        self._passes, self._read_at = 0, 0.0
        self._kept: dict[int, torch.Tensor] = {}  # by the pass, copies of the losses that are still on a GPU
        self._reading: deque[tuple[list[int], Readback]] = deque()

    def add(self, roots: Sequence[torch.Tensor]) -> None:
        """As a backward begins. The loss is copied, since the script may all-reduce it in place later."""
        self._passes += 1
        loss = roots[0] if self._is_on and roots else None
        if type(loss) is not torch.Tensor or loss.numel() != 1 or not loss.is_floating_point():
            return
        if loss.is_cpu:
            self._check(self._passes - 1, loss.item())
        elif loss.is_cuda and self._log.timeline.clock.runs_behind_host:
            self._kept[self._passes - 1] = loss.detach().reshape(()).to(torch.float32, copy=True)

    def drop_latest(self) -> None:
        """That backward was not completed."""
        self._passes -= 1
        self._kept.pop(self._passes, None)

    def read(self, at_once: bool) -> None:
        """A device's values are cheaper to fetch several steps at a time."""
        now = time.monotonic()
        if self._kept and (at_once or now > self._read_at + _READ_EVERY):
            kept, self._kept, self._read_at = self._kept, {}, now
            device = next(iter(kept.values())).device
            kept = {number: loss for number, loss in kept.items() if loss.device == device}
            self._reading.append(
                (list(kept), Readback(torch.stack([*kept.values()]), self._log.timeline.clock))
            )
        while self._reading:
            if (values := self._reading[0][1].value()) is not None:
                for number, value in zip(self._reading.popleft()[0], values, strict=True):
                    self._check(number, value)
            elif at_once and time.monotonic() < now + _LAST_WAIT:
                time.sleep(0.001)
            else:
                return

    def _check(self, backward: int, loss: float) -> None:
        if self._is_on and not math.isfinite(loss):
            self._is_on = False
            self._log.nonfinite(
                {
                    "kind": "nonfinite",
                    "step": backward,
                    "ranks": [self._rank],
                    "parameter": THE_LOSS,
                    "overflow": False,
                },
                compared=False,
            )
