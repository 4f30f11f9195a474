"""Notice replicas whose weights differ, or that take optimizer steps that their peers do not."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradhooks._torch.ddp import plain_torch
from gradhooks.errors import DriftError, name_ranks
from gradhooks.reduce_hook import find_reduce_hook
from gradhooks.reducer.agreement import contrast
from gradhooks.reducer.broadcast import is_resident
from gradhooks.transport.lane import Lane, Stamp

_WAY_OUT = "If they are meant to differ, set watchdog.check_weights_every = 0."


def checksums(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    """For each parameter, the wrapping sum of its bits, on the first one's device."""
    sums = []
    for parameter in parameters:
        values = parameter.detach().reshape(-1) if is_resident(parameter) else parameter.new_empty(0)
        word = {1: torch.uint8, 2: torch.int16}.get(values.element_size(), torch.int32)
        sums.append(values.contiguous().view(word).sum(dtype=word).to(parameters[0].device, torch.int32))
    return torch.stack(sums)


def compare(names: Sequence[str], everyone: Sequence[list[int]], step: int) -> None:
    for name, *sums in zip(names, *everyone, strict=True):
        if len(set(sums)) > 1:
            usual = Counter(sums).most_common(1)[0][0]
            odd = [rank for rank, value in enumerate(sums) if value != usual]
            raise DriftError(
                f"the replicas' weights differ at step {step}: {name!r} on {name_ranks(odd)} is not "
                f"what it is on rank {sums.index(usual)}. A rank has changed its weights, or stepped its "
                f"optimizer, on its own. {_WAY_OUT}"
            )


class DriftCheck:
    """The periodic check. Under CUDA a checksum reaches the host some steps later, at each rank's pace."""

    def __init__(self) -> None:
        self.optimizer_steps: Counter[int] = Counter()  # by optimizer, since the last synchronised backward
        self._mine: tuple[torch.Tensor, Stamp] | None = None
        self._received: dict[int, list[int]] = {}
        self._step: int | None = None  # when the check that is under way began
        _count_optimizer_steps()

    def start(self, parameters: Sequence[torch.Tensor], lane: Lane, step: int) -> None:
        if self._step is None and parameters:
            with plain_torch():
                self._mine = checksums(parameters).to("cpu", non_blocking=True), lane.now()
            self._step = step

    def cancel(self) -> None:
        self._mine, self._received, self._step = None, {}, None

    def report(self, lane: Lane) -> dict[str, Any]:
        ready = self._mine is not None and lane.passed(self._mine[1])
        sums = self._mine[0].tolist() if self._mine and ready else None
        return {"stepped": max(self.optimizer_steps.values(), default=0), "sums": sums}

    def review(self, reports: Sequence[Mapping[str, Any]], names: Sequence[str], step: int) -> bool:
        """Raise if the reports show drift. True if they give reason to compare the weights at once."""
        stepped = [report["stepped"] for report in reports]
        self._received.update({rank: r["sums"] for rank, r in enumerate(reports) if r["sums"] is not None})
        if self._step is not None and len(self._received) == len(reports):
            everyone, began = [self._received[rank] for rank in range(len(reports))], self._step
            self.cancel()
            compare(names, everyone, began)
        if len(set(stepped)) > 1 and max(stepped) > min(step, 1):
            raise DriftError(
                f"the replicas are drifting apart: before step {step} the optimizer had stepped "
                f"{contrast([f'{count} times' for count in stepped])}. A rank stepped on a loss that never "
                f"touched the model, so its peers were left out. Take that step on all ranks or on none. "
                f"{_WAY_OUT}"
            )
        return len(set(stepped)) > 1


@cache
def _count_optimizer_steps() -> None:
    register_optimizer_step_post_hook(_note_step)


def _note_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    ends = (p for group in optimizer.param_groups for p in group["params"][:1] + group["params"][-1:])
    for owner in {hook.owner for hook in map(find_reduce_hook, ends) if hook}:
        owner.optimizer_stepped(optimizer)
