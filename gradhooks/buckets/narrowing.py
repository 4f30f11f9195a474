"""One pass's 16-bit copies for the compact hop, and the check that they have lost nothing.

The copies lie in the first half of the bucket's own memory. Autograd's tensors are kept until the host has
read the check. Those that fitted are then dropped. What was cut off the others follows the control round.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from gradhooks._torch.autograd import foreach_copy, foreach_max, foreach_zero
from gradhooks.buckets.buffer import GradientBuffer
from gradhooks.buckets.inspection import Check
from gradhooks.buckets.layout import Bucket
from gradhooks.comm.stream import Channel, Readback
from gradhooks.comm.waits import Waits


def limit_magnitude(narrow: torch.Tensor, world: int) -> torch.Tensor:
    """In place, so that no value is infinite, nor is the float32 sum of all ranks' values.

    An infinity could not be repaired by adding to it. A true one is cut off here, and comes with the repair.
    """
    limit = min(torch.finfo(narrow.dtype).max, 2.0 ** (127 - math.ceil(math.log2(world))))
    return narrow.clamp_(-limit, limit)


class _Sent(NamedTuple):
    """The gradients that one bucket has carried in 16 bits."""

    bucket: Bucket
    grads: dict[int, torch.Tensor]


class Narrower:
    def __init__(
        self,
        buffer: GradientBuffer,
        channels: Mapping[torch.device, Channel],
        check: Check | None,
        world: int,
        waits: Waits,
    ) -> None:
        self.misfits: dict[int, torch.Tensor] = {}  # the gradients that 16 bits did not hold
        self._buffer, self._channels, self._check = buffer, channels, check
        self._world, self._waits = world, waits
        self._held: dict[int, torch.Tensor] = {}  # until their bucket is full
        self._unchecked: list[tuple[_Sent, list[torch.Tensor]]] = []  # with where each differs from its copy
        self._unread: deque[tuple[_Sent, Readback]] = deque()
        # DDP holds a second copy of all gradients as backward ends. Half leaves room for the hop's buffers.
        self._most_unread_bytes = sum(n * kind.dtype.itemsize for kind, n in buffer.layout.sizes.items()) // 2

    def hold(self, number: int, part: torch.Tensor) -> None:
        if number in self._held:
            self._held[number] = self._held[number] + part
        else:
            self._held[number] = part.clone() if part is self._buffer.views[number] else part

    def fill(self, bucket: Bucket) -> None:
        """Write the bucket's 16-bit values, with zeros for the gradients that it has not been given."""
        self.make_room(bucket)
        flat, views, gaps = self._buffer.narrow(bucket)
        held = ((number, self._held.pop(number, None)) for number in bucket.numbers)
        grads = {number: grad for number, grad in held if grad is not None and grad.numel()}
        self._channels[bucket.kind.device].stream.before_reading(grads.values())
        if empty := gaps + [views[number] for number in bucket.numbers if number not in grads]:
            foreach_zero(empty)
        if grads:
            copies = list(map(views.__getitem__, grads))
            foreach_copy(copies, list(grads.values()))
            limit_magnitude(flat, self._world)
            self.expect_answers(bucket, grads, list(map(torch.ne, grads.values(), copies)))

    def make_room(self, bucket: Bucket) -> None:
        """Before a bucket is filled. This waits for the device if too many gradients are being kept."""
        self.read_answers(self._most_unread_bytes - bucket.plan.nbytes)

    def expect_answers(
        self, bucket: Bucket, grads: dict[int, torch.Tensor], differences: list[torch.Tensor]
    ) -> None:
        """Keep each gradient until it is known whether its tensor in `differences` is all zeros."""
        sent = _Sent(bucket, grads)
        self._unchecked.append((sent, differences))

    def catch_up(self) -> None:
        """Once the filled buckets have been launched. A NaN or an infinity differs from its copy too."""
        unchecked, self._unchecked = self._unchecked, []
        for sent, differences in unchecked:
            # As bytes, since torch reduces those several times as fast on CPU.
            answers = torch.stack(list(foreach_max([each.view(torch.uint8) for each in differences])))
            self._unread.append((sent, Readback(answers, self._channels[answers.device].stream.clock)))
            if self._check and (grads := {n: grad for n, grad in sent.grads.items() if grad.numel()}):
                self._check.check_gradients(list(grads.values()), list(grads))
        self.read_answers(math.inf)

    def read_answers(self, most_unread_bytes: float = 0) -> None:
        """Read those that have come. Wait for more until no more than that many bytes depend on one."""
        while self._unread:
            sent, answers = self._unread[0]
            if answers.value() is None:
                if sum(each.bucket.plan.nbytes for each, _ in self._unread) <= most_unread_bytes:
                    return
                self._await(answers)
            self._unread.popleft()
            self._keep_misfits(sent, answers.value())

    def _await(self, answers: Readback) -> None:
        self._waits.poll(lambda: answers.value() is not None, "its device")

    def _keep_misfits(self, sent: _Sent, differs: Sequence[int]) -> None:
        grads = {n: grad for (n, grad), lost in zip(sent.grads.items(), differs, strict=True) if lost}
        self.misfits |= grads
        if grads:  # the repair will read them
            self._channels[sent.bucket.kind.device].stream.before_reading(grads.values())
