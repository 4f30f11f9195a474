"""A bucket is one flat buffer. Each of its parameters has a slot in it, whose view becomes `.grad`."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from operator import add, attrgetter
from time import thread_time
from typing import Any

import torch

from gradhooks._torch.autograd import foreach_copy, storage_owners, tensor_owners
from gradhooks.codecs.base import Payload
from gradhooks.head_start import HeadStart
from gradhooks.plan import summarize
from gradhooks.transport.lane import Route, Stamp, Transfer

# Gradients are moved while they are still in cache, and freed for backward to reuse. A large one moves as
# it arrives. Small ones wait for each other, since a call costs more than their copy.
_LARGE_BYTES = 64 << 10
_BATCH_BYTES, _BATCH_SLOTS = 256 << 10, 64

# Loops over every parameter use `map` with these, which keeps them out of the interpreter.
gradient_of = attrgetter("grad")
_is_sparse, _has_history = attrgetter("is_sparse"), attrgetter("requires_grad")


def gradient_dtype(parameter: torch.Tensor) -> torch.dtype:
    return (parameter.requires_grad and parameter.grad_dtype) or parameter.dtype


def gradient_strides(parameter: torch.Tensor) -> tuple[int, ...]:
    """The parameter's own strides, as fused optimizers assume, unless they leave gaps or overlap."""
    expected = 1
    for stride, size in sorted(zip(parameter.stride(), parameter.shape, strict=True)):
        if size > 1 and stride != expected:
            return torch.empty(parameter.shape, device="meta").stride()
        expected *= size
    return parameter.stride()


def interned(layouts: Iterable[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Equal ones become one object, which matters to a model of many small tensors."""
    seen: dict[tuple[Any, ...], tuple[Any, ...]] = {}
    return [seen.setdefault(layout, layout) for layout in layouts]


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor


def _are_plain(grads: list[torch.Tensor | None]) -> bool:
    """Whether all are there, dense, and without history."""
    try:
        return not any(map(_is_sparse, grads)) and not any(map(_has_history, grads))
    except AttributeError:
        return False


class Slot:
    """One parameter's place in a bucket."""

    __slots__ = ("batch", "bucket", "filled", "graph", "name", "parameter", "view")
    batch: "Batch"
    bucket: "Bucket"
    view: torch.Tensor

    def __init__(self, name: str, parameter: torch.Tensor) -> None:
        self.name, self.parameter = name, parameter
        self.filled = False  # it is alone in its batch, and its view holds a gradient of this pass
        self.graph: torch.Tensor | None = None  # under create_graph, the local gradient with its history

    def remove_gradient(self) -> torch.Tensor | None:
        """Take `.grad` off the parameter, so that anything that arrives later lands apart."""
        grad, self.parameter.grad = self.parameter.grad, None
        if grad is None or not grad.requires_grad:
            return grad
        if not grad.is_sparse:
            with torch.enable_grad():
                self.graph = grad if self.graph is None else self.graph + grad
        return grad.detach()


class Batch:
    """Neighbouring slots that are filled together: one large gradient, or several small ones."""

    __slots__ = ("done", "parameters", "pending", "region", "slots", "views")
    region: torch.Tensor
    views: list[torch.Tensor]

    def __init__(self, slots: list[Slot]) -> None:
        self.slots, self.pending, self.done = slots, len(slots), False
        self.parameters = [slot.parameter for slot in slots]
        for slot in slots:
            slot.batch = self


def _batches(slots: Sequence[Slot], itemsize: int) -> list[Batch]:
    """Large slots first, so that the small ones lie side by side."""
    large: list[list[Slot]] = []
    small: list[list[Slot]] = []
    room = 0
    for slot in slots:
        nbytes = slot.parameter.numel() * itemsize
        if nbytes >= _LARGE_BYTES:
            large.append([slot])
            continue
        if room <= 0 or len(small[-1]) == _BATCH_SLOTS:
            small.append([])
            room = _BATCH_BYTES
        small[-1].append(slot)
        room -= nbytes
    return [Batch(members) for members in large + small]


class Bucket:
    def __init__(
        self, index: int, slots: Sequence[Slot], route: Route, scale: float, split: str | None
    ) -> None:
        first = slots[0].parameter
        self.index, self.route, self.scale, self.split = index, route, scale, split
        self.dtype, self.device = gradient_dtype(first), first.device
        self.label = f"bucket {index} ({summarize([slot.name for slot in slots])})"
        self._batches = _batches(slots, self.dtype.itemsize)
        self.slots = [slot for batch in self._batches for slot in batch.slots]
        for slot in slots:
            slot.bucket = self
        self._layout = interned(
            (slot.parameter.shape, gradient_strides(slot.parameter)) for slot in self.slots
        )
        self.numel = sum(shape.numel() for shape, _ in self._layout)
        self.nbytes = self.numel * self.dtype.itemsize
        # Made at first use, when an older plan's memory is free again.
        self.buffer: torch.Tensor | None = None
        self.payload: Payload
        self._views: list[torch.Tensor] = []
        self.track = 0  # of its route
        self.head_start: HeadStart | None = None
        self._last_planned = slots[-1].name
        self.reset()

    def reset(self) -> None:
        """Get ready for the next pass."""
        self.pending = len(self._batches)
        self.absent: list[Slot] = []  # slots that went in as zeros
        self.claimed = self.sealed = False
        self.fill_seconds = 0.0  # CPU time spent copying gradients in
        self.ready: Stamp = None
        self.last = self._last_planned
        self.transfer: Transfer | None = None
        for batch in self._batches:
            batch.pending, batch.done, batch.slots[0].filled = len(batch.slots), False, False

    def release(self) -> None:
        """Let go of the parameters and the memory. The size stays, to match a peer that still sends it."""
        for slot in self.slots:
            if slot.bucket is self:  # and not already a newer plan's
                del slot.batch
            with suppress(AttributeError):
                del slot.view
        self.slots, self._batches, self._views, self.buffer = [], [], [], None
        with suppress(AttributeError):
            del self.payload

    def fill(self, batch: Batch) -> None:
        """Move the batch's dense gradients into their views. A sparse one stays where it is."""
        self.claim()
        if len(batch.slots) == 1:
            slot = batch.slots[0]
            if (grad := slot.parameter.grad) is not None and not grad.is_sparse:
                self.add(slot, slot.remove_gradient())  # type: ignore[arg-type]
        elif not batch.done:
            began = thread_time()
            self._fill_together(batch)
            self.fill_seconds += thread_time() - began

    def add(self, slot: Slot, grad: torch.Tensor) -> None:
        """For a slot that is alone in its batch."""
        self.route.lane.before_fill((grad,))
        began = thread_time()
        # Scaling before the sum keeps fp16 from overflowing, and costs nothing while copying.
        if slot.filled:
            slot.view.add_(grad, alpha=self.scale)
        else:
            torch.mul(grad, self.scale, out=slot.view)
            slot.filled = True
        self.fill_seconds += thread_time() - began

    def add_product(
        self, slot: Slot, left: torch.Tensor, right: torch.Tensor, may_leave: Callable[[], None]
    ) -> None:
        """Like `add`, for the gradient `left @ right`, which never exists apart from the bucket."""
        view, beta, head = slot.view, int(slot.filled), self.head_start
        slot.filled = True
        if head is None or not view.is_contiguous():
            view.addmm_(left, right, beta=beta, alpha=self.scale)
            may_leave()
            return
        with head.writing:
            view[: head.rows].addmm_(left[: head.rows], right, beta=beta, alpha=self.scale)
            may_leave()
            view[head.rows :].addmm_(left[head.rows :], right, beta=beta, alpha=self.scale)

    def seal(self) -> None:
        """Bring in every dense gradient that has come, and zeros for the rest."""
        if self.sealed:
            return
        self.route.lane.before_fill(())
        for batch in self._batches:
            self.fill(batch)
            if len(batch.slots) == 1 and not batch.slots[0].filled:
                self._leave_empty(batch.slots[0])
        self.sealed = True

    def fill_with_zeros(self) -> None:
        """Seal without touching any gradient, in memory of its own."""
        self.buffer = torch.zeros(self.numel, dtype=self.dtype, device=self.device)
        views = self._cut(self.buffer) if self.slots else []
        self.payload = Payload(as_real(self.buffer), [slot.name for slot in self.slots], views)
        self._addresses, self._views, self.sealed = [0], [], True  # the next claim allocates afresh

    def _fill_together(self, batch: Batch) -> None:
        grads: list[Any] = list(map(gradient_of, batch.parameters))
        self.route.lane.before_fill(grads)
        if _are_plain(grads):
            for parameter in batch.parameters:
                parameter.grad = None
        else:
            grads = [
                self._leave_empty(slot) if grad is None or grad.is_sparse else slot.remove_gradient()
                for slot, grad in zip(batch.slots, grads, strict=True)
            ]
        foreach_copy(batch.views, grads)
        if self.scale != 1:
            batch.region.mul_(self.scale)
        batch.done = True

    def _leave_empty(self, slot: Slot) -> torch.Tensor:
        self.absent.append(slot)
        return slot.view.zero_()

    def claim(self) -> None:
        """Before a pass first writes the buffer, make sure that it is ours to overwrite."""
        if not self.claimed:
            if self.buffer is None or self._is_spoken_for():
                self._allocate()
            self.claimed = True

    def _is_spoken_for(self) -> bool:
        """Whether the user kept an earlier gradient, or pointed a view elsewhere with `.grad.data = ...`."""
        if list(map(torch.Tensor.data_ptr, self._views)) != self._addresses:
            return True
        holders, aliased = self._count_holders(), storage_owners(self.buffer) != self._aliases  # type: ignore[arg-type]
        if holders == self._holders and not aliased:
            return False
        # A view that is still `.grad` is meant to be written, whoever else holds it.
        counts = zip(self.slots, holders, self._holders, strict=True)
        return any(
            (aliased or now != own) and slot.parameter.grad is not slot.view for slot, now, own in counts
        )

    def _count_holders(self) -> list[int]:
        """For each view, its references from Python and from C++."""
        return list(map(add, map(sys.getrefcount, self._views), map(tensor_owners, self._views)))

    def _allocate(self) -> None:
        with torch.inference_mode(False):
            self.buffer = self.route.transports[0].empty(self.numel, self.dtype, self.device)
            self.route.lane.share(self.buffer)
            self._views = self._cut(self.buffer)
        start = 0
        for batch in self._batches:
            batch.views = [slot.view for slot in batch.slots]
            end = start + sum(map(torch.Tensor.numel, batch.views))
            batch.region, start = self.buffer[start:end], end
        self.payload = Payload(as_real(self.buffer), [slot.name for slot in self.slots], self._views)
        self._addresses = list(map(torch.Tensor.data_ptr, self._views))
        self._aliases = storage_owners(self.buffer)
        self._holders = self._count_holders()

    def _cut(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        """Tensors over the buffer that autograd does not know as views, so that they act like any `.grad`."""
        storage, offset = buffer.untyped_storage(), 0
        for slot, (shape, strides) in zip(self.slots, self._layout, strict=True):
            slot.view = buffer.new_empty(0).set_(storage, offset, shape, strides)
            offset += shape.numel()
        return [slot.view for slot in self.slots]
