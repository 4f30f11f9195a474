"""Whether one module's gradients are reduce-scattered, and which of them every rank needs whole.

A gradient that is needed whole is gathered as backward ends. If that is true of many, the module goes back to
all-reduce, which overlaps with backward. All ranks must choose alike, so everything here changes only after
a control round: at the end of backward, or in the optimizer's step.
"""

import math
import sys
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch

from gradhooks._torch import dtensor
from gradhooks._torch.autograd import in_backward
from gradhooks.buckets.layout import Bucket, Form
from gradhooks.codecs import Codec
from gradhooks.comm.communicator import Communicator
from gradhooks.observe.scaler import has_scaled_a_loss
from gradhooks.reducer.scatter.parcel import ParcelLayout
from gradhooks.sharded.publication import Publication
from gradhooks.sharded.split import split_evenly
from gradhooks.sharded.value import ShardedValue
from gradhooks.telemetry.places import frames, users_line

_MOST_WHOLE = 0.25  # of the gradients' bytes
_OFTEN, _WITHIN = 3, 100  # a gradient that was fetched in that many of so many steps is read often
_FIRST_RETRY = 500  # steps after which those are scattered again, since a read of a whole one cannot be seen
_MOST_ORDERS = 4
_BACKWARD = (
    "a backward that finds earlier gradients still in use, as when the loop accumulates without no_sync"
)


class Reads:
    """What the loop has asked of this rank's scattered gradients since the last backward."""

    def __init__(self) -> None:
        self.fetched: set[int] = set()  # parameter numbers
        self.first_by: str | None = None  # the line of the script
        self.orders: set[float] = set()  # of the norms that were not at hand


class GradientShares(Publication):
    """One backward's. A share's name is its parameter's number."""

    def __init__(self, comm: Communicator, reads: Reads) -> None:
        super().__init__(comm, "the gradients", keeps_copies=True)
        self._reads = reads

    def before_fetching(self, names: Collection[str]) -> None:
        """The optimizer's step is not blamed, since it fetches only what a peer's script has."""
        self._reads.fetched.update(map(int, names))
        callers = (frame.f_globals.get("__name__") for frame in frames(sys._getframe()))
        if self._reads.first_by is None and "gradhooks.optim.stepper" not in callers:
            self._reads.first_by = _BACKWARD if in_backward() else users_line(sys._getframe())[-200:]


class Fallback(NamedTuple):
    """Some gradients have just been found to be read often."""

    numbers: list[int]
    line: str


class ScatterPolicy:
    def __init__(
        self,
        world: int,
        parameters: Sequence[torch.Tensor],
        forms: Sequence[Form],
        sparse: Collection[int],
        codec: Codec | None,
        is_wanted: bool,
    ) -> None:
        """`is_wanted` says whether the config asks for it, and no communication hook is in the way.

        `sparse` has the ids of the sparse embeddings, which no bucket carries.
        """
        self._world, self._wire = world, codec.cast_dtype() if codec else None
        self.is_possible = (
            is_wanted
            and world > 1
            and (codec is None or self._wire is not None)
            and all(type(p) is torch.nn.Parameter or dtensor.is_dtensor(p) for p in parameters)
        )
        forms = forms if self.is_possible else []
        self.splits = [split_evenly(form.shape, form.strides, world, False) for form in forms]
        self._sizes = [
            0 if id(parameter) in sparse else form.shape.numel() * form.kind.dtype.itemsize
            for parameter, form in zip(parameters, forms, strict=False)
        ]
        self._needed = {
            n for n, f in enumerate(forms) if f.shape.numel() < 2 or dtensor.is_dtensor(parameters[n])
        }
        self._read_often: set[int] = set()
        self._read_at: dict[int, deque[int]] = {}  # by parameter number, the latest steps that fetched it
        self._steps, self._retry_at, self._retry_after = 0, 0, _FIRST_RETRY
        self._layouts: weakref.WeakKeyDictionary[Bucket, ParcelLayout] = weakref.WeakKeyDictionary()
        self._handed_out: deque[list[weakref.ref[ShardedValue]]] = deque()  # by the latest backwards
        self.reads = Reads()
        self.orders = {2.0}  # of the norms that every rank gets after each backward
        self._choose()

    def layout_of(self, bucket: Bucket) -> ParcelLayout:
        if bucket not in self._layouts:
            self._layouts[bucket] = ParcelLayout(bucket, self.splits, self._world, self._wire)
        return self._layouts[bucket]

    def require_whole(self, numbers: Iterable[int]) -> None:
        """Collective, between passes. An optimizer, or a CUDA graph, needs these whole from now on."""
        if self.is_possible and (new := set(numbers) - self._needed):
            self._needed |= new
            self._choose()

    def handed_out(self, values: Iterable[ShardedValue]) -> None:
        self._handed_out.append(list(map(weakref.ref, values)))

    def before_report(self) -> tuple[set[int], list[str], list[float]]:
        """Returns what has been read since the last report: gradients, the first line, and orders of norms.

        The script may keep a gradient for one more backward at no cost. One that it keeps longer is fetched,
        or it would hold a share of every gradient on every rank.
        """
        while len(self._handed_out) > self.is_on:
            for value in filter(None, (reference() for reference in self._handed_out.popleft())):
                if value.publication is not None:
                    value.let_go()
        reads = self.reads
        if self.is_on and math.inf not in self.orders and has_scaled_a_loss():
            reads.orders.add(math.inf)  # it shows whether a gradient is finite, which a GradScaler will ask
        found = reads.fetched, [reads.first_by] if reads.first_by else [], sorted(reads.orders)
        reads.fetched, reads.first_by = set(), None
        reads.orders.clear()
        return found

    def add_orders(self, orders: Sequence[float]) -> None:
        """Collective, with those that any rank has reported."""
        self.orders.update(sorted(set(orders) - self.orders, reverse=True)[: _MOST_ORDERS - len(self.orders)])

    def review(self, fetched: Sequence[int], lines: Sequence[str]) -> Fallback | None:
        """Collective, after a step, with the reads that any rank has reported."""
        self._steps += 1
        if self._read_often and self._steps >= self._retry_at:
            self._read_often, self._retry_after = set(), 2 * self._retry_after
            self._choose()
        often = []
        for number in fetched:
            steps = self._read_at.setdefault(number, deque(maxlen=_OFTEN))
            steps.append(self._steps)
            if len(steps) == _OFTEN and steps[-1] - steps[0] <= _WITHIN and number not in self.whole:
                often.append(number)
        if not often:
            return None
        self._read_often.update(often)
        self._retry_at = self._steps + self._retry_after
        self._choose()
        return Fallback(often, lines[0] if lines else "the optimizer's step")

    def _choose(self) -> None:
        self.whole = self._needed | self._read_often
        whole_bytes = sum(map(self._sizes.__getitem__, self.whole))
        self.is_on = self.is_possible and whole_bytes <= _MOST_WHOLE * sum(self._sizes)
