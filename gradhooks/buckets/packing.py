"""One backward pass's copies from `.grad` into the gradient buffer.

Once a gradient is copied its `.grad` is None, so anything that arrives later lands apart, and not in a bucket
that is on its way.
"""

from collections.abc import Mapping, Sequence
from itertools import compress, count, repeat
from operator import attrgetter, is_, is_not, not_
from time import thread_time
from typing import Any

import torch

from gradhooks._torch.autograd import foreach_copy, foreach_zero
from gradhooks.buckets.buffer import GradientBuffer
from gradhooks.buckets.inspection import Check, Inspector
from gradhooks.buckets.layout import Batch, Bucket
from gradhooks.buckets.narrowing import Narrower
from gradhooks.comm.stream import Channel, CommStream

# Loops over every parameter use `map` with these, which keeps them out of the interpreter.
gradient_of = attrgetter("grad")
_is_sparse, _has_history = attrgetter("is_sparse"), attrgetter("requires_grad")


def with_gradients(parameters: Sequence[torch.Tensor]) -> list[int]:
    """The numbers of those whose `.grad` is not None."""
    return list(compress(count(), map(is_not, map(gradient_of, parameters), repeat(None))))


class Packer:
    has_slots = True  # so a fast path may write a gradient straight into the buffer

    def __init__(
        self,
        buffer: GradientBuffer,
        parameters: Sequence[torch.Tensor],
        scale: float,
        channels: Mapping[torch.device, Channel],
        inspector: Inspector,
        narrower: Narrower | None,
    ) -> None:
        """Gradients are multiplied by `scale` on the way in, except those in a bucket's `undivided` parts.

        Those of compact buckets go to the `narrower` instead. With none, they are packed like the others.
        """
        self.buffer, self.scale, self._parameters, self._channels = buffer, scale, parameters, channels
        self.inspector, self.narrower = inspector, narrower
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
        elif not self.add_gradient(batch):
            self._leave_empty(batch.numbers)
        if on_cpu:
            self.seconds += thread_time() - began

    def seal(self, bucket: Bucket) -> Any:
        """Pack what is left of the bucket, and return its memory."""
        region = self.buffer.region(bucket)
        if bucket in self._sealed:
            return region
        self._sealed.add(bucket)
        for batch in bucket.batches:
            self.pack(batch)
        if bucket.plan.compact and self.narrower:
            began = thread_time()
            self.narrower.fill(bucket)
            self.seconds += thread_time() - began if region.is_cpu else 0.0
        return region

    def catch_up(self) -> None:
        """Check what has been packed. The caller first launches what it can, so that no transfer waits."""
        self.inspector.catch_up()
        if self.narrower:
            self.narrower.catch_up()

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

    def add_gradient(self, batch: Batch) -> bool:
        """Move a dense `.grad` in, if there is one. Says whether the slot now holds anything."""
        [number] = batch.numbers
        grad = self._parameters[number].grad
        if grad is not None and not grad.is_sparse:
            self.add_part(batch, self.take(number))  # type: ignore[arg-type]
        return number in self._begun

    def add_part(self, batch: Batch, part: torch.Tensor) -> None:
        [number] = batch.numbers
        self.stream(batch.kind.device).before_reading((part,))
        self.sample(number, part)
        is_first, view = self.begin(number), self.buffer.views[number]
        if batch.is_compact and self.narrower:
            self.narrower.hold(number, part)
            return
        if self.inspector.checks_later and not view.is_cpu and part is not view and part.numel():
            self.inspector.check_later((number,), (part,))
        else:
            self.show(number, part)
        if is_first:
            torch.mul(part, self.scale, out=view)
        else:
            view.add_(part, alpha=self.scale)

    def sample(self, number: int, part: torch.Tensor) -> None:
        if self.inspector.takes_samples:
            self.inspector.sample((number,), (part,))

    def show(self, number: int, part: torch.Tensor, scale: float = 1.0) -> None:
        """Have a part of a gradient checked at once. It has been multiplied by `scale`."""
        if self.inspector.check and part.numel():
            self.inspector.check.check_gradients((part,), (number,), scale)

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
            numbers = [number for number in numbers if number in dense]
            grads = list(map(self.take, numbers))
        if self.inspector.takes_samples:
            self.inspector.sample(numbers, grads)
        if batch.is_compact and self.narrower:
            for number, grad in zip(numbers, grads, strict=True):
                self.narrower.hold(number, grad)
        elif numbers:
            views = list(map(self.buffer.views.__getitem__, numbers))
            check, on_cpu = self.inspector.check, batch.kind.device.type == "cpu"
            # On a device the copy divides only the large gradients, so such slots have no common scale.
            one_by_one = not on_cpu and (batch.is_coarse or (bool(batch.large) and self.scale != 1))
            if check and one_by_one:
                self._check_each(check, numbers, grads, is_overwritten=any(map(is_, grads, views)))
            self._copy(batch, numbers, views, grads)
            if check and not one_by_one:  # on CPU, the slots are still in cache
                scale = self.scale if on_cpu else 1.0
                check.check_slots(self.buffer.region(batch), batch.numbers, batch.row_size, scale)

    def _check_each(
        self, check: Check, numbers: Sequence[int], grads: list[torch.Tensor], is_overwritten: bool
    ) -> None:
        if not all(map(torch.Tensor.numel, grads)):
            numbers = [number for number, grad in zip(numbers, grads, strict=True) if grad.numel()]
            grads = [grad for grad in grads if grad.numel()]
        if grads and self.inspector.checks_later and not is_overwritten:
            self.inspector.check_later(numbers, grads)
        elif grads:
            check.check_gradients(grads, numbers)

    def _copy(
        self, batch: Batch, numbers: Sequence[int], views: list[torch.Tensor], grads: list[torch.Tensor]
    ) -> None:
        if batch.large and self.scale != 1:
            are_large = list(map(batch.large.__contains__, numbers))
            for view, grad in compress(zip(views, grads, strict=True), are_large):
                torch.mul(grad, self.scale, out=view)
            views, grads = (list(compress(each, map(not_, are_large))) for each in (views, grads))
        if views:
            foreach_copy(views, grads)
        if batch.kind.device.type == "cpu" and self.scale != 1:
            self.buffer.region(batch).mul_(self.scale)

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
