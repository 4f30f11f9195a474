"""Decide when a rank copies its state, so that the work which a lost rank interrupts takes effect once.

Before each step, it copies the small state. The weights need no copy there, since an interrupted step has not
reached the optimizer. After an epoch's last step it copies all state, because the rest of the epoch's body
may change any of it.
"""

from dataclasses import dataclass
from typing import Any

from gradhooks.data import BatchSampler
from gradhooks.elastic.snapshot import Copier, Restore
from gradhooks.elastic.state import State
from gradhooks.errors import UnsupportedError


@dataclass
class _Snapshot:
    restores: list[Restore]
    samplers: list[dict[str, Any]]  # their state dicts
    position: list[tuple[int, int]]  # each sampler's step and epoch
    is_whole: bool  # it holds all state, and not only the small
    is_settled: bool  # the iteration of the last step had run to its end


class Rollback:
    def __init__(self, state: State) -> None:
        self._samplers, self._copier = state.of_type(BatchSampler), Copier(state)
        self._snapshot: _Snapshot | None = None
        self._is_reentry = False  # `train` was entered again, and has yet to ask for a batch
        self._is_repeating_head = False  # the part of an epoch's body before its batches has run before

    def train_entered(self, is_reentry: bool) -> None:
        self._snapshot, self._is_reentry, self._is_repeating_head = None, is_reentry, False
        self._copier.find_buffers()

    def epoch_began(self, sampler: BatchSampler) -> None:
        self._copier.find_buffers()
        self._take(sampler.is_at_end_of_epoch)
        self._is_repeating_head = self._is_reentry and sampler.step > sampler.epoch * sampler.steps_per_epoch

    def batch_wanted(self, sampler: BatchSampler) -> None:
        snapshot = self._snapshot
        if snapshot is None or not snapshot.is_settled or snapshot.position != self._position():
            self._take(sampler.is_at_end_of_epoch)
        elif self._is_repeating_head:
            for restore in snapshot.restores:
                restore()
        self._is_reentry = self._is_repeating_head = False

    def optimizer_began(self) -> None:
        snapshot = self._snapshot
        if snapshot is not None and snapshot.is_whole and snapshot.is_settled and self._is_at_end_of_epoch():
            raise UnsupportedError(
                "an optimizer has stepped after the epoch's last batch, and elastic.run could not undo that "
                "step if a rank were lost. Step once for each global batch, inside the loop over the sampler."
            )

    def optimizer_ended(self) -> None:
        self._snapshot = None
        # A loop that reads ahead has seen the end of the batches already, and will not ask for another.
        if any(each.is_at_end_of_epoch and each.is_exhausted for each in self._samplers):
            self._take(is_whole=True, is_settled=False)

    def check_epoch_can_repeat(self) -> None:
        if self._snapshot is None or not self._snapshot.is_whole:
            raise UnsupportedError(
                "the body of `each_epoch` has ended before its loop over the sampler did, so elastic.run "
                "could not repeat the end of this epoch after a lost rank. Let that loop run to its end, and "
                "call sampler.advance() for each batch for which the optimizer does not step."
            )

    def epoch_ended(self) -> None:
        self._take(is_whole=False)

    def restore(self) -> bool | None:
        """Returns whether the restored state is settled, or None if there was no snapshot to restore."""
        snapshot, self._snapshot = self._snapshot, None
        if snapshot is None:
            return None
        for restore in snapshot.restores:
            restore()
        for sampler, state in zip(self._samplers, snapshot.samplers, strict=True):
            sampler.load_state_dict(state)
        return snapshot.is_settled

    def _take(self, is_whole: bool, is_settled: bool = True) -> None:
        restores = self._copier.copy_all_state() if is_whole else self._copier.copy_small_state()
        states = [each.state_dict() for each in self._samplers]
        self._snapshot = _Snapshot(restores, states, self._position(), is_whole, is_settled)

    def _position(self) -> list[tuple[int, int]]:
        return [(each.step, each.epoch) for each in self._samplers]

    def _is_at_end_of_epoch(self) -> bool:
        return any(each.is_at_end_of_epoch for each in self._samplers)
