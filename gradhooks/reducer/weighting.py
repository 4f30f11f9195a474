"""`model.weighted`: the mean over all items, of all ranks and micro-batches.

A backward adds `count / unit` times its gradient to `.grad`. The reduction averages that as it always does,
and sums the counts beside it. One multiplication then puts the true total in the place of `unit`.

The unit is a power of two near the last total, so that gradients keep their usual size in float16, and it
adds no rounding. All counts stay on the device.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import repeat
from typing import Protocol

import torch
from torch.nn.utils import get_total_norm
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from gradhooks._torch import dtensor
from gradhooks._torch.autograd import sparse_parts, version
from gradhooks._torch.capture import hidden_from_dynamo
from gradhooks._torch.ddp import plain_torch
from gradhooks.comm.stream import Channel
from gradhooks.errors import UnsupportedError
from gradhooks.reducer.backward_end import at_end_of_backward
from gradhooks.reducer.misweighted import CLEARED_EARLY, LEFT_OVER, UNFINISHED, Flag, MisweightedGradients
from gradhooks.reducer.precision import scale_all

Count = float | torch.Tensor
"""A tensor is one float64 on a device."""
MIXED = (
    "a weighted and an unweighted backward have added to the same gradients, which then have no mean. Weight "
    "each loss, or clear the gradients between them with model.zero_grad()."
)


class WeightedTensor(torch.Tensor):
    """A weighted loss, or what was computed from such losses alone."""


class Reached(Protocol):
    """A wrapper, as a weighted backward sees it."""

    in_pass: bool

    def all_parameters(self) -> Iterable[torch.Tensor]: ...


running: list["Weighting"] = []
"""That of the backward which is running, if it is weighted."""


class Weighting:
    def __init__(self, channel: Channel, device: torch.device) -> None:
        self._channel, self.device = channel, device
        # These are changed in place, so that a CUDA graph's replay carries them on.
        self._count, self._unit, self._next_unit = (
            torch.ones((), dtype=torch.float64, device=device) for _ in range(3)
        )
        self.has_common_unit = self._uses_common_unit = False
        self._left: list[tuple[torch.Tensor, int]] | None = None  # parameters, with their gradients' versions
        self._is_synchronised = False  # the latest weighted backward
        self._own: Sequence[torch.Tensor] = ()  # the parameters that the wrapper reduces
        self.outside = WeakIdKeyDictionary()  # parameters of no wrapper that a loss has ever depended on
        self._leaves = WeakIdKeyDictionary()  # all that this accumulation has reached, but for `_own`
        self.is_alone = True  # nothing else that the loss reaches could be reduced in a local backward
        self.misweighted = MisweightedGradients()
        self._others_left: dict[int, int] = {}  # by id, the versions of the gradients that it left in others
        self._stepped: dict[int, int] = {}  # by id, the versions of gradients that an optimizer has used
        self._reached: dict[Reached, list[torch.Tensor]] = {}  # by this accumulation, with their parameters
        self._masks: dict[int, RemovableHandle] = {}
        self._backwards = 0
        self._counted: Count = 0.0  # in the running backward
        self._is_empty: bool | torch.Tensor = False  # whether that is 0
        self._totals: torch.Tensor  # over ranks: the counts, the units, and how many are active
        self._factor: torch.Tensor | None = None

    def restart(self) -> None:
        """The gradients have been used, so the next backward counts from zero."""
        self._left = None

    def optimizer_stepped(self) -> None:
        self.restart()
        self._stepped = {id(p): version(p.grad) for p in (*self._own, *self._others()) if p.grad is not None}

    def awaits_reduction(self) -> bool:
        """In an unweighted backward: whether `.grad` still holds what local, weighted ones left there."""
        if not self._left or self._is_synchronised or any(p.grad is None for p, _ in self._left):
            return False
        return len(self._changed()) < len(self._left)

    def agree_on_unit(self, count: Count) -> None:
        """Collective, before the first synchronised backward, since no earlier total can give a unit."""
        with plain_torch():
            total = (self._count * (self._left is not None) + count).view(1)
            self._channel.submit(lambda transport: transport.all_reduce(total), "the first counts").wait()
            self._next_unit.copy_(_power_of_two(total[0] / self._channel.transports[0].world))
        self.has_common_unit = True

    # During backward.

    def begin(self, own: Sequence[torch.Tensor], join: Callable[[], bool], count: Count) -> None:
        """At the first weighted loss that a backward reaches. `join` says whether that is synchronised."""
        if running:
            raise UnsupportedError("the losses of one backward must all be weighted by the same wrapper")
        self._own, self._counted, self._factor = own, 0.0, None
        with plain_torch():
            begins = self._carry_count()
            parameters = [*own, *self._others()]
            earlier = self._gradients(parameters)
            self._mark_misweighted(parameters, begins)
        running.append(self)
        self.misweighted.is_in_backward = True
        try:
            synchronised = self._is_synchronised = join()
        finally:
            self._backwards += 1
            self._end_with_backward()
        with plain_torch():
            if not self.has_common_unit:
                is_private = self.is_alone and not synchronised  # or else it must be the same on all ranks
                self._next_unit.copy_(_power_of_two((self._count + count) * is_private))
                self.has_common_unit = synchronised
            if not self._uses_common_unit:
                scale_all(earlier, self._unit / self._next_unit)
                self._unit.copy_(self._next_unit)
        self._uses_common_unit = self.has_common_unit

    def add(self, count: Count) -> torch.Tensor:
        """Returns what this loss's gradient is to be multiplied by."""
        with plain_torch():
            self._count.add_(count)
            self._counted = self._counted + count
            self._mask([*self._own, *self._others()])
            return count / self._unit

    def reach(self, wrapper: Reached) -> None:
        if wrapper not in self._reached:
            self._reached[wrapper] = list(wrapper.all_parameters())
            if self._masks:
                self._mask(self._reached[wrapper])

    def cover(self, leaves: Iterable[torch.Tensor]) -> None:
        """The running backward is about to add to these gradients, which the wrapper does not reduce."""
        with plain_torch():
            new = [leaf for leaf in leaves if leaf not in self._leaves]
            self._leaves.update(dict.fromkeys(new, True))
            self._mark_left_over(new)
            if self._masks:
                self._mask(new)

    def send(self, active: bool) -> None:
        """Collective, once the ranks know that this step is weighted. One that has joined is not `active`."""
        totals = torch.stack([self._count, self._unit, torch.ones_like(self._unit)]).mul_(active)
        self._totals = totals
        self._channel.submit(lambda transport: transport.all_reduce(totals), "the counts")

    def factor(self) -> torch.Tensor:
        """With the transfers waited for: what turns the mean over ranks into the mean over items."""
        count, units, active = self._totals
        count, unit = count / self._channel.transports[0].world, units / active
        self._count.copy_(count)
        torch.where(count > 0, count, unit, out=self._unit)
        # It falls slowly, since one small batch is no sign that the next will be small.
        self._next_unit.copy_(_power_of_two(torch.maximum(self._unit, unit / 2)))
        self.has_common_unit, self._uses_common_unit, self._is_synchronised = True, False, True
        self._factor = unit / self._unit
        return self._factor

    def holds_any_gradient(self, parameters: Sequence[torch.Tensor]) -> bool:
        """This waits for the device, unless they are all None."""
        grads = self._gradients(parameters)
        return bool(grads and _any_nonzero(grads))

    def _carry_count(self) -> Flag:
        """Returns whether a new accumulation begins. The count goes on for as long as the gradients do.

        Whether those were zeroed in place shows only on the device.
        """
        left = self._left
        if left is None or any(p.grad is None for p, _ in left) or (self._is_synchronised and not left):
            self._count.zero_()
            self._reached, self._others_left = {}, {}
            self._leaves.clear()
            return True
        if suspects := self._changed() or (
            self._gradients(p for p, _ in left) if self._is_synchronised else []
        ):
            self._count.mul_(goes_on := _any_nonzero(suspects))
            return ~goes_on
        return False

    def _mark_misweighted(self, parameters: Sequence[torch.Tensor], begins: Flag) -> None:
        """At the start of a backward, for the parameters that are known to take part."""
        marks = self.misweighted
        marks.unmark(None if begins is True else UNFINISHED)
        if begins is True:
            self._mark_left_over(self._own)
            self.cover(list(self.outside))
        left = self._others_left
        for parameter in (p for p in parameters if id(p) in left):
            if (grad := parameter.grad) is None or version(grad) != left[id(parameter)]:
                is_clear = True if grad is None else ~self._is_nonzero(grad)
                marks.mark([parameter], CLEARED_EARLY, [(self._count != 0) & is_clear])
        if isinstance(begins, torch.Tensor) and (changed := set(map(id, self._changed()))):
            kept = [p for p in parameters if p.grad is not None and id(p.grad) not in changed]
            marks.mark(kept, LEFT_OVER, (begins & self._is_nonzero(_grad(p)) for p in kept))

    def _mark_left_over(self, entering: Sequence[torch.Tensor]) -> None:
        """The usual loop has cleared these, or zeroed them once since the step, and needs no kernel here."""
        held = (p for p in entering if p.requires_grad and p.grad is not None)
        suspects = [p for p in held if self._stepped.get(id(p)) != version(_grad(p)) - 1]
        self.misweighted.mark(suspects, LEFT_OVER, (self._is_nonzero(_grad(p)) for p in suspects))

    def _is_nonzero(self, grad: torch.Tensor) -> torch.Tensor:
        return _any_nonzero([grad]).to(self.device)

    def _changed(self) -> list[torch.Tensor]:
        return [p.grad for p, seen in self._left or () if p.grad is not None and version(p.grad) != seen]

    def _others(self) -> list[torch.Tensor]:
        """The parameters that the loss reaches and this wrapper does not reduce."""
        others = {id(p): p for group in (self.outside, self._leaves, *self._reached.values()) for p in group}
        for parameter in self._own if others else ():
            others.pop(id(parameter), None)
        return list(others.values())

    @staticmethod
    def _gradients(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        return [p.grad for p in parameters if p.requires_grad and p.grad is not None]

    def _mask(self, parameters: Iterable[torch.Tensor]) -> None:
        """Zero times NaN is NaN, so a count that may be 0 has to act on each parameter's gradient."""
        counted = self._counted
        self._is_empty = counted == 0
        for parameter in parameters if isinstance(counted, torch.Tensor) or not counted else ():
            if parameter.requires_grad and id(parameter) not in self._masks:
                self._masks[id(parameter)] = parameter.register_hook(self._masked)

    @hidden_from_dynamo
    def _masked(self, grad: torch.Tensor | None) -> torch.Tensor | None:
        empty = self._is_empty
        if grad is None or empty is False:
            return None

        def zero(values: torch.Tensor) -> torch.Tensor:
            return (
                torch.zeros_like(values) if empty is True else values.masked_fill(empty.to(values.device), 0)
            )

        if grad.is_sparse:
            indices, values = sparse_parts(grad)
            return torch.sparse_coo_tensor(indices, zero(values), grad.shape, check_invariants=False)
        if dtensor.is_dtensor(grad):
            return dtensor.distributed_like(grad, zero(dtensor.local(grad)))
        return zero(grad)

    @hidden_from_dynamo
    def _end(self, is_last: bool) -> None:
        """It goes behind the end callbacks that were queued after it, such as another wrapper's or DDP's."""
        if not is_last or any(wrapper.in_pass for wrapper in self._reached):
            self._end_with_backward(is_last=True)
            return
        self.abandon()
        with plain_torch():
            if self._factor is not None:
                scale_all(self._gradients(self._others()), self._factor)
            elif self._is_synchronised:  # the reduction has failed, and its gradients are lost
                return
            self._left = [(p, version(p.grad)) for p in self._own if p.grad is not None]
            others = [p for p in self._others() if p.requires_grad and p.grad is not None]
            self._others_left, self._stepped = {id(p): version(_grad(p)) for p in others}, {}
            if not self._is_synchronised:
                self.misweighted.mark(others, UNFINISHED, repeat(True))

    def _end_with_backward(self, is_last: bool = False) -> None:
        at_end_of_backward(partial(self._end, is_last), partial(self._raised, self._backwards))

    def _raised(self, backward: int) -> None:
        """A device's autograd thread may get here only after the loop has gone on."""
        if backward == self._backwards and self in running:
            self.abandon()

    def abandon(self) -> None:
        running.clear()
        self._left, self.misweighted.is_in_backward = None, False
        while self._masks:
            self._masks.popitem()[1].remove()


def forget_failed_backward() -> None:
    """Outside any backward."""
    for weighting in running.copy():
        weighting.abandon()


def _grad(parameter: torch.Tensor) -> torch.Tensor:
    assert parameter.grad is not None
    return parameter.grad


def _power_of_two(value: torch.Tensor) -> torch.Tensor:
    return torch.where(value > 0, value.log2().round().exp2(), 1.0)


def _any_nonzero(grads: Sequence[torch.Tensor]) -> torch.Tensor:
    values = [sparse_parts(grad)[1] if grad.is_sparse else dtensor.local(grad) for grad in grads]
    return get_total_norm([each.detach() for each in values if each.numel()], float("inf")) != 0
