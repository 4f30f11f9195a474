"""Compare the replicas' weights once more when the job ends.

Ranks end at their own pace, and some may have deleted the model long before. So this calls no collective.
Each rank leaves a summary of its weights in the job's store, and compares it with the first that was left
there.

A script may well change the weights on one rank after training, as when rank 0 loads the best checkpoint or
an average. So ranks are compared only with those that have done as much to their weights since the last step.
"""

import ctypes
import json
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from gradhooks.comm.checksum import checksums
from gradhooks.comm.communicator import Communicator
from gradhooks.comm.stream import Clock, Readback
from gradhooks.errors import DriftError
from gradhooks.plan import summarize
from gradhooks.replica.drift import WAY_OUT, Weights, rounding_unit
from gradhooks.replica.step_check import first_difference, step_check_of
from gradhooks.telemetry.events import report

_DEVICE_SECONDS = 10.0
_PEERS_SECONDS = 2.0  # a rank that ends later than this compares for itself
_CAUSE = (
    "A rank has changed its weights, or stepped its optimizer, on its own, or on gradients that were not "
    "reduced, such as those from autograd.grad or from a backward inside no_sync."
)


class Summary:
    """Of one wrapper's weights on this rank. Making it does not wait for the device."""

    def __init__(
        self, weights: Weights, edits: int, has_moved: torch.Tensor, steps: int, clock: Clock
    ) -> None:
        """`edits` and `has_moved` say what the script has done to the weights since its last step."""
        self._edits, self._steps = edits, steps
        self._groups, sums = checksums(weights)
        self._names = [name for group in self._groups for name in group]
        self._units = [rounding_unit(weights[name]) for name in self._names]
        totals = [total.to(sums.device) for name in self._names for total in _totals(weights[name].detach())]
        values = sums, torch.stack(totals), has_moved.to(sums.device)
        self._readbacks = [Readback(each, clock) for each in values]

    def read(self, deadline: float) -> tuple[str, dict[str, Any]] | None:
        """What two ranks must share to be compared, and what to compare. None if the device is stuck."""
        while None in (values := [each.value() for each in self._readbacks]):
            if time.monotonic() > deadline:
                return None
            time.sleep(0.001)
        sums, totals, has_moved = values
        return f"{self._steps}/{len(totals)}/{self._edits}/{has_moved}", {"sums": sums, "totals": totals}

    def difference(self, mine: Mapping[str, Any], theirs: Mapping[str, Any]) -> tuple[bool, str] | None:
        """Whether the two differ by more than rounding, and where. None if they are the same."""
        sums = zip(self._groups, mine["sums"], theirs["sums"], strict=False)
        suspects = [name for names, one, other in sums if one != other for name in names]
        if not suspects:
            return None
        ranks = f"on rank {mine['rank']} is not what it is on rank {theirs['rank']}"
        for number, (name, unit) in enumerate(zip(self._names, self._units, strict=True)):
            one, other = (each["totals"][2 * number : 2 * number + 2] for each in (mine, theirs))
            if name in suspects and not _are_close(one, other, unit):
                return True, f"{name!r} {ranks}"
        return False, f"one of {summarize(suspects)} {ranks}"


def _totals(weight: torch.Tensor) -> list[torch.Tensor]:
    """The sum of the absolute values, which sets the scale for rounding, and the sum of the values."""
    weight = torch.view_as_real(weight) if weight.is_complex() else weight
    wide = torch.promote_types(weight.dtype, torch.float32)
    return [torch.linalg.vector_norm(weight, 1, dtype=wide).double(), weight.sum(dtype=wide).double()]


def _are_close(one: Sequence[float], other: Sequence[float], unit: float) -> bool:
    if not math.isfinite(one[0]) or not math.isfinite(other[0]):
        return repr(one) == repr(other)
    return all(abs(a - b) <= unit * other[0] for a, b in zip(one, other, strict=True))


def compare(comm: Communicator, summaries: Mapping[int, Summary]) -> DriftError | None:
    """`summaries` go by the wrappers' numbers. Each rank calls this once, even if it has none."""
    store, deadline = dist.PrefixStore("end", comm.store), time.monotonic() + _DEVICE_SECONDS
    for number, summary in summaries.items():
        if (read := summary.read(deadline)) is None:
            continue
        mine = read[1] | {"rank": comm.global_rank}
        first = json.loads(store.compare_set(f"{number}/{read[0]}", "", json.dumps(mine)))
        if found := summary.difference(mine, first):
            if found[0]:
                store.compare_set("verdict", "", found[1])
            else:
                report("warning", f"the replicas' weights differ slightly at the end of the job: {found[1]}.")
    last_steps = dict(step_check_of(comm).unchecked(deadline))  # those of a sharded optimizer
    for key, numbers in last_steps.items():
        rank, theirs = json.loads(
            store.compare_set(f"step/{key}", "", json.dumps([comm.global_rank, numbers]))
        )
        if name := first_difference(numbers, theirs):
            store.compare_set(
                "verdict", "", f"{name} on rank {comm.global_rank} is not what it is on rank {rank}"
            )
    arrived, deadline = store.add("arrived", 1), time.monotonic() + _PEERS_SECONDS
    while (
        (summaries or last_steps)
        and arrived < comm.world
        and not store.check(["verdict"])
        and time.monotonic() < deadline
    ):
        time.sleep(0.005)
        arrived = store.add("arrived", 0)
    if not store.check(["verdict"]):
        return None
    where = store.get("verdict").decode()
    return DriftError(f"the replicas' weights differ at the end of the job: {where}. {_CAUSE} {WAY_OUT}")


def fail_at_exit() -> None:
    """Make the exit that is under way end with status 1, once Python has run its handlers."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
