"""Measure this rank's own gradients as they enter the buffer, before the sum over ranks hides them.

One read of each gradient gives its norm. A norm that is not finite shows a NaN or an infinity, and a norm far
above the usual shows a spike. Under CUDA the norms reach the host some passes later.
"""

import math
import time
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gradhooks._torch.autograd import foreach_norm
from gradhooks.buckets.layout import Layout
from gradhooks.comm.stream import Clock, Readback, Stamp
from gradhooks.observe.scaler import ScalerWatch

_READ_EVERY = 1.0  # seconds
_LAST_WAIT = 1.0


@dataclass
class PassNorm:
    """Of one backward pass on this rank."""

    scaler: "weakref.ref[torch.amp.GradScaler] | None"  # that scaled these gradients
    scaled: float = 0.0  # the norm of all that has been read so far
    loss_scale: float = 1.0
    largest: float = 0.0  # the largest norm among the parts
    largest_in: str = ""  # the parameter of that part
    first_nonfinite: str | None = None  # a parameter

    @property
    def norm(self) -> float:
        return self.scaled / self.loss_scale if self.loss_scale > 0 else math.nan

    def add(self, norm: float, parameter: str) -> None:
        self.scaled = math.hypot(self.scaled, norm)
        if norm > self.largest:
            self.largest, self.largest_in = norm, parameter


class _Reading(NamedTuple):
    """Some numbers that a device has computed. With no parameters in `numbers`, it is the loss's scale."""

    backward: int
    layout: Layout
    numbers: Sequence[int]
    row_size: int  # if it is not 0, the values are the slots' largest magnitude, its row, and their norm
    scale: float  # by which the gradients had been multiplied
    values: torch.Tensor  # a norm for each parameter, unless there is a `row_size`

    def parameter_at(self, row: int) -> str:
        offsets = self.layout.offsets
        start = offsets[self.numbers[0]] + row * self.row_size
        return self.layout.names[self.numbers[bisect_right(self.numbers, start, key=offsets.__getitem__) - 1]]


class OwnNorms:
    def __init__(self) -> None:
        self.scalers = ScalerWatch()
        self.notable = math.inf  # on CPU, a batch with a larger norm is searched for its largest parameter
        self._backward = -1
        self._passes: dict[int, PassNorm] = {}  # until they have been taken
        self._on_device: list[_Reading] = []
        self._filled: Stamp = None  # once those are there
        self._travelling: deque[tuple[list[_Reading], Readback]] = deque()
        self._read_at, self._has_scale = 0.0, False

    # During a pass.

    def start(self, backward: int, layout: Layout, device: torch.device, clock: Clock) -> None:
        """`backward` counts the passes. `clock` is that of `device`."""
        if backward == self._backward:  # that pass raised, and is taken again
            self._on_device = [each for each in self._on_device if each.backward != backward]
        self._backward, self._layout, self.device, self.clock = backward, layout, device, clock
        self._current = self._passes[backward] = PassNorm(self.scalers.current())
        self._has_scale = False

    def check_gradients(
        self, grads: Sequence[torch.Tensor], numbers: Sequence[int], scale: float = 1.0
    ) -> None:
        """These are gradients or parts of gradients, on one device. None of them may be empty."""
        self._notice_scaler()
        if grads[0].is_cpu:
            for grad, number in zip(grads, numbers, strict=True):
                if math.isfinite(norm := _quick_norm(grad)):
                    self._current.add(norm / scale, self._layout.names[number])
                else:
                    self._add(_exact_norms([grad]), (number,), 0, scale)
        else:
            self._add(_exact_norms(grads), numbers, 0, scale)

    def check_slots(self, region: torch.Tensor, numbers: Sequence[int], row_size: int, scale: float) -> None:
        """`region` has the slots of many small gradients, whose sizes are multiples of `row_size`."""
        self._notice_scaler()
        if not region.numel():
            return
        if region.is_cpu and (norm := _quick_norm(region) / scale) < self.notable:
            self._current.add(norm, self._layout.names[numbers[0]])
            return
        largest, row = torch.linalg.vector_norm(region.view(-1, row_size), math.inf, 1).max(0)
        norm = torch.linalg.vector_norm(region, dtype=torch.promote_types(region.dtype, torch.float32))
        self._add(torch.stack([largest, row, norm]), numbers, row_size, scale)

    def loss_scale(self) -> torch.Tensor | None:
        """By which a GradScaler has multiplied the latest pass's gradients."""
        return self.scalers.scale_of(self._current.scaler, self.device)

    def arrived(self) -> tuple[int, dict[int, PassNorm]]:
        """The latest pass that this rank has read completely, and the passes up to it that it still holds."""
        if not self._has_scale and (scale := self.loss_scale()) is not None:
            self._has_scale = True
            self._add(scale.reshape(1), (), 0, 1.0)
        while self._travelling and (values := self._travelling[0][1].value()) is not None:
            self._take(self._travelling.popleft()[0], values)
        unread = self._travelling[0][0] if self._travelling else self._on_device
        read_to = unread[0].backward - 1 if unread else self._backward
        complete = {backward: each for backward, each in self._passes.items() if backward <= read_to}
        # The running pass stays, since a late gradient may still be added to it.
        self._passes = {n: each for n, each in self._passes.items() if n > read_to or n == self._backward}
        return read_to, complete

    # After it.

    def pass_ended(self, at_once: bool) -> None:
        """With all transfers waited for. A device's numbers are cheaper to fetch several passes at a time."""
        if not self._on_device:
            self._passes.pop(self._backward, None)
            return
        if at_once or time.monotonic() > self._read_at + _READ_EVERY:
            readings, self._on_device, self._read_at = self._on_device, [], time.monotonic()
            self._travelling.append((readings, Readback(self._joined(readings), self.clock)))
        self.clock.recycle([self._filled] if self._filled else [])
        self._filled = self.clock.now()

    def finish(self) -> bool:
        """Once training is over, fetch the last numbers. Returns False if none can be had."""
        if self._filled is None or self.clock.is_capturing():
            return False
        deadline = time.monotonic() + _LAST_WAIT
        while not self.clock.passed([self._filled]):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        self._has_scale = True
        readings, self._on_device = self._on_device, []
        if readings:
            self._take(readings, self._joined(readings).tolist())
        return True

    def _notice_scaler(self) -> None:
        """A weighted loss starts the pass before the scaler's part of it has run."""
        self._current.scaler = self._current.scaler or self.scalers.current()

    def _add(self, values: torch.Tensor, numbers: Sequence[int], row_size: int, scale: float) -> None:
        reading = _Reading(self._backward, self._layout, numbers, row_size, scale, values)
        if values.is_cpu:
            self._take([reading], values.tolist())
        else:
            self._on_device.append(reading)

    def _joined(self, readings: Sequence[_Reading]) -> torch.Tensor:
        parts = [each.values for each in readings]
        if len({part.device for part in parts} | {self.device}) > 1:
            parts = [part.to(self.device) for part in parts]
        return torch.cat(parts)

    def _take(self, readings: Sequence[_Reading], values: Sequence[float]) -> None:
        start = 0
        for reading in readings:
            own, start = values[start : (end := start + len(reading.values))], end
            if (total := self._passes.get(reading.backward)) is None:
                continue
            if not reading.numbers:
                total.loss_scale = own[0]
                continue
            if reading.row_size:
                is_finite, norm, parameter = math.isfinite(own[0]), own[2], reading.parameter_at(int(own[1]))
            else:
                is_finite, norm = math.isfinite(sum(own)), math.hypot(*own)
                place = own.index(max(own)) if is_finite else [*map(math.isfinite, own)].index(False)
                parameter = reading.layout.names[reading.numbers[place]]
            total.add(norm / reading.scale, parameter)
            if not is_finite and total.first_nonfinite is None:
                total.first_nonfinite = parameter


def _quick_norm(values: torch.Tensor) -> float:
    """On CPU. It may overflow although all values are finite."""
    if values.dtype == torch.float32 and values.is_contiguous():
        return math.sqrt(torch.dot(flat := values.view(-1), flat).item())  # faster than any norm
    return torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32)).item()


def _exact_norms(grads: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each is finite if its values are. Squares are added in float64, where no float32 one can overflow."""
    if grads[0].dtype in (torch.float64, torch.complex128):  # no wider dtype exists
        is_safe = [torch.linalg.vector_norm(grad, math.inf).isfinite() for grad in grads]
        norms = torch.stack(list(foreach_norm(grads, ord=2)))
        return torch.where(torch.stack(is_safe), norms.nan_to_num(), math.nan)
    wide = torch.complex128 if grads[0].is_complex() else torch.float64
    return torch.stack(list(foreach_norm(grads, ord=2, dtype=wide)))
