"""Follow the user's loop from step to step, and stop it between two when the ranks have agreed to."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradhooks._torch.capture import never_compiled
from gradhooks.data import BatchSampler
from gradhooks.elastic.rollback import Rollback
from gradhooks.elastic.state import State
from gradhooks.errors import UnsupportedError
from gradhooks.optim.partial_tensor import is_distributed_checkpoint
from gradhooks.telemetry.places import frames

_SAMPLERS_CHANCES = 2  # steps. One that a background thread reads cannot stop the loop
_TOO_EARLY_TO_TELL = (
    "a rank was lost in the job's first step, after the optimizer's step. If the schedule was to step next, "
    "it is now one step behind. To rule that out, step it before any collective of your own."
)


class Pause(BaseException):
    """Leaves `train` between two steps. It is no `Exception`, so that the loop's handlers let it pass."""


class Progress:
    """A step is one of the optimizer that steps first. Other optimizers are taken to follow it."""

    def __init__(self, state: State) -> None:
        self._samplers = state.of_type(BatchSampler)
        self.steps = self._samplers[0].step if self._samplers else 0
        self.settled = False  # the next step has begun, so the loop's body has run to its end
        self.has_stepped = False
        self.wants_pause = False
        self.before_step: Callable[[], None] | None = None
        self.await_peers: Callable[[str], None] | None = None  # takes the name of the point to meet at
        self.rollback: Rollback | None = None  # only a job whose ranks can change has one
        self._state, self._thread = state, threading.get_ident()
        self._lead: Optimizer | None = None
        self._is_stepping = self._is_reduced = False
        self._pause_after: int | None = None
        self._schedules = state.of_type(LRScheduler)
        self._positions: dict[LRScheduler, int] = {}  # of each, at the last step
        self._moves_each_step: dict[LRScheduler, bool] = {}

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as undo:
            for optimizer in self._state.optimizers:
                undo.callback(optimizer.register_step_pre_hook(self._optimizer_began).remove)
                undo.callback(optimizer.register_step_post_hook(self._optimizer_ended).remove)
            for scaler in self._state.of_type(torch.amp.GradScaler):
                vars(scaler)["step"] = partial(self._scaled_step, scaler.step)
                undo.callback(vars(scaler).pop, "step")
            undo.callback(setattr, BatchSampler, "supervisor", BatchSampler.supervisor)
            BatchSampler.supervisor = self
            yield

    @property
    def sampled(self) -> int:
        """It grows with each batch and each epoch that is done, also where no optimizer has stepped."""
        return sum(sampler.step + sampler.epoch for sampler in self._samplers)

    def position(self) -> list[int]:
        """The steps made, and then whether each schedule moves at every step. That is -1 until it shows."""
        return [self.steps, *(int(self._moves_each_step.get(each, -1)) for each in self._schedules)]

    def resume(self, position: Sequence[int]) -> None:
        """`train` is about to be entered, with the state of the rank that is at this position."""
        self.steps, *habits = position
        known = ((each, habit) for each, habit in zip(self._schedules, habits, strict=True) if habit >= 0)
        self._moves_each_step = {each: bool(habit) for each, habit in known}
        self._is_stepping = self._is_reduced = self.wants_pause = False
        self.settled, self._positions, self._pause_after = True, {}, None

    def recover(self) -> None:
        """`train` was interrupted. Bring the state to a point from which it can be entered again."""
        if self.rollback is not None and (settled := self.rollback.restore()) is not None:
            self.settled = settled
        self._finish_last_step()

    def _finish_last_step(self) -> None:
        """If a collective failed between the optimizer's step and a schedule's, take the schedule's now."""
        for schedule, position in self._positions.items():
            if self.settled or schedule.last_epoch != position:
                continue
            if schedule not in self._moves_each_step:
                warnings.warn(_TOO_EARLY_TO_TELL, stacklevel=1)
            elif self._moves_each_step[schedule]:
                schedule.step()
        self._positions = {}

    # What the reducer calls.

    def forward_began(self) -> None:
        self.settled = True
        self._pause_if_due(_SAMPLERS_CHANCES if self._samplers else 0)

    def backward_ended(self, pause: bool) -> None:
        self._is_reduced = True
        self._state.modes.backward_ended()
        if pause and self._pause_after is None:
            self._pause_after = self.steps

    # What the samplers call.

    def batch_wanted(self, sampler: BatchSampler) -> None:
        self._check_is_state(sampler)
        if threading.get_ident() != self._thread:
            return
        self._settle()
        if self.rollback is not None:
            self.rollback.batch_wanted(sampler)
        if sampler.is_at_end_of_epoch:  # a schedule's steps from here on are the epoch's, and not a batch's
            self._note_schedules()
            self._positions = {}
        elif sampler.step < sampler.total_steps:
            self._pause_if_due(0)

    def epoch_began(self, sampler: BatchSampler) -> None:
        self._check_is_state(sampler)
        if self.rollback is not None:
            self.rollback.epoch_began(sampler)
        self._pause_if_due(0)

    def epoch_ending(self, sampler: BatchSampler) -> None:
        if self.rollback is not None and self.await_peers is not None:
            self.rollback.check_epoch_can_repeat()
            self.await_peers(f"the end of epoch {sampler.epoch}")

    def epoch_ended(self, sampler: BatchSampler) -> None:
        self._settle()
        self._positions = {}
        if self.rollback is not None:
            self.rollback.epoch_ended()

    def _settle(self) -> None:
        self.settled = True
        self._state.modes.batch_wanted()

    def _check_is_state(self, sampler: BatchSampler) -> None:
        if sampler not in self._samplers:
            raise UnsupportedError(
                "this BatchSampler would start afresh whenever `train` is entered again. Make it outside "
                "`train`, and pass it: elastic.run(train, sampler=sampler, ...)."
            )

    def _pause_if_due(self, later: int) -> None:
        if self._pause_after is not None and self.steps > self._pause_after + later:
            raise Pause

    # What the optimizers and scalers call.

    @never_compiled
    def _optimizer_began(self, optimizer: Optimizer, *_: object) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError("elastic.run cannot count the steps of an optimizer inside a CUDA graph")
        if self.before_step is not None:
            self.before_step()
        if self._is_reduced or not self._is_checkpoints_step():
            self._lead = self._lead or optimizer
            self._is_stepping |= optimizer is self._lead
            if self.rollback is not None:
                self.rollback.optimizer_began()

    @never_compiled
    def _optimizer_ended(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer is self._lead and self._is_stepping:  # a subclass's step may call its base's
            self._count_step()
        if self.rollback is not None and not self._is_checkpoints_step():
            self.rollback.optimizer_ended()

    def _is_checkpoints_step(self) -> bool:
        """`get_state_dict` makes an optimizer's state by a step that changes nothing."""
        return any(map(is_distributed_checkpoint, frames(sys._getframe())))

    def _count_step(self) -> None:
        self.steps += 1
        self.settled = self._is_stepping = self._is_reduced = False
        self.has_stepped = True
        self._state.modes.step_ended()
        for sampler in self._samplers:
            sampler.advance()
        self._note_schedules()
        self._positions = {schedule: schedule.last_epoch for schedule in self._schedules}

    def _note_schedules(self) -> None:
        for schedule, position in self._positions.items():
            moved = schedule.last_epoch == position + 1
            self._moves_each_step[schedule] = moved and self._moves_each_step.get(schedule, True)

    def _scaled_step(self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """A scaler skips the optimizer after an overflow, and that batch is used up all the same."""
        if optimizer not in self._state.optimizers:
            return step(optimizer, *args, **kwargs)
        self._optimizer_began(optimizer)
        result = step(optimizer, *args, **kwargs)
        self._optimizer_ended(optimizer)
        return result
