"""Each parameter's hook counts its gradient in. When a batch of them is complete, it says so."""

from collections.abc import Callable, Sequence
from itertools import compress, count
from typing import Protocol

import torch

from gradhooks._torch.autograd import accumulator, post_accumulate_hooks, will_accumulate
from gradhooks._torch.capture import hidden_from_dynamo
from gradhooks.buckets.layout import Batch, Bucket
from gradhooks.comm.stream import CommStream, Stamp
from gradhooks.hooks.reduce_hooks import Owner
from gradhooks.reducer.fast_hooks import FastHooks

_NEVER = 1 << 29  # a count of awaited arrivals that holds a gradient back until backward ends
_VARIED_MEMORY = 50  # passes for which a change in what is unused makes us ask the engine about everything


class Participant(Owner, Protocol):
    def begin(self) -> bool:
        """Join the running backward, which calls `Readiness.start`. False if it is not to be synchronised."""


class Readiness:
    """The countdown of one module's gradients, batches and buckets.

    What it expects of a pass is a guess from the pass before. A wrong guess only sends a gradient late.
    """

    def __init__(
        self, parameters: Sequence[torch.Tensor], streams: Sequence[CommStream], owner: Participant
    ) -> None:
        """`streams` has that of each parameter's device."""
        self._counting = False
        self.arrivals: dict[int, Stamp] = {}  # in a pass that was given a clock
        self._parameters, self._streams, self._owner = parameters, streams, owner
        self._clock: Callable[[], Stamp] | None = None
        self._parts = [1] * len(parameters)  # recomputation can deliver a gradient in several
        self._waiting = [_NEVER] * len(parameters)
        self._unused: list[int] | None = None  # in the last pass; None before the first
        self._varied = 0
        self._unpredictable: set[int] = set()  # they have come after the engine said that they would not
        self.may_come_in_parts = False  # a reentrant checkpoint has been seen
        self._held: list[int] = []  # back, in the coming pass
        self._hooks = FastHooks(len(parameters), self._arrive)
        self._uncounted = self._hooks.uncounted
        self._full: set[int] = set()  # in the last pass they completed a batch, or did not come just once
        self.use([])

    @property
    def hooks(self) -> Sequence[Callable[[torch.Tensor], None]]:
        """For each parameter, what autograd calls once its gradient is accumulated."""
        return self._hooks.hooks

    def release(self) -> None:
        """The hooks refer back to this object, and the cycle would keep the parameters alive."""
        del self._hooks

    def use(self, queue: Sequence[Bucket]) -> None:
        """Between passes. A gradient outside these buckets is never ready."""
        self._batches = [batch for bucket in queue for batch in bucket.batches]
        self._batch_of = [-1] * len(self._parts)
        for index, batch in enumerate(self._batches):
            for number in batch.numbers:
                self._batch_of[number] = index
        self._batch_sizes = [len(batch.numbers) for batch in self._batches]
        self._bucket_sizes = {bucket.index: len(bucket.batches) for bucket in queue}
        self._outside = [number for number, batch in enumerate(self._batch_of) if batch < 0]
        self._steady = False  # the last two passes needed the same hooks to be full

    def start(
        self, on_batch: Callable[[Batch, int], None], clock: Callable[[], Stamp] | None, in_backward: bool
    ) -> None:
        """`on_batch(batch, last)` is called as each batch completes, with the gradient that came last."""
        self._on_batch, self._clock, self.arrivals = on_batch, clock, {}
        self._expected = self._parts.copy()
        for number in (*self._outside, *self._held):
            self._expected[number] = _NEVER
        self._held = []
        self._in_batch, self._in_bucket = self._batch_sizes.copy(), self._bucket_sizes.copy()
        self._early: set[int] = set()
        self._written_off: list[int] = []
        self._closers: list[int] = []  # each completed a batch
        if self._unused is not None and in_backward:
            self._write_off(range(len(self._parts)) if self._varied else self._unused)
        self._waiting = self._expected.copy()
        self._counting = True

    def use_fast_hooks(self, streams_are_known: Callable[[Sequence[int]], bool]) -> None:
        """After `start`. Fast hooks note neither the time nor the stream."""
        if self._steady and not self._varied and not self._clock and streams_are_known(self._hooks.fast):
            self._hooks.use_fast_hooks()

    def catch_up(self) -> None:
        """Once autograd is done: count what has come since the last full hook."""
        self._hooks.use_full_hooks()
        if self._uncounted:
            self._arrive(*self._uncounted.popitem())

    def hold_back_once(self, number: int) -> None:
        """In the next pass to start, this gradient waits for the end of backward."""
        self._held.append(number)

    def hold_back(self) -> None:
        """In place of `start`, for a pass in which no batch is to complete."""
        self._clock, self._waiting, self._counting = None, [_NEVER] * len(self._parts), True

    def arrive_early(self, number: int) -> None:
        """A fast path has put a part in its slot. Autograd will still call the hook, with what is left."""
        self._early.add(number)
        self._arrive(number, None)

    def irregular(self) -> list[int]:
        """The gradients that have not come just as often as expected, or that were not expected."""
        return (
            sorted({*compress(count(), self._waiting), *self._written_off})
            if any(self._waiting)
            else self._written_off
        )

    def has_left(self, number: int) -> bool:
        """Whether an earlier part of this gradient has gone into its bucket. If so, none will again."""
        batch = self._batch_of[number]
        has_left = self._counting and batch >= 0 and self._expected[number] > 0 and not self._in_batch[batch]
        self.may_come_in_parts |= has_left
        return has_left

    def is_full(self, bucket: int) -> bool:
        return not self._in_bucket[bucket]

    def stop(self, learn: bool) -> None:
        """With `learn`, expect of each gradient in the next pass what it did in this one."""
        self._counting, self._on_batch = False, _ignore
        self._hooks.use_full_hooks()
        self._uncounted.clear()
        if not learn:
            self._steady = False
            return
        unused, irregular = [], self.irregular()
        for number in irregular:
            if self._batch_of[number] < 0:
                continue
            parts = self._expected[number] - self._waiting[number] - (number in self._early)
            self._parts[number] = max(1, parts)
            if parts <= 0 and number not in self._early:
                unused.append(number)
            elif not self._expected[number]:
                self._unpredictable.add(number)
        changed = self._unused is not None and unused != self._unused
        self._varied, self._unused = _VARIED_MEMORY if changed else max(0, self._varied - 1), unused
        full = {*self._closers, *irregular}
        if sum(self._parts) > len(self._parts):
            full.update(number for number, parts in enumerate(self._parts) if parts > 1)
        if full == self._full and not self._steady:
            self._hooks.choose_full_hooks(full)
        self._steady, self._full = full == self._full, full

    @hidden_from_dynamo
    def _arrive(self, latest: int, parameter: object) -> None:
        """A full hook. It runs with cold caches, so it calls no Python function until a batch is complete."""
        if not self._counting and not self._owner.begin():
            return
        stream = self._streams[latest]
        if stream.current_handle and stream.current_handle(stream.device) != stream.noted:
            stream.note_producer()
        if self._clock:
            self.arrivals[latest] = self._clock()
        numbers: tuple[int, ...] = (latest,)
        if self._uncounted:
            numbers = (*self._uncounted, latest)
            self._uncounted.clear()
        for number in numbers:
            parts = self._waiting[number] = self._waiting[number] - 1
            if not parts:
                batch = self._batch_of[number]
                left = self._in_batch[batch] = self._in_batch[batch] - 1
                if not left:
                    self._closers.append(number)
                    self._in_bucket[self._batches[batch].bucket] -= 1
                    self._on_batch(self._batches[batch], number)

    def _write_off(self, suspects: Sequence[int]) -> None:
        """Stop buckets from waiting for gradients that this backward will not produce.

        The engine cannot see inside a reentrant checkpoint. A gradient that comes after all is reduced late,
        and is waited for from then on.
        """
        for number in suspects:
            parameter = self._parameters[number]
            if number in self._unpredictable or self._batch_of[number] < 0:
                continue
            if parameter.grad is not None and len(post_accumulate_hooks(parameter)) > 1:
                continue  # if it came after all, the user's hook would miss what is there already
            if not (parameter.requires_grad and will_accumulate(accumulator(parameter))):
                self._expected[number] = 0
                self._written_off.append(number)
                batch = self._batch_of[number]
                self._in_batch[batch] -= 1
                self._in_bucket[self._batches[batch].bucket] -= not self._in_batch[batch]


def _ignore(batch: Batch, last: int) -> None:
    pass
