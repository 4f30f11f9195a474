"""A bucket is one flat buffer. Each of its parameters has a slot in it, whose view becomes `.grad`."""

import sys
from collections.abc import Sequence
from time import thread_time
from typing import Any

import torch

from gradhooks._torch.autograd import foreach_copy, storage_owners, tensor_owners
from gradhooks.codecs.base import Payload
from gradhooks.plan import summarize
from gradhooks.transport.lane import Route, Stamp, Transfer

# A gradient of this size is moved as it arrives, while it is in cache, and freed. Smaller ones move together.
_LARGE_BYTES = 64 << 10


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


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor


class Slot:
    """One parameter's place in a bucket."""

    __slots__ = ("bucket", "filled", "graph", "large", "name", "parameter", "view")
    bucket: "Bucket"
    view: torch.Tensor

    def __init__(self, name: str, parameter: torch.Tensor) -> None:
        self.name, self.parameter = name, parameter
        self.large = False
        self.filled = False  # a large slot's view holds a gradient of this pass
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


class Bucket:
    def __init__(
        self, index: int, slots: Sequence[Slot], route: Route, scale: float, split: str | None
    ) -> None:
        first = slots[0].parameter
        self.index, self.route, self.scale, self.split = index, route, scale, split
        self.dtype, self.device = gradient_dtype(first), first.device
        for slot in slots:
            slot.bucket, slot.large = self, slot.parameter.numel() * self.dtype.itemsize >= _LARGE_BYTES
        self._large = [slot for slot in slots if slot.large]
        self._small = [slot for slot in slots if not slot.large]
        self.slots = self._large + self._small
        self._layout = [(slot.parameter.shape, gradient_strides(slot.parameter)) for slot in self.slots]
        self.numel = sum(shape.numel() for shape, _ in self._layout)
        self.nbytes = self.numel * self.dtype.itemsize
        self.buffer: torch.Tensor | None = (
            None  # made at first use, when an older plan's memory is free again
        )
        self.payload: Payload
        self._views: list[torch.Tensor] = []
        self._small_views: list[torch.Tensor] = []
        self.label = f"bucket {index} ({summarize([slot.name for slot in slots])})"
        self.reset()

    def reset(self) -> None:
        """Get ready for the next pass."""
        self.pending = len(self.slots)
        self.absent: list[Slot] = []  # slots that went in as zeros
        self.claimed = self.sealed = False
        self.fill_seconds = 0.0  # CPU time spent copying gradients in
        self.ready: Stamp = None
        self.last = self.slots[-1].name if self.slots else ""
        self.transfer: Transfer | None = None
        for slot in self._large:
            slot.filled = False

    def release(self) -> None:
        """Let go of the parameters and the memory. The size stays, to match a peer that still sends it."""
        self.slots, self._large, self._small, self._views, self._small_views = [], [], [], [], []
        self.buffer = None
        self.__dict__.pop("payload", None)
        self.__dict__.pop("_small_part", None)

    def take(self, slot: Slot) -> None:
        """Move a large slot's `.grad` into its view. A sparse one stays where it is."""
        self.claim()
        grad = slot.parameter.grad
        if grad is not None and not grad.is_sparse:
            self.add(slot, slot.remove_gradient())  # type: ignore[arg-type]

    def add(self, slot: Slot, grad: torch.Tensor) -> None:
        # Scaling before the sum keeps fp16 from overflowing, and costs nothing while copying.
        self.route.lane.before_fill((grad,))
        began = thread_time()
        if slot.filled:
            slot.view.add_(grad, alpha=self.scale)
        else:
            torch.mul(grad, self.scale, out=slot.view)
            slot.filled = True
        self.fill_seconds += thread_time() - began

    def seal(self) -> None:
        """Bring in every dense gradient that has come, and zeros for the rest."""
        if self.sealed:
            return
        self.claim()
        grads = [slot.parameter.grad for slot in self._small]
        self.route.lane.before_fill(grads)
        for slot in self._large:
            self.take(slot)
            if not slot.filled:
                self._leave_empty(slot)
        if grads:
            began = thread_time()
            self._take_small(grads)
            self.fill_seconds += thread_time() - began
        self.sealed = True

    def fill_with_zeros(self) -> None:
        """Seal without touching any gradient, in memory of its own."""
        self.buffer = torch.zeros(self.numel, dtype=self.dtype, device=self.device)
        views = self._cut(self.buffer) if self.slots else []
        self.payload = Payload(as_real(self.buffer), [slot.name for slot in self.slots], views)
        self._addresses, self._views, self.sealed = [0], [], True  # the next claim allocates afresh

    def _take_small(self, grads: list[Any]) -> None:
        for index, grad in enumerate(grads):
            slot = self._small[index]
            if grad is None or grad.is_sparse:
                grads[index] = self._leave_empty(slot)
            elif grad.requires_grad:
                grads[index] = slot.remove_gradient()
            else:
                slot.parameter.grad = None
        foreach_copy(self._small_views, grads)
        if self.scale != 1:
            self._small_part.mul_(self.scale)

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
        # A view that is still `.grad` is meant to be written, whoever else holds it.
        detached = [slot.parameter.grad is not slot.view for slot in self.slots]
        if not any(detached):
            return False
        holders = self._count_holders()
        return storage_owners(self.buffer) != self._aliases or (  # type: ignore[arg-type]
            holders != self._holders
            and any(d and now != own for d, now, own in zip(detached, holders, self._holders, strict=True))
        )

    def _count_holders(self) -> list[int]:
        """For each view, its references from Python and from C++."""
        return list(map(int.__add__, map(sys.getrefcount, self._views), map(tensor_owners, self._views)))

    def _allocate(self) -> None:
        with torch.inference_mode(False):
            self.buffer = self.route.transports[0].empty(self.numel, self.dtype, self.device)
            self.route.lane.share(self.buffer)
            self._views = self._cut(self.buffer)
        self._small_views = self._views[len(self._large) :]
        self._small_part = self.buffer[sum(view.numel() for view in self._views[: len(self._large)]) :]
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
