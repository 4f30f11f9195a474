"""Find data-parallel ranks that train on the same samples.

Each rank hashes the inputs of a few early forwards, and leaves the hash in the job's store for rank 0 to
compare. Only the hash leaves the process. Ranks count as the same only if every input was the same in every
forward, since masks, time steps and a generator's noise may be equal on purpose.
"""

import hashlib
import json
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from gradhooks._torch.ddp import plain_torch
from gradhooks.comm.cpu.threads import HostClock
from gradhooks.comm.cuda_stream import clock_of
from gradhooks.comm.stream import Readback
from gradhooks.errors import name_ranks
from gradhooks.observe import calls

_FORWARDS = 8
_LEAST_DIFFERENT = 4  # of those. With fewer the inputs may be dummies, or one batch that is overfitted
_MOST_VALUES = 1 << 14  # that are read of one tensor
_MOST_LEAVES = 256
_PATIENCE, _LAST_WAIT = 120.0, 1.0  # seconds

_Leaf = Readback | str | float
collecting: "weakref.WeakSet[SameData]" = weakref.WeakSet()
"""The checks that want more inputs. A caller tests this before it calls `note_inputs`."""


def is_about_to_begin() -> bool:
    """One check is enough for models that are wrapped together, since it sees the inputs of all of them."""
    return any(not each.forwards for each in collecting)


def note_inputs(inputs: object) -> None:
    """Of a training forward. This does not wait for the device."""
    leaves: list[_Leaf] | None = None
    # Inputs can be any objects. Those that cannot be read end the check, and never the job.
    with suppress(Exception), plain_torch(), torch.no_grad():
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            leaves = [leaf for leaf, _ in zip(_leaves(inputs, depth=8), range(_MOST_LEAVES), strict=False)]
    for check in list(collecting):
        check.forwards = [] if leaves is None else [*check.forwards, leaves]
        if len(check.forwards) in (0, _FORWARDS):
            collecting.discard(check)


class SameData:
    def __init__(
        self,
        group: Any,
        key: str,
        rank: int,
        peers: Sequence[int],
        report: Callable[[Sequence[int], str], None],
    ) -> None:
        self._group = weakref.ref(group)  # its store's server lives as long as anything holds the store
        self._key, self._rank, self._peers = key, rank, peers
        self._report = weakref.WeakMethod(report)
        self.forwards: list[list[_Leaf]] = []
        self._deadline = float("inf")
        self._thread: threading.Thread | None = None
        collecting.add(self)

    def advance(self) -> None:
        """After each backward. The store can be slow, so a thread talks to it."""
        if len(self.forwards) < _FORWARDS:
            return
        read = [[each.value() if isinstance(each, Readback) else each for each in f] for f in self.forwards]
        if any(value is None for forward in read for value in forward):
            return
        self.forwards = []
        # A lone number, such as Lightning's batch index, changes even if the data does not.
        data = {repr([each for each in forward if not isinstance(each, float)]) for forward in read}
        digest = hashlib.sha256(repr(read).encode()).hexdigest() if len(data) >= _LEAST_DIFFERENT else None
        self._deadline = time.monotonic() + _PATIENCE
        mine = json.dumps([digest, calls.partners_in_forward()])
        self._thread = threading.Thread(
            target=self._compare, args=(mine,), name="gradhooks-data", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        collecting.discard(self)
        self._deadline = time.monotonic() + _LAST_WAIT
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(2 * _LAST_WAIT)

    def _compare(self, mine: str) -> None:
        keys = list(map(str, self._peers))
        with suppress(RuntimeError, AttributeError):  # the store or the group has gone
            store = dist.PrefixStore(f"gradhooks-batches/{self._key}", self._group().get_group_store())  # type: ignore[union-attr]
            store.set(str(self._rank), mine)
            while self._rank == 0 and time.monotonic() < self._deadline:
                if store.check(keys):
                    self._conclude(
                        dict(zip(self._peers, map(json.loads, store.multi_get(keys)), strict=True))
                    )
                    return
                time.sleep(0.05)

    def _conclude(self, answers: Mapping[int, Any]) -> None:
        holders: dict[str, list[int]] = {}
        for rank, (digest, partners) in answers.items():
            # Ranks that exchange activations are parts of one replica, and share a batch on purpose.
            if digest is not None and set(partners).isdisjoint(same := holders.setdefault(digest, [])):
                same.append(rank)
        groups = [ranks for ranks in holders.values() if len(ranks) > 1]
        if groups and (report := self._report()) is not None:
            wasted = sum(len(ranks) - 1 for ranks in groups) / len(answers)
            others = f", and so do {len(groups) - 1} more sets of ranks" if groups[1:] else ""
            report(
                sorted(rank for ranks in groups for rank in ranks),
                f"{name_ranks(groups[0])} train on the same samples{others}, so {wasted:.0%} of the job's "
                "work is wasted. Give the data loader a DistributedSampler, or shard an iterable dataset by "
                "rank. If samples are drawn at random, give each rank a seed of its own.",
            )


def _leaves(value: Any, depth: int) -> Iterator[_Leaf]:
    if isinstance(value, torch.Tensor):
        if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError("such a subclass, a DTensor for example, may hold no values of its own")
        flat = value.as_subclass(torch.Tensor).detach().reshape(-1)
        sample = flat[:: len(flat) // _MOST_VALUES | 1].clone()
        yield Readback(sample, clock_of(value.device) if value.is_cuda else HostClock())
    elif isinstance(value, np.ndarray):
        yield repr(value.reshape(-1)[:: value.size // _MOST_VALUES | 1].tolist())
    elif isinstance(value, str | bytes):
        yield repr(value)
    elif isinstance(value, int | float):
        yield float(value)
    elif depth and not isinstance(value, torch.nn.Module | type):
        if not isinstance(value, list | tuple):
            value = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
        for part in value:
            yield from _leaves(part, depth - 1)
