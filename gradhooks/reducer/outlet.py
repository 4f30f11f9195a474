"""How one replica's buckets leave: by which route, and through which codec or communication hook."""

from collections.abc import Callable
from functools import partial
from time import monotonic

import torch

from gradhooks.bucket import Bucket
from gradhooks.codecs import Codec
from gradhooks.head_start import HeadStart
from gradhooks.reducer.comm_hook import CommHook
from gradhooks.transport.base import Transport
from gradhooks.transport.lane import Route, Stamp

CODEC_AND_HOOK = "a codec and a communication hook both replace the all-reduce. Use one."


class Outlet:
    def __init__(self) -> None:
        self.routes: dict[torch.device, Route] = {}
        self.codec: Codec | None = None
        self.comm_hook: CommHook | None = None
        self.overlaps = False

    def connect(self, routes: dict[torch.device, Route], overlap: bool) -> None:
        self.routes, self.overlaps = routes, overlap and all(route.may_overlap for route in routes.values())

    @property
    def device(self) -> torch.device:
        """The first parameter's, whose clock times the steps."""
        return next(iter(self.routes))

    def arrival_clock(self, timed: bool) -> Callable[[], Stamp]:
        first, *others = [route.lane.arrival_clock(timed) for route in self.routes.values()]
        if not others:
            return first

        def clock() -> Stamp:
            for other in others:
                other()
            return first()

        return clock

    def prepare(self, bucket: Bucket) -> None:
        """A codec or a communication hook needs the whole bucket at once."""
        table, plain = bucket.slots[0].parameter, self.codec is None and self.comm_hook is None
        if plain and bucket.split == "tied" and table.is_cpu and table.dim() == 2:
            bucket.head_start = HeadStart(table)

    def send(self, bucket: Bucket, is_last: bool, in_backward: bool) -> None:
        bucket.seal()
        if (hook := self.comm_hook) is None:
            job = partial(self._reduce, bucket, monotonic() if in_backward and not is_last else None)
            bucket.transfer = bucket.route.submit(job, bucket.label, bucket.track)
        else:
            bucket.transfer = bucket.route.submit(lambda _: hook.reduce(bucket, is_last), bucket.label)

    def _reduce(self, bucket: Bucket, busy_since: float | None, transport: Transport) -> None:
        transport.busy_since = busy_since
        buffer, head = bucket.payload.buffer, bucket.head_start
        if self.codec is not None:
            self.codec.reduce(bucket.payload, transport)
        elif head is None:
            transport.all_reduce(buffer)
        else:
            transport.all_reduce(buffer[: head.numel])
            if (waited := head.wait_for_rest()) and bucket.transfer is not None:
                bucket.transfer.started += waited  # or the planner would take the link for slower than it is
            transport.all_reduce(buffer[head.numel :])
        transport.busy_since = None
