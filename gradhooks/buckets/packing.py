"""One backward pass's copies from `.grad` into the gradient buffer.

Once a gradient is copied its `.grad` is None, so anything that arrives later lands apart, and not in a bucket
that is on its way.
"""

from collections.abc import Mapping, Sequence
from itertools import compress, count, repeat
from operator import attrgetter, is_not
from time import thread_time
from typing import Any, Protocol

import torch

from gradhooks._torch.autograd import foreach_copy, foreach_zero
from gradhooks.buckets.buffer import GradientBuffer
from gradhooks.buckets.layout import Batch, Bucket, Kind
from gradhooks.comm.stream import Channel, CommStream

# Loops over every parameter use `map` with these, which keeps them out of the interpreter.
gradient_of = attrgetter("grad")
_is_sparse, _has_history = attrgetter("is_sparse"), attrgetter("requires_grad")


def with_gradients(parameters: Sequence[torch.Tensor]) -> list[int]:
    """The numbers of those whose `.grad` is not None."""
    return list(compress(count(), map(is_not, map(gradient_of, parameters), repeat(None))))


class Look(Protocol):
    def __call__(self, values: torch.Tensor, numbers: Sequence[int], grain: int = 0) -> None:
        """Sees this rank's own values before the sum: of one gradient, or of a span with its grain."""


class Packer:
    def __init__(
        self,
        buffer: GradientBuffer,
        parameters: Sequence[torch.Tensor],
        scale: float,
        channels: Mapping[torch.device, Channel],
        look: Look | None,
    ) -> None:
        """Gradients are multiplied by `scale` on the way in, except those in a bucket's `undivided` parts."""
        self.buffer, self.scale, self._parameters, self._channels = buffer, scale, parameters, channels
        self._look = look
        self.absent: list[int] = []  # the slots that went in as zeros
        self.histories: dict[int, torch.Tensor] = {}  # under create_graph, local gradients with their history
        self.seconds = 0.0  # that copies on CPU have taken
        self._packed: set[Batch] = set()
        self._sealed: set[Bucket] = set()
        self._begun: set[int] = set()  # slots that hold some parts of their gradient

    def pack(self, batch: Batch) -> None:
        """Move the batch's dense gradients in, with zeros for the rest. A sparse one stays where it is."""
        if batch in self._packed:
            return
        self._packed.add(batch)
        on_cpu = batch.kind.device.type == "cpu"
        began = thread_time() if on_cpu else 0.0
        if len(batch.numbers) > 1:
            self._pack_together(batch)
        elif not self.add_gradient(batch.numbers[0], batch.kind):
            self._leave_empty(batch.numbers)
        if on_cpu:
            self.seconds += thread_time() - began

    def seal(self, bucket: Bucket) -> torch.Tensor:
        """Pack what is left of the bucket, and return its memory."""
        region = self.buffer.region(bucket)
        if bucket in self._sealed:
            return region
        self._sealed.add(bucket)
        for batch in bucket.batches:
            self.pack(batch)
        # On CPU each batch was seen while it was in cache. On a device, it is the calls that cost.
        if self._look and not region.is_cpu:
            self.stream(bucket.kind.device).before_reading(())
            self._look(region, bucket.numbers, bucket.grain)
        return region

    def pass_over(self, bucket: Bucket) -> None:
        """Zeros have been sent in its place, so its gradients stay outside, in memory of their own."""
        self._packed.update(bucket.batches)
        self.absent += bucket.numbers
        for number in bucket.numbers:
            if self._parameters[number].grad is self.buffer.views[number]:
                self._parameters[number].grad = self.buffer.views[number].clone()

    def stream(self, device: torch.device) -> CommStream:
        return self._channels[device].stream

    def take(self, number: int) -> torch.Tensor | None:
        """Take `.grad` off the parameter."""
        parameter = self._parameters[number]
        grad, parameter.grad = parameter.grad, None
        if grad is None or not grad.requires_grad:
            return grad
        if not grad.is_sparse:
            with torch.enable_grad():
                self.histories[number] = self.histories[number] + grad if number in self.histories else grad
        return grad.detach()

    # A slot that is alone in its batch can be filled part by part, until it is packed.

    def is_open(self, batch: Batch) -> bool:
        return batch not in self._packed

    def add_gradient(self, number: int, kind: Kind) -> bool:
        """Move a dense `.grad` in, if there is one. Says whether the slot now holds anything."""
        grad = self._parameters[number].grad
        if grad is not None and not grad.is_sparse:
            self.add_part(number, kind, self.take(number))  # type: ignore[arg-type]
        return number in self._begun

    def add_part(self, number: int, kind: Kind, part: torch.Tensor) -> None:
        self.stream(kind.device).before_reading((part,))
        if self.begin(number):
            torch.mul(part, self.scale, out=self.buffer.views[number])
        else:
            self.buffer.views[number].add_(part, alpha=self.scale)
        if part.is_cpu:
            self.show(number, self.buffer.views[number])

    def show(self, number: int, part: torch.Tensor) -> None:
        """For a part of a gradient that is written straight to its slot, or travels outside the buckets."""
        if self._look:
            self._look(part, (number,))

    def begin(self, number: int) -> bool:
        """The caller is about to write the slot. True if it is the first to, and so must overwrite."""
        first = number not in self._begun
        self._begun.add(number)
        return first

    def _pack_together(self, batch: Batch) -> None:
        numbers: Sequence[int] = batch.numbers
        parameters = list(map(self._parameters.__getitem__, numbers))
        grads: list[Any] = list(map(gradient_of, parameters))
        self.stream(batch.kind.device).before_reading(grads)
        if _are_plain(grads):
            for parameter in parameters:
                parameter.grad = None
        else:
            dense = {
                n for n, grad in zip(numbers, grads, strict=True) if grad is not None and not grad.is_sparse
            }
            self._leave_empty([number for number in numbers if number not in dense])
            numbers = sorted(dense)
            grads = list(map(self.take, numbers))
        if batch.large and self.scale != 1:
            small = dict(zip(numbers, grads, strict=True))
            for number in filter(batch.large.__contains__, numbers):
                torch.mul(small.pop(number), self.scale, out=self.buffer.views[number])
            numbers, grads = list(small), list(small.values())
        if not numbers:
            return
        foreach_copy(list(map(self.buffer.views.__getitem__, numbers)), grads)
        if grads[0].is_cpu:
            if self.scale != 1:
                self.buffer.region(batch).mul_(self.scale)
            if self._look:
                self._look(self.buffer.region(batch), batch.numbers, batch.grain)

    def _leave_empty(self, numbers: Sequence[int]) -> None:
        if numbers:
            self.stream(self._parameters[numbers[0]].device).before_reading(())
            foreach_zero([self.buffer.views[number] for number in numbers])
            self.absent += numbers


def _are_plain(grads: list[torch.Tensor | None]) -> bool:
    """Whether all are there, dense, and without history."""
    try:
        return not any(map(_is_sparse, grads)) and not any(map(_has_history, grads))
    except AttributeError:
        return False
