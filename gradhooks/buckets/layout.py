"""Where each gradient lies in the gradient buffer, and where a plan cuts that into buckets.

Nothing here changes once it is made, or holds a tensor. Parameters are numbered in the module's order.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import torch

from gradhooks.plan import BucketPlan, Plan, summarize

_ALIGNMENT_BYTES = 64  # vectorised kernels need 16, and a cache line has 64

# On CPU, gradients are copied while they are still in cache, and freed for backward to reuse. A large one
# goes as it arrives. Small ones wait for each other, since a call costs more than their copy.
_LARGE_BYTES = 64 << 10
_BATCH_BYTES, _BATCH_SLOTS = 1 << 20, 256
# On a device each copy costs the host a call, and gradients that wait for theirs are held twice.
_DEVICE_BATCH_BYTES = 128 << 20
# No kernel both copies and divides many tensors. From this size on, a gradient gets a kernel of its own that
# does both. Smaller ones are copied together, and divided on the communication stream.
_DEVICE_LARGE_BYTES = 2 << 20
# Checking each gradient apart costs the host microseconds. Below this mean size, a device reads it in less.
_DEVICE_COARSE_BYTES = 256 << 10


class Kind(NamedTuple):
    """Gradients of one kind share a flat tensor."""

    dtype: torch.dtype
    device: torch.device


class Form(NamedTuple):
    kind: Kind
    shape: torch.Size
    strides: tuple[int, ...]


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its values fill one run of memory, each in a place of its own."""
    if tensor.layout != torch.strided:
        return False
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its own if it is dense, and otherwise those of a contiguous tensor of its shape."""
    return tensor.stride() if is_dense(tensor) else torch.empty(tensor.shape, device="meta").stride()


def gradient_form(parameter: torch.Tensor) -> Form:
    """It has the parameter's own strides, as fused optimizers assume, unless they leave gaps or overlap."""
    dtype = (parameter.requires_grad and parameter.grad_dtype) or parameter.dtype
    return Form(Kind(dtype, parameter.device), parameter.shape, dense_strides(parameter))


def gradient_forms(parameters: Iterable[torch.Tensor]) -> list[Form]:
    """Equal ones are one object, which matters to a model of many small tensors."""
    seen: dict[Form, Form] = {}
    return [seen.setdefault(form, form) for form in map(gradient_form, parameters)]


@dataclass(frozen=True, eq=False)
class Span:
    """Neighbouring slots."""

    kind: Kind
    start: int
    stop: int
    numbers: tuple[int, ...]
    row_size: int  # a number of values that divides every slot, with its padding


@dataclass(frozen=True, eq=False)
class Batch(Span):
    """The slots that are filled by one copy. On CUDA that is a whole bucket, unless it is very large."""

    bucket: int
    large: frozenset[int]  # on a device, the slots that each get a kernel that copies and divides
    is_coarse: bool  # on a device, its gradients are large enough to be checked one by one
    is_compact: bool


@dataclass(frozen=True, eq=False)
class Bucket(Span):
    index: int
    plan: BucketPlan
    label: str
    batches: tuple[Batch, ...]
    undivided: tuple[slice, ...]  # the parts of its memory that the communication stream has to divide

    @property
    def narrow_dtype(self) -> torch.dtype | None:
        """That of its first hop, if it is compact."""
        return getattr(torch, self.plan.compact) if self.plan.compact else None


class Layout:
    def __init__(
        self, names: Sequence[str], forms: Sequence[Form], order: Sequence[str], padded: bool
    ) -> None:
        """The parameters in `order` get slots, in that order. Codecs and DDP's hooks want them unpadded."""
        self.names, self.forms, self.padded = names, forms, padded
        self._numbers = {name: number for number, name in enumerate(names)}
        self.order = [self._numbers[name] for name in order]
        self.sizes: dict[Kind, int] = {}
        self.offsets = [0] * len(names)
        self._places = [-1] * len(names)  # among the slots of one kind
        counts: dict[Kind, int] = {}
        for number in self.order:
            kind = forms[number].kind
            self.offsets[number], self._places[number] = self.sizes.get(kind, 0), counts.get(kind, 0)
            self.sizes[kind], counts[kind] = self._stop(number), self._places[number] + 1

    def has_slot(self, number: int) -> bool:
        return self._places[number] >= 0

    def fits(self, plan: Plan) -> bool:
        """Whether each of its buckets is an unbroken run of slots."""
        places = ([self._places[self._numbers[name]] for name in bucket.names] for bucket in plan.buckets)
        return all(max(run) - min(run) < len(run) for run in places)

    def cut(self, plan: Plan) -> list[Bucket]:
        """The buckets of a plan that fits."""
        buckets = []
        for index, planned in enumerate(plan.buckets):
            numbers = sorted(map(self._numbers.__getitem__, planned.names), key=self._places.__getitem__)
            batches = tuple(
                Batch(*self._span(run), index, self._large(run), self._is_coarse(run), bool(planned.compact))
                for run in self._batches(numbers)
            )
            label = f"bucket {index} ({summarize(planned.names)})"
            buckets.append(
                Bucket(*self._span(numbers), index, planned, label, batches, self._undivided(batches))
            )
        return buckets

    def view(self, number: int, memory: torch.Tensor, start: int = 0) -> torch.Tensor:
        """A slot in `memory`, which begins at offset `start`. Autograd does not know it as a view."""
        _, shape, strides = self.forms[number]
        offset = int(memory.storage_offset()) + self.offsets[number] - start
        return memory.new_empty(0).set_(memory.untyped_storage(), offset, shape, strides)

    def padding(self, number: int, start: int) -> slice:
        """What lies between a slot's values and the next slot, in memory that begins at offset `start`."""
        return slice(
            self.offsets[number] + self.forms[number].shape.numel() - start, self._stop(number) - start
        )

    def _stop(self, number: int) -> int:
        kind, shape, _ = self.forms[number]
        step = _ALIGNMENT_BYTES // kind.dtype.itemsize if self.padded else 1
        return self.offsets[number] + -(-shape.numel() // step) * step

    def _span(self, numbers: Sequence[int]) -> tuple[Kind, int, int, tuple[int, ...], int]:
        row_size = math.gcd(*(self._stop(number) - self.offsets[number] for number in numbers))
        start, stop = self.offsets[numbers[0]], self._stop(numbers[-1])
        return self.forms[numbers[0]].kind, start, stop, tuple(numbers), row_size

    def _large(self, batch: Sequence[int]) -> frozenset[int]:
        dtype, device = self.forms[batch[0]].kind
        least = 0 if len(batch) == 1 else _DEVICE_LARGE_BYTES // dtype.itemsize
        return frozenset(n for n in batch if device.type != "cpu" and self.forms[n].shape.numel() >= least)

    def _is_coarse(self, batch: Sequence[int]) -> bool:
        dtype, device = self.forms[batch[0]].kind
        sizes = [self.forms[number].shape.numel() * dtype.itemsize for number in batch]
        return device.type != "cpu" and all(sizes) and sum(sizes) >= len(sizes) * _DEVICE_COARSE_BYTES

    def _undivided(self, batches: Sequence[Batch]) -> tuple[slice, ...]:
        if batches[0].kind.device.type == "cpu":
            return ()
        slots = [(number in batch.large, number) for batch in batches for number in batch.numbers]
        runs = [
            [number for _, number in run] for is_large, run in groupby(slots, itemgetter(0)) if not is_large
        ]
        start = batches[0].start
        return tuple(slice(self.offsets[run[0]] - start, self._stop(run[-1]) - start) for run in runs)

    def _batches(self, numbers: list[int]) -> list[list[int]]:
        kind = self.forms[numbers[0]].kind
        on_cpu = kind.device.type == "cpu"
        runs: list[list[int]] = []
        room = 0
        for number in numbers:
            nbytes = self.forms[number].shape.numel() * kind.dtype.itemsize
            if on_cpu and (nbytes >= _LARGE_BYTES or room <= 0 or len(runs[-1]) == _BATCH_SLOTS):
                runs.append([])
                room = _BATCH_BYTES if nbytes < _LARGE_BYTES else 0
            elif not on_cpu and (nbytes > room or not runs):
                runs.append([])
                room = _DEVICE_BATCH_BYTES
            runs[-1].append(number)
            room -= nbytes
        return runs
