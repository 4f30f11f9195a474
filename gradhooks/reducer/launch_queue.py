"""The buckets that leave during one backward pass, in the order that every rank knew beforehand.

Every rank launches the whole queue before it enters the control round, with zeros where it has nothing. So no
collective waits for a rank that is itself waiting for a peer's host, which may be waiting for its device.
"""

import threading
from collections import deque
from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import torch

from gradhooks.buckets.layout import Batch, Bucket
from gradhooks.buckets.packing import Packer
from gradhooks.comm.waits import Waits
from gradhooks.observe.timeline import Transfer
from gradhooks.reducer.module_reducer import ModuleReducer
from gradhooks.reducer.scatter.parcel import Parcel
from gradhooks.tracing import trace


class _Source(NamedTuple):
    packer: Packer
    timed: bool


class LaunchQueue:
    def __init__(
        self, reducers: Sequence[ModuleReducer], lock: threading.RLock, waits: Waits, captured: bool
    ) -> None:
        self.sent: dict[Bucket, Transfer] = {}
        self.sent_as_zeros: dict[Bucket, Any] = {}  # the memory, or the `Parcel`, that gets the peers' sum
        self._waiting = deque((reducer, bucket) for reducer in reducers for bucket in reducer.queue)
        self._sources: dict[ModuleReducer, _Source] = {}
        self._ready: dict[Bucket, tuple[object, str]] = {}
        self._lock = lock  # autograd has a thread for each device
        self._waits, self._captured = waits, captured

    def admit(self, reducer: ModuleReducer, packer: Packer, timed: bool) -> None:
        """This module's gradients are to be sent."""
        self._sources[reducer] = _Source(packer, timed)

    def batch_arrived(self, reducer: ModuleReducer, batch: Batch, last: int) -> None:
        """From a hook: copy the batch in, and launch the full buckets at the head of the queue."""
        if self._waits.is_recoverable:  # an elastic job makes a broken step again, so the rest is wasted
            self._waits.raise_fault()
        with self._lock:
            packer, timed = self._sources[reducer]
            packer.pack(batch)
            if reducer.readiness.is_full(batch.bucket):
                if timed:
                    now = reducer.channels[batch.kind.device].stream.clock.now()
                    self._ready[reducer.buckets[batch.bucket]] = now, reducer.names[last]
                self._launch_full_buckets()
            packer.catch_up()

    def launch_rest(self) -> None:
        while self._waiting:
            self.start_grad_sync(*self._waiting.popleft())

    def start_grad_sync(self, reducer: ModuleReducer, bucket: Bucket, in_backward: bool = False) -> None:
        began = perf_counter()
        with trace("gradhooks.launch", bucket.index):
            if source := self._sources.get(reducer):
                work = reducer.bucket_reducer.start(
                    bucket, source.packer.seal, in_backward, source.timed, self._captured
                )
                source.packer.catch_up()
            else:
                zeros = partial(self._zeros, reducer)
                work = reducer.bucket_reducer.start(bucket, zeros, in_backward, False, self._captured)
        ready, last = self._ready.get(bucket, (work.launched, bucket.plan.names[-1]))
        self.sent[bucket] = Transfer(bucket, work, ready, last, perf_counter() - began)

    def _launch_full_buckets(self) -> None:
        while self._waiting:
            head, bucket = self._waiting[0]
            if head not in self._sources or not head.readiness.is_full(bucket.index):
                return
            self.start_grad_sync(*self._waiting.popleft(), in_backward=True)

    def scatters(self, reducer: ModuleReducer) -> bool:
        """A CUDA graph's replay runs no host code, so it could not make sharded gradients."""
        return reducer.scatter.is_on and not self._captured

    def _zeros(self, reducer: ModuleReducer, bucket: Bucket) -> torch.Tensor | Parcel:
        dtype, device = bucket.kind
        if self.scatters(reducer):
            self.sent_as_zeros[bucket] = Parcel(reducer.scatter.layout_of(bucket))
            self.sent_as_zeros[bucket].rows.zero_()
        else:
            self.sent_as_zeros[bucket] = torch.zeros(bucket.stop - bucket.start, dtype=dtype, device=device)
        return self.sent_as_zeros[bucket]
