"""One optimizer's parameters in one process group: who owns them, and how the ranks keep in step."""

import weakref
import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from gradhooks._torch import dtensor
from gradhooks.comm.communicator import Communicator
from gradhooks.errors import MismatchError
from gradhooks.hooks.reduce_hooks import find_wrapper_hook
from gradhooks.optim.gather import Gather, GatherBucket
from gradhooks.optim.kinds import Grain
from gradhooks.optim.partition import Partition, into_buckets
from gradhooks.optim.published import PublishedState
from gradhooks.optim.share import Share, size_of
from gradhooks.reducer import loop
from gradhooks.reducer.replica import Replica

_TOPIC = "the optimizer's step"
_KEPT_VERSIONS = 3  # a script that loads many checkpoints between two steps must not fill the device
# For each group: its sharded steps, and how often each layout's state was replaced since the last of them.
_steps: weakref.WeakKeyDictionary[Communicator, int] = weakref.WeakKeyDictionary()
_loads: weakref.WeakKeyDictionary[Communicator, Counter[int]] = weakref.WeakKeyDictionary()


class Sharding:
    def __init__(self, comm: Communicator, first: int) -> None:
        """`first` chooses the rank that wins ties."""
        self.comm, self.gather = comm, Gather()
        self.shares: list[Share] = []
        self.divided: list[Share] = []  # those whose state was not whole in the current version
        self.versions: list[str] = []  # of the state, with the current one last. All ranks name them alike
        self._partition, self._layout = Partition(comm.world, first), 0
        self._backwards: dict[Replica, int] = {}  # each one's count at the last step
        self._stepped: set[Share] = set()
        self._order: list[int] = []
        self._was_captured = False

    def add(self, replica: Replica, parameters: Mapping[str, torch.Tensor], grain: Grain) -> list[Share]:
        """Local: find owners for these, which are in the module's order. Earlier ones keep theirs."""
        config, sizes = replica.config.optimizer, list(map(size_of, parameters.values()))
        buckets = into_buckets(sizes, self.comm.world)
        if grain is Grain.TENSOR:
            pieces = dict(enumerate(self._partition.whole(sizes)))
        else:
            splits = (
                zip(run, self._partition.split([sizes[n] for n in run]), strict=True) for run in buckets
            )
            pieces = {place: own for split in splits for place, own in split}
        prefix = f"{replica.number}:" if any(share.name in parameters for share in self.shares) else ""
        shares = [
            Share(parameter, prefix + name, pieces[place], self.comm.rank, config.master_weights)
            for place, (name, parameter) in enumerate(parameters.items())
        ]
        self.shares += shares
        self.gather.buckets += [
            GatherBucket(replica, [shares[n] for n in b], config.overlap) for b in buckets
        ]
        self._layout = zlib.crc32(repr([(each.name, each.pieces) for each in shares]).encode(), self._layout)
        return shares

    def catch_up(self) -> None:
        """Finish the last gather, and follow parameters that a newer wrapper has taken over."""
        self.gather.finish()
        for bucket in self.gather.buckets:
            hook = find_wrapper_hook(bucket.shares[0].parameter)
            if hook and isinstance(hook.owner, Replica) and hook.owner.comm is self.comm:
                bucket.replica = hook.owner
        self._backwards = {b.replica: self._backwards.get(b.replica, 0) for b in self.gather.buckets}

    def await_peers_kernels(self) -> None:
        """A replayed step publishes nothing. Its gather ends only once every owner has stepped."""
        if self._was_captured:
            for device in {share.parameter.device for share in self.shares}:
                torch.cuda.synchronize(device)

    def has_new_gradients(self) -> bool:
        """Whether a synchronised backward has run since the last step."""
        return any(replica.steps != steps for replica, steps in self._backwards.items())

    # A step.

    def begin_step(self, kind: str, rates: Sequence[str]) -> None:
        """Collective. No rank changes its share until all are here, so a peer can read it until then."""
        has_grad = [share.parameter.grad is not None for share in self.shares]
        self._stepped = {share for share, has in zip(self.shares, has_grad, strict=True) if has}
        facts = {
            "the optimizer is": f"{kind} over {len(self.shares)} tensors (layout {self._layout:08x})",
            "the gradients are": f"{len(self._stepped)} tensors (set {zlib.crc32(bytes(has_grad)):08x})",
            "the learning rates are": ", ".join(rates),
        }
        mine = [[zlib.crc32(repr(facts).encode())], self._doubts_gradients(), self.gather.order_of_use()]
        meet = partial(self.comm.control.all_reduce_object, _TOPIC, mine, _merge)
        digests, doubted, self._order = loop.timed_wait("gather", meet)
        if len(digests) > 1:
            self._name_difference(facts)
        if doubted:
            self._compare_gradients()
        self._backwards = {replica: replica.steps for replica in self._backwards}
        self._outdate(kept=0)
        assert self.comm.state_server is not None
        self.comm.state_server.drop_outdated()

    def end_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Collective, once this rank has stepped its share."""
        _steps[self.comm], _loads[self.comm] = _steps.get(self.comm, 0) + 1, Counter()
        self._publish(optimizer, f"step {_steps[self.comm]}")
        self._was_captured |= (capturing := self.comm.is_capturing())
        self.gather.start(self._order, self._stepped, may_overlap=not capturing)

    def state_replaced(self, optimizer: torch.optim.Optimizer) -> None:
        """Local. A peer that is still reading the earlier state gets that."""
        loads = _loads.setdefault(self.comm, Counter())
        loads[self._layout] += 1
        self._outdate(kept=_KEPT_VERSIONS - 1)
        self._publish(
            optimizer, f"load {loads[self._layout]} of {self._layout} after {_steps.get(self.comm, 0)}"
        )

    def notice_replacement(self, optimizer: torch.optim.Optimizer) -> None:
        """A script may assign `optimizer.state`, to reset it."""
        if not self._published.is_of(optimizer.state):
            self.state_replaced(optimizer)

    def _publish(self, optimizer: torch.optim.Optimizer, version: str) -> None:
        assert self.comm.state_server is not None
        self.comm.state_server.published[version] = self._published = PublishedState(optimizer, self.shares)
        self.versions.append(version)
        self.divided = self.shares.copy()

    def _outdate(self, kept: int) -> None:
        assert self.comm.state_server is not None
        published = self.comm.state_server.published
        for version in self.versions:
            if isinstance(state := published.get(version), PublishedState):
                state.outdate(overwritten=not kept)
        while len(self.versions) > kept:
            published.pop(self.versions.pop(0), None)

    # Each owner steps for all, so a difference between ranks would never show in the weights.

    def _doubts_gradients(self) -> bool:
        """They may not be the mean if they come from a local backward, or from a communication hook."""
        return not self.comm.is_capturing() and (
            not self.has_new_gradients()
            or any(replica.has_local_gradients or _hook_is_due(replica) for replica in self._backwards)
        )

    def _compare_gradients(self) -> None:
        grads = {
            s.name: dtensor.local(s.parameter.grad).to_dense() for s in self.shares if s in self._stepped
        }
        replica = next(iter(self._backwards))
        replica.drift.check_gradients(grads, replica.steps)

    def _name_difference(self, facts: Mapping[str, str]) -> None:
        everyone = self.comm.control.all_gather_object(_TOPIC, facts)
        subject = next(key for key in facts if len({theirs[key] for theirs in everyone}) > 1)
        contrast = self.comm.members.contrast([theirs[subject] for theirs in everyone])
        raise MismatchError(
            f"with optimizer.shard all ranks must take the same step, and {subject} {contrast}"
        )


def _hook_is_due(replica: Replica) -> bool:
    every = replica.config.watchdog.check_weights_every
    return replica.comm_hook is not None and every > 0 and replica.steps % every == 0


def _merge(one: Sequence[Any], other: Sequence[Any]) -> Collection[Any]:
    return [sorted({*one[0], *other[0]}), one[1] or other[1], min(one[2], other[2])]
