"""How one module's buckets become means: by a collective, through a codec, or by a communication hook."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import monotonic

import torch

from gradhooks._torch.autograd import foreach_mul
from gradhooks.buckets.buffer import as_real
from gradhooks.buckets.layout import Bucket, Kind, Layout
from gradhooks.codecs import Codec, Payload
from gradhooks.comm.communicator import Communicator
from gradhooks.comm.stream import Channel, Work
from gradhooks.comm.transport import Transport
from gradhooks.hooks.comm_hooks import CommHook, GradBucket
from gradhooks.reducer.compact_hop import compact_mean
from gradhooks.reducer.scatter.parcel import Parcel

CODEC_AND_HOOK = "a codec and a communication hook both replace the all-reduce. Use one."
_PIECES, _LEAST_PIECE = 16, 1 << 20  # a compact hop moves at most this part of all values at once
AllReduce = Callable[[Transport, torch.Tensor], float | None]


class BucketReducer:
    def __init__(
        self,
        comm: Communicator,
        channels: Mapping[torch.device, Channel],
        parameters: Sequence[torch.Tensor],
        codec: Codec | None,
        comm_hook: CommHook | None,
        may_scatter: bool,
    ) -> None:
        self._may_scatter = may_scatter
        self.codec, self.comm_hook = codec, comm_hook
        self.is_plain = codec is None and comm_hook is None
        self._comm, self._channels, self._parameters = comm, channels, parameters
        # Dividing before the sum keeps float16 from overflowing. A communication hook divides for itself.
        self.scale = 1.0 if comm_hook else 1 / comm.world
        self.measuring = False  # the planner times this step's transfers
        self._warm: set[tuple[Kind, int, torch.dtype | None]] = set()

    def use(self, layout: Layout, queue: Sequence[Bucket], special: Mapping[Bucket, AllReduce]) -> None:
        """Collective, between passes. The buckets in `special` are summed in their own way."""
        self._layout, self._last, self._special = layout, queue[-1] if queue else None, special
        self._undivided: dict[Bucket, tuple[torch.Tensor, list[torch.Tensor]]] = {}
        self._payloads: dict[Bucket, tuple[torch.Tensor, Payload]] = {}
        self._piece = max(sum(layout.sizes.values()) // _PIECES, _LEAST_PIECE)
        self._transport_of = self._share_out(queue)
        self._warm_up(queue)

    def start(
        self,
        bucket: Bucket,
        seal: Callable[[Bucket], torch.Tensor | Parcel],
        in_backward: bool,
        timed: bool,
        captured: bool,
    ) -> Work:
        """Reduce the memory that `seal(bucket)` gives, beside whatever the caller does next.

        A `captured` step has no host to read a check, so its compact buckets are all-reduced like the others.
        """
        try:
            busy_since = monotonic() if in_backward and bucket is not self._last else None
            job = partial(
                self._reduce, bucket, seal(bucket), None if captured else bucket.narrow_dtype, busy_since
            )
            return self._channels[bucket.kind.device].submit(
                job, bucket.label, self._transport_of[bucket], timed
            )
        except BaseException as error:
            self._comm.fail(error)
            raise

    def release(self) -> None:
        """Let go of the parameters and the memory. Zeros can still be sent, to match the peers."""
        self._parameters, self._payloads, self._undivided = [], {}, {}

    def _reduce(
        self,
        bucket: Bucket,
        memory: torch.Tensor | Parcel,
        narrow: torch.dtype | None,
        busy_since: float | None,
        transport: Transport,
    ) -> float | None:
        transport.busy_since, transport.measuring = busy_since, self.measuring
        try:
            if isinstance(memory, Parcel):
                memory.reduce(transport)
                return None
            if narrow is not None:
                compact_mean(transport, memory, narrow, self._piece)
                return None
            if bucket.undivided and self.scale != 1:
                self._divide_small_gradients(bucket, memory)
            if self.is_plain:
                return self._all_reduce(bucket, as_real(memory), transport)
            with torch.no_grad(), torch.autocast(memory.device.type, enabled=False):
                if self.codec is not None:
                    self.codec.reduce(self._cached_payload(bucket, memory), transport)
                elif self.comm_hook is not None:
                    self.comm_hook.reduce(self._grad_bucket(bucket, memory))
            return None
        finally:
            transport.busy_since, transport.measuring = None, False

    def _all_reduce(self, bucket: Bucket, values: torch.Tensor, transport: Transport) -> float | None:
        if bucket in self._special:
            return self._special[bucket](transport, values)
        transport.all_reduce(values)
        return None

    def _divide_small_gradients(self, bucket: Bucket, memory: torch.Tensor) -> None:
        """This runs on the communication stream, so that backward's own stream makes no second pass."""
        if self._undivided.get(bucket, (None,))[0] is not memory:
            self._undivided[bucket] = memory, [memory[part] for part in bucket.undivided]
        foreach_mul(self._undivided[bucket][1], self.scale)

    def _cached_payload(self, bucket: Bucket, memory: torch.Tensor) -> Payload:
        if self._payloads.get(bucket, (None,))[0] is not memory:
            self._payloads[bucket] = memory, self._payload(bucket, memory)
        return self._payloads[bucket][1]

    def _payload(self, bucket: Bucket, memory: torch.Tensor) -> Payload:
        views = [self._layout.view(number, memory, bucket.start) for number in bucket.numbers]
        return Payload(as_real(memory), [self._layout.names[number] for number in bucket.numbers], views)

    def _grad_bucket(self, bucket: Bucket, memory: torch.Tensor) -> GradBucket:
        shapes = [self._layout.forms[number].shape for number in bucket.numbers]
        parameters = [self._parameters[number] for number in bucket.numbers if self._parameters]
        return GradBucket(bucket.index, bucket is self._last, memory, shapes, parameters)

    def _share_out(self, queue: Sequence[Bucket]) -> dict[Bucket, int]:
        """Each takes the transport that has had the fewest bytes, so that none waits behind a large one."""
        loads: Counter[int] = Counter()
        chosen = {}
        for bucket in queue:
            choices = 1 if self.comm_hook else len(self._channels[bucket.kind.device].transports)
            chosen[bucket] = min(range(choices), key=loads.__getitem__)
            loads[chosen[bucket]] += bucket.plan.nbytes
        return chosen

    def _warm_up(self, queue: Sequence[Bucket]) -> None:
        """NCCL picks an algorithm by size, and blocks the host to connect each at first. A hook must not."""
        for bucket in sorted(queue, key=lambda bucket: bucket.start - bucket.stop):
            channel, size = (
                self._channels[bucket.kind.device],
                (bucket.kind, bucket.stop - bucket.start, bucket.narrow_dtype),
            )
            if channel.transports[0].name != "nccl" or self.comm_hook or self._comm.world == 1:
                continue
            if size not in self._warm:
                self._warm.add(size)
                memory = torch.zeros(size[1], dtype=bucket.kind.dtype, device=bucket.kind.device)
                with self._comm.waits.blocking("NCCL to connect"):
                    channel.submit(partial(self._rehearse, bucket, memory), "NCCL to connect").wait()

    def _rehearse(self, bucket: Bucket, memory: torch.Tensor, transport: Transport) -> None:
        if bucket.narrow_dtype is not None:
            compact_mean(transport, memory, bucket.narrow_dtype, self._piece)
        if self._may_scatter:
            values, width = as_real(memory), as_real(memory).numel() // transport.world
            transport.reduce_scatter(values.new_empty(width), values[: width * transport.world])
        if self.codec is None:
            self._all_reduce(bucket, as_real(memory), transport)
        else:
            with torch.autocast(memory.device.type, enabled=False):
                self.codec.warm_up(self._payload(bucket, memory), transport)
