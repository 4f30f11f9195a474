"""Strict stand-ins for CUDA's streams and events, over CPU tensors.

Inside `Device`, a tensor operation is queued on the current stream and does not run. Its result holds NaN
until then. Queued work runs only when the host reads a value, and in any order that the waits allow.
"""

import contextlib
import random
import time
from collections import deque

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
NO_KERNEL = {
    aten.empty,
    aten.new_empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty_strided,
    aten.set_,
}


class Stream:
    def __init__(self, device):
        self.device, self.queue = device, deque()
        device.streams.append(self)

    def wait_event(self, event):
        if not self.device.ignore_wait(self):
            self.queue.append((event.query, lambda: None))

    def wait_stream(self, other):
        event = Event()
        event.record(other)
        self.wait_event(event)


class Event:
    def __init__(self, enable_timing=False):
        self.time = None

    def record(self, stream):
        stream.queue.append((lambda: True, lambda: setattr(self, "time", time.perf_counter())))

    def query(self):
        return self.time is not None

    def elapsed_time(self, end):
        assert self.query() and end.query(), "an event was read before the device reached it"
        return (end.time - self.time) * 1e3


class Device(TorchDispatchMode):
    """Has the names of `torch.cuda` that `StreamLane` uses."""

    Event = Event

    def __init__(self, seed, ignore_wait=lambda stream: False):
        super().__init__()
        self.streams, self.ignore_wait, self.host_reads = [], ignore_wait, 0
        self._rng = random.Random(seed)
        self._current = self.default = Stream(self)

    def Stream(self, device=None, priority=0):
        return Stream(self)

    def current_stream(self, device=None):
        return self._current

    def set_stream(self, stream):
        self._current = stream

    @contextlib.contextmanager
    def stream(self, stream):
        previous, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = previous

    def enqueue(self, action):
        self._current.queue.append((lambda: True, action))

    def synchronize(self):
        """Run everything. The streams get a random ranking, and one runs only while all above it wait."""
        ranking = self._rng.sample(self.streams, len(self.streams))
        with _disable_current_modes(), torch.no_grad():
            while ready := [stream for stream in ranking if stream.queue and stream.queue[0][0]()]:
                (self._rng.choice(ready) if self._rng.random() < 0.02 else ready[0]).queue.popleft()[1]()
        assert not any(stream.queue for stream in self.streams), "the streams wait for each other"

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if func.is_view or func.overloadpacket in NO_KERNEL or func.namespace != "aten":
            return func(*args, **kwargs)
        if func is aten._local_scalar_dense.default:
            self.host_reads += 1
            self.synchronize()
            return func(*args, **kwargs)
        # A kernel holds addresses and not tensors, so it keeps no tensor alive and adds no owner to one.
        later_args, later_kwargs = tree_map_only(torch.Tensor, _Address, (args, kwargs))

        def kernel():
            now_args, now_kwargs = tree_map_only(_Address, _Address.tensor, (later_args, later_kwargs))
            return func(*now_args, **now_kwargs)

        if func._schema.is_mutable:
            self.enqueue(kernel)
            return kwargs.get("out", args[0]) if func._schema.returns else None
        result = func(*args, **kwargs)
        if tensors and all(not tensor.is_floating_point() for tensor in tensors):
            return result  # index arithmetic, where garbage would crash and not just be wrong
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        targets = [_Address(out.fill_(float("nan")) if out.is_floating_point() else out) for out in outputs]

        def compute():
            values = [leaf for leaf in tree_leaves(kernel()) if isinstance(leaf, torch.Tensor)]
            for target, value in zip(targets, values, strict=True):
                target.tensor().copy_(value)

        self.enqueue(compute)
        return result


class _Address:
    def __init__(self, tensor):
        self.storage = tensor.untyped_storage()
        self.layout = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        return torch.empty(0, dtype=self.layout[0]).set_(self.storage, *self.layout[1:])


class QueuedTransport:
    """As NCCL does with async_op=False: the collective joins the current stream, and the host goes on."""

    def __init__(self, real, device):
        self._real, self._device = real, device
        self.name, self.rank, self.world, self.empty = "queued", real.rank, real.world, real.empty

    def __getattr__(self, collective):
        def call(*args):
            with _disable_current_modes():
                later = tree_map_only(torch.Tensor, _Address, args)
            real = getattr(self._real, collective)
            self._device.enqueue(lambda: real(*tree_map_only(_Address, _Address.tensor, later)))

        return call
