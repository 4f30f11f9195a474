"""Notice replicas whose weights differ.

Checksums show whether any bit differs. Only then are the weights themselves compared, since a difference of
rounding size, as two kinds of GPU may give, is no reason to end a job.
"""

import random
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import torch

from gradhooks._torch import dtensor
from gradhooks._torch.autograd import versions
from gradhooks._torch.ddp import plain_torch
from gradhooks.comm.broadcast import broadcast, is_resident
from gradhooks.comm.checksum import checksums
from gradhooks.comm.communicator import Communicator
from gradhooks.comm.stream import Clock, Readback
from gradhooks.errors import DriftError
from gradhooks.telemetry.events import report

Weights = Mapping[str, torch.Tensor]
Suspects = dict[str, int]
"""The weights that may differ, each with a rank that holds the usual values."""
NOT_READY = -1
"""In place of a digest."""
_TOPIC = "checking weights"
_ON_ITS_OWN = "A rank has changed its weights, or stepped its optimizer, on its own."
WAY_OUT = "If they are meant to differ, set watchdog.check_weights_every = 0."
_MOST_COPIED_BYTES = 64 << 20


class _Gap(IntEnum):
    NONE = 0
    ROUNDING = 1
    LARGE = 2


@dataclass
class _Check:
    """A periodic check. It looks once for checksums, and if those differ, again to copy the suspects."""

    step: int
    suspects: Suspects = field(default_factory=dict)
    groups: list[list[str]] = field(default_factory=list)
    sums: Readback | None = None  # under CUDA they reach the host some steps later, at each rank's pace
    copies: Weights | None = None
    patience: int = 200  # chances to look that it lets pass, in case the optimizer never steps again


class DriftCheck:
    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._optimizer_steps: Counter[int] = Counter()  # by optimizer, since the last synchronised backward
        self._mark: list[int] = []  # changes when the weights are updated
        self.lone_updates = 0  # since the last synchronised backward
        self._check: _Check | None = None
        self._has_optimizer = self._has_backward = self._warned = False
        self.harmless_counts: list[int] = []  # unequal counts of steps, after which the weights were equal
        self._versions_at_step = 0
        self._samples: list[tuple[torch.Tensor, torch.Tensor]] = []  # a few weights, and their first values

    def optimizer_stepped(self, optimizer: object, weights: Sequence[torch.Tensor]) -> None:
        """`weights` is empty unless they are to be compared when the job ends."""
        self._optimizer_steps[id(optimizer)] += 1
        self._has_optimizer, self._versions_at_step = True, versions(weights)
        spread = {id(w): w for w in (*weights[:1], *weights[len(weights) // 2 :][:1], *weights[-1:])}
        self._samples = [
            (w, _first_values(w).clone()) for w in spread.values() if is_resident(dtensor.local(w))
        ]

    @property
    def has_seen_training(self) -> bool:
        return self._has_optimizer or self._has_backward or self.lone_updates > 1

    def edits_since_step(self, parameters: Sequence[torch.Tensor]) -> int:
        """How many in-place operations the weights have seen since the last step."""
        return versions(parameters) - self._versions_at_step

    def has_moved_since_step(self) -> torch.Tensor:
        """An average of the weights is usually copied in through `.data`, which only the values show."""
        moved = [_first_values(weight).to(values).ne(values).any() for weight, values in self._samples]
        return (
            torch.stack([each.to(moved[0].device) for each in moved]).any() if moved else torch.tensor(False)
        )

    def release(self) -> None:
        self._samples = []

    def restart_count(self, parameters: Sequence[torch.Tensor]) -> int:
        """At each backward. Returns how many steps the optimizers have taken since the last."""
        steps, self._optimizer_steps = self._optimizer_steps, Counter()
        self.was_updated(parameters)
        self.lone_updates, self._has_backward = 0, True
        if not self._has_optimizer:  # the script steps by hand
            self._versions_at_step = self._mark[1]
        return steps.total()

    def was_updated(self, parameters: Sequence[torch.Tensor]) -> bool:
        """Since the last call or backward, by an optimizer or by hand."""
        earlier = self._mark
        self._mark = [self._optimizer_steps.total(), versions(parameters)]
        return self._mark != earlier

    def check_now(self, weights: Weights, step: int, cause: str = _ON_ITS_OWN) -> None:
        """Collective, and waits for the device."""
        if weights:
            groups, sums = checksums(weights)
            self._compare(weights, self._suspects(groups, sums.tolist()), step, cause)

    # The periodic check.

    def request(self, step: int) -> None:
        self._check = self._check or _Check(step)

    def cancel(self) -> None:
        self._check = None

    def needs_weights(self, stepped: bool = False) -> bool:
        """At a forward after an update, or at the end of a backward, before which an optimizer `stepped`.

        Where there is an optimizer, only its step shows that the weights are at rest.
        """
        check = self._check
        if check is None or check.sums is not None or check.copies is not None:
            return False
        check.patience -= 1
        return bool(stepped or self._optimizer_steps) or not self._has_optimizer or check.patience < 0

    def read_weights(self, weights: Weights, clock: Clock) -> None:
        """Best just after an update: before one, a method such as SAM may have moved each rank's weights."""
        check = self._check
        assert check is not None
        if check.suspects:
            with plain_torch():
                check.copies = {name: weights[name].detach().clone() for name in check.suspects}
        elif weights:
            check.groups, sums = checksums(weights)
            check.sums = Readback(sums, clock)

    def digest(self) -> int:
        """Of what this rank has seen, for its report."""
        check = self._check
        if check is not None and check.copies is not None:
            return 0
        sums = check.sums.value() if check and check.sums else None
        return NOT_READY if sums is None else zlib.crc32(repr(sums).encode())

    def review_digests(self, digests: Sequence[int], weights: Weights) -> None:
        """Collective. `digests` are the different ones that the ranks reported, once all are ready."""
        check = self._check
        if check is None:
            return
        self._check = None
        if check.copies is not None:
            self._compare(check.copies, check.suspects, check.step, _ON_ITS_OWN)
        elif len(digests) > 1 and check.sums is not None:
            suspects = self._suspects(check.groups, check.sums.value())
            self._check = _Check(check.step, _some_of(suspects, weights, check.step))

    def _suspects(self, groups: Sequence[Sequence[str]], mine: list[int]) -> Suspects:
        suspects: Suspects = {}
        for names, *sums in zip(groups, *self._comm.control.all_gather_object(_TOPIC, mine), strict=True):
            if len(set(sums)) > 1:
                suspects |= dict.fromkeys(names, sums.index(Counter(sums).most_common(1)[0][0]))
        return suspects

    def _compare(self, weights: Weights, suspects: Suspects, step: int, cause: str) -> None:
        if not suspects:
            return
        gap, where, odd = self._largest_gap(weights, suspects)
        if gap == _Gap.LARGE:
            raise DriftError(f"the replicas' weights differ at step {step}: {where}. {cause} {WAY_OUT}")
        if gap == _Gap.ROUNDING and not self._warned:
            self._warned = True
            if self._comm.rank == 0:
                text = f"the replicas' weights differ by rounding at step {step}: {where}."
                report("warning", f"{text} Training goes on, unless that grows.", odd)

    def _largest_gap(self, weights: Weights, suspects: Suspects) -> tuple[int, str, list[int]]:
        """Its size, where it is in words, and the global ranks that have it."""
        comm, mine = self._comm, []
        with plain_torch():
            for name, root in suspects.items():
                theirs = weights[name].detach().clone()
                broadcast(comm, [theirs], root)
                mine.append(_gap(weights[name].detach(), theirs))
        everyone = zip(suspects, *comm.control.all_gather_object(_TOPIC, mine), strict=True)
        name, *gaps = max(everyone, key=lambda row: max(row[1:]))
        odd = [rank for rank, gap in enumerate(gaps) if gap == max(gaps)]
        where = (
            f"{name!r} on {comm.members.name(*odd)} is not what it is on {comm.members.name(suspects[name])}"
        )
        return max(gaps), where, comm.members.of(odd)


def _first_values(weight: torch.Tensor) -> torch.Tensor:
    values = dtensor.local(weight).detach()
    return values[(0,) * (values.dim() - 1)][:16] if values.dim() else values


def rounding_unit(weight: torch.Tensor) -> float:
    """The largest relative difference that counts as rounding."""
    return torch.finfo(weight.dtype).eps * (2 if weight.element_size() < 4 else 64)


def _gap(mine: torch.Tensor, theirs: torch.Tensor) -> _Gap:
    """Rounding is measured at each value's own size, or at the tensor's usual size if that is larger."""
    narrow, unit = mine.element_size() < 4, rounding_unit(mine)
    mine, theirs = (mine.float(), theirs.float()) if narrow else (mine, theirs)
    same = mine.eq(theirs) | (mine.isnan() & theirs.isnan())
    if same.all():
        return _Gap.NONE
    size = theirs.abs().nan_to_num_(0, 0)
    close = (mine - theirs).abs() <= size.clamp(min=size.mean()) * unit
    return _Gap.ROUNDING if (same | close).all() else _Gap.LARGE


def _some_of(suspects: Suspects, weights: Weights, seed: int) -> Suspects:
    """As many as can be copied at little cost, and others at the next check."""
    chosen, nbytes = set(), 0
    for name in random.Random(seed).sample(list(suspects), len(suspects)):
        if nbytes < _MOST_COPIED_BYTES:
            chosen.add(name)
            nbytes += weights[name].nbytes
    return {name: root for name, root in suspects.items() if name in chosen}
