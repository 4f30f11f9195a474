"""One wrapper's gradients through one backward pass: from its hooks to its buckets, and back to `.grad`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gradhooks._torch.autograd import accumulator, post_accumulate_hooks, will_accumulate
from gradhooks.bucket import Bucket, Slot, gradient_of
from gradhooks.embedding_hook import EmbeddingHook
from gradhooks.matrix_hook import MatrixHook
from gradhooks.reduce_hook import NEVER, ReduceHook
from gradhooks.reducer.remainders import Form, Remainders, form_of

_VARIED_MEMORY = 50  # passes for which a missing gradient makes us ask the engine what to expect


class Gradients:
    def __init__(self, hooks: Sequence[ReduceHook]) -> None:
        self.hooks = list(hooks)  # in the module's order, which numbers them in reports
        self.tables = [hook for hook in hooks if isinstance(hook, EmbeddingHook)]
        # Products are tapped on CPU only. On CUDA a tap would spend host time to save a cheap device copy.
        self.matrices = [hook for hook in hooks if isinstance(hook, MatrixHook) and hook.parameter.is_cpu]
        self.buckets: list[Bucket] = []
        self.queue: list[Bucket] = []  # those that travel
        self._numbers: dict[Slot, int] = {hook: number for number, hook in enumerate(hooks)}
        self._parameters = [hook.parameter for hook in hooks]
        self._queued: list[ReduceHook] = []
        self._first_pass = True
        self._varied = 0
        self._written_off: set[ReduceHook] = set()
        self._unused: set[Slot] = set()  # no rank had a gradient for their buckets

    def use(self, buckets: list[Bucket]) -> None:
        for bucket in self.buckets:
            bucket.release()
        self.buckets, self.queue = buckets, [bucket for bucket in buckets if bucket.split != "rows"]
        _assign_tracks(self.queue)
        queued = {slot for bucket in self.queue for slot in bucket.slots}
        self._queued = [hook for hook in self.hooks if hook in queued]
        for hook in self.hooks:
            hook.expected = hook.waiting = (
                (hook.expected if hook.expected < NEVER else 1) if hook in queued else NEVER
            )

    def release(self) -> None:
        """Remove the hooks, and let go of the parameters and the memory."""
        for hook in self.hooks:
            hook.handle.remove()
        for bucket in self.buckets:
            bucket.release()
        self.hooks, self.tables, self.matrices, self._queued = [], [], [], []
        self._parameters, self._numbers, self._unused = [], {}, set()

    def hold_back(self) -> None:
        """Let no hook fill a bucket during this pass."""
        for hook in self.hooks:
            hook.waiting = NEVER

    def prepare(self, in_backward: bool) -> None:
        """At the start of a pass."""
        for table in self.tables:
            table.clear()
        if self._first_pass:
            # Nothing says yet how many parts a gradient comes in, and a user's hook must see their sum.
            for hook in self._queued:
                if len(post_accumulate_hooks(hook.parameter)) > 1:
                    hook.expected = hook.waiting = NEVER
        elif self._varied and in_backward:
            self._write_off_unused()

    def _write_off_unused(self) -> None:
        """Stop buckets from waiting for gradients that this backward will not produce.

        The engine cannot see inside a reentrant checkpoint. A gradient that comes after all is reduced late,
        and is waited for from then on.
        """
        for hook in self._queued:
            parameter = hook.parameter
            if hook.unpredictable or (parameter.requires_grad and will_accumulate(accumulator(parameter))):
                continue
            hook.waiting = 0
            hook.batch.pending -= 1
            hook.bucket.pending -= not hook.batch.pending
            self._written_off.add(hook)

    def report(self) -> dict[str, Any]:
        """Seal the buckets, and say what is missing from them and what lies outside."""
        for bucket in self.queue:
            bucket.seal()
        grads = map(gradient_of, self._parameters)
        return {
            "absent": [self._numbers[slot] for bucket in self.queue for slot in bucket.absent],
            "outside": [[number, form_of(grad)] for number, grad in enumerate(grads) if grad is not None],
            "rows": [sum(map(len, table.ids)) for table in self.tables],
            "missed": [table.name for table in self.tables if table.missed],
        }

    def unsent(self, reports: Sequence[Mapping[str, Any]], even_if_empty: bool) -> list[Bucket]:
        """The buckets that have yet to leave, and that hold something on some rank."""
        nowhere = set(reports[0]["absent"]).intersection(*(report["absent"] for report in reports))
        self._unused = {self.hooks[number] for number in nowhere}
        waiting = [bucket for bucket in self.queue if bucket.transfer is None]
        return [bucket for bucket in waiting if even_if_empty or not self._unused.issuperset(bucket.slots)]

    def send_remainders(self, reports: Sequence[Mapping[str, Any]], remainders: Remainders) -> None:
        forms: dict[int, list[Form]] = {}
        for rank, report in enumerate(reports):
            for number, form in report["outside"]:
                forms.setdefault(number, [None] * len(reports))[rank] = form
        remainders.send_gradients({self.hooks[number]: forms[number] for number in sorted(forms)})
        for index, table in enumerate(self.tables):
            if any(counts := [report["rows"][index] for report in reports]):
                remainders.send_rows(table, counts)

    def deliver(self, remainders: Remainders, factor: float) -> None:
        """With all transfers done, put each mean in `.grad`. A parameter that no rank used keeps None."""
        whole = remainders.results(self._base)
        unused = self._unused
        for hook in self._queued:
            if not unused or hook not in unused:
                hook.parameter.grad = hook.view
        for slot, grad in whole.items():
            slot.parameter.grad = grad
        for hook in self.hooks:
            if factor != 1 and hook.parameter.grad is not None:
                hook.parameter.grad.mul_(factor)
            if hook.graph is not None:
                with torch.enable_grad():
                    hook.parameter.grad = _MeanWithHistory.apply(hook.graph, hook.parameter.grad)
                hook.graph = None

    def _base(self, slot: Slot, dense: bool) -> torch.Tensor | None:
        bucket: Bucket | None = getattr(slot, "bucket", None)
        if bucket is None or (not dense and (bucket.split == "rows" or slot in self._unused)):
            return None
        if bucket.split == "rows":
            bucket.claim()
            bucket.route.lane.before_fill(())
        return slot.view.zero_() if bucket.split == "rows" or slot in self._unused else slot.view

    def reset(self, learn: bool) -> None:
        """Get ready for the next pass, expecting of each gradient what it did in this one."""
        self._varied = max(0, self._varied - 1)
        written_off = self._written_off
        for hook in self.hooks:
            if (
                learn
                and (hook.waiting or written_off)
                and hasattr(hook, "bucket")
                and hook.bucket.split != "rows"
            ):
                self._learn(hook)
            hook.waiting = hook.expected
        for bucket in self.buckets:
            bucket.reset()
        for table in self.tables:
            table.ids, table.rows = [], []
        written_off.clear()
        self._first_pass = self._first_pass and not learn

    def _learn(self, hook: ReduceHook) -> None:
        arrivals = (0 if hook in self._written_off else hook.expected) - hook.waiting
        if not arrivals:
            self._varied = _VARIED_MEMORY
        elif hook in self._written_off:
            hook.unpredictable = True
        hook.expected = max(1, arrivals)


def _assign_tracks(queue: Sequence[Bucket]) -> None:
    """Give each bucket the track that has had the fewest bytes, so that none waits behind a large one."""
    loads: Counter[int] = Counter()
    for bucket in queue:
        bucket.track = min(range(len(bucket.route.transports)), key=loads.__getitem__)
        loads[bucket.track] += bucket.nbytes


class _MeanWithHistory(torch.autograd.Function):
    """Under `create_graph`: the mean's value with the local gradient's history.

    A later backward through it is averaged again, which makes it the exact gradient through the mean.
    """

    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, mean: torch.Tensor) -> torch.Tensor:
        return mean.clone()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grads[0], None
