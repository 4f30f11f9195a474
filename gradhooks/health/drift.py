"""Notice replicas whose weights differ, or that take optimizer steps that their peers do not."""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradhooks._torch.ddp import plain_torch
from gradhooks.comm.broadcast import is_resident
from gradhooks.comm.control import ControlPlane
from gradhooks.comm.stream import Clock, Readback
from gradhooks.errors import DriftError, contrast, name_ranks
from gradhooks.hooks.reduce_hooks import find_wrapper_hook

Weights = Mapping[str, torch.Tensor]
NOT_READY = -1
"""In place of a digest."""
_WAY_OUT = "If they are meant to differ, set watchdog.check_weights_every = 0."


def check_weights(control: ControlPlane, weights: Weights, step: int) -> None:
    """Collective, and waits for the device."""
    _compare(control, list(weights), _checksums(weights).tolist() if weights else [], step)


class DriftCheck:
    """The periodic check. Under CUDA a checksum reaches the host some steps later, at each rank's pace."""

    def __init__(self) -> None:
        self._optimizer_steps: Counter[int] = Counter()  # by optimizer, since the last synchronised backward
        self._under_way: tuple[Readback, int] | None = None  # and the step at which it began
        _count_optimizer_steps()

    def optimizer_stepped(self, optimizer: object) -> None:
        self._optimizer_steps[id(optimizer)] += 1

    def take_optimizer_steps(self) -> int:
        """How often the busiest optimizer has stepped since the last call."""
        steps, self._optimizer_steps = self._optimizer_steps, Counter()
        return max(steps.values(), default=0)

    def start(self, weights: Weights, clock: Clock, step: int) -> None:
        if self._under_way is None and weights:
            self._under_way = Readback(_checksums(weights), clock), step

    def cancel(self) -> None:
        self._under_way = None

    def digest(self) -> int:
        """Of this rank's checksums, for its report."""
        sums = self._under_way[0].value() if self._under_way else None
        return NOT_READY if sums is None else zlib.crc32(repr(sums).encode())

    def review_digests(self, control: ControlPlane, digests: Sequence[int], names: Sequence[str]) -> None:
        """Collective. `digests` are the different ones that the ranks reported."""
        if self._under_way is not None and NOT_READY not in digests:
            (readback, step), self._under_way = self._under_way, None
            if len(digests) > 1:
                _compare(control, names, readback.value(), step)


def review_optimizer_steps(control: ControlPlane, mine: int, weights: Weights, step: int) -> None:
    """Collective, once the ranks have reported different counts."""
    counts = control.all_gather_object("checking weights", mine)
    if max(counts) > min(step, 1):
        raise DriftError(
            f"the replicas are drifting apart: before step {step} the optimizer had stepped "
            f"{contrast([f'{count} times' for count in counts])}. A rank stepped on a loss that never "
            f"touched the model, so its peers were left out. Take that step on all ranks or on none. "
            f"{_WAY_OUT}"
        )
    check_weights(control, weights, step + 1)


def _checksums(weights: Weights) -> torch.Tensor:
    """For each weight, the wrapping sum of its bits, on the first one's device."""
    sums, device = [], next(iter(weights.values())).device
    with plain_torch():
        for weight in weights.values():
            values = weight.detach().reshape(-1) if is_resident(weight) else weight.new_empty(0)
            word = {1: torch.uint8, 2: torch.int16}.get(values.element_size(), torch.int32)
            sums.append(values.contiguous().view(word).sum(dtype=word).to(device, torch.int32))
        return torch.stack(sums)


def _compare(control: ControlPlane, names: Sequence[str], mine: list[int], step: int) -> None:
    for name, *sums in zip(names, *control.all_gather_object("checking weights", mine), strict=True):
        if len(set(sums)) > 1:
            usual = Counter(sums).most_common(1)[0][0]
            odd = [rank for rank, value in enumerate(sums) if value != usual]
            raise DriftError(
                f"the replicas' weights differ at step {step}: {name!r} on {name_ranks(odd)} is not "
                f"what it is on rank {sums.index(usual)}. A rank has changed its weights, or stepped its "
                f"optimizer, on its own. {_WAY_OUT}"
            )


@cache
def _count_optimizer_steps() -> None:
    register_optimizer_step_post_hook(_note_step)


def _note_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    ends = (p for group in optimizer.param_groups for p in group["params"][:1] + group["params"][-1:])
    for owner in {hook.owner for hook in map(find_wrapper_hook, ends) if hook}:
        owner.optimizer_stepped(optimizer)
