"""What counts as one step: all backward passes up to an update of the weights.

A script that accumulates gradients counts its optimizer's steps, and so do an elastic job's driver and the
script's own log. Our messages and records use the same numbers.
"""

import weakref
from array import array
from collections.abc import Callable, Iterable
from typing import Any

import torch

_KEPT_PASSES = 4096
_MOST_PASSES = 1024  # a step ends after so many, in case its optimizer can no longer be seen
_PATIENCE = 16  # steps of other optimizers, after which the one that we count is taken to have retired


class StepCounter:
    """Numbers the steps of one wrapper, or of a watched job, from 0.

    A step ends when the optimizer steps. If there are several optimizers, the first one counts. A step also
    ends if its gradients are cleared with no update, as when a GradScaler skips it. Until an optimizer has
    been seen there may be none, so each pass is a step, and the count is corrected at the first update.
    """

    def __init__(self) -> None:
        self.number = -1  # of the step that the latest pass belongs to
        self._numbers = array("q", bytes(8 * _KEPT_PASSES))  # the same for the latest passes, in a ring
        self._passes = self._passes_in_step = 0
        self._optimizer: weakref.ref[Any] | None = None
        self._others_steps = 0  # since that optimizer's last
        self._has_ended, self._was_updated = True, False
        self._discarded = 0  # steps that ended with no update
        self._probe: weakref.ref[torch.Tensor] | None = None  # it had a gradient after the latest pass

    @property
    def begins_step(self) -> bool:
        """Whether the next pass begins a step, as far as this rank can tell."""
        return self._has_ended or self._optimizer is None or self._passes_in_step >= _MOST_PASSES

    @property
    def upcoming(self) -> int:
        """The number of the step that the next pass belongs to, which is also how many steps are complete."""
        return self.number + self.begins_step

    @property
    def has_one_pass(self) -> bool:
        """Whether the latest pass was its step's first."""
        return self._passes_in_step == 1

    def number_of(self, backward: int) -> int:
        """The step that a recent pass belonged to. `backward` counts the passes from 0."""
        if backward >= self._passes:
            return self.upcoming
        return self._numbers[max(backward, self._passes - _KEPT_PASSES) % _KEPT_PASSES]

    def check_gradients(self) -> None:
        """Call this before a forward or a backward."""
        probe = self._probe() if self._probe else None
        if not self._has_ended and not self._was_updated and probe is not None and probe.grad is None:
            self._has_ended, self._discarded = True, self._discarded + 1

    def pass_ended(self, begins_step: bool, parameters: Callable[[], Iterable[torch.Tensor]]) -> int:
        """Returns the pass's step. `begins_step` is what the ranks have agreed on."""
        self.number += begins_step or self.number < 0
        self._passes, self._passes_in_step = self._passes + 1, 1 if begins_step else self._passes_in_step + 1
        self._numbers[(self._passes - 1) % _KEPT_PASSES] = self.number
        self._has_ended = self._was_updated = False
        probe = self._probe() if self._probe else None
        if probe is None or probe.grad is None:
            probe = next((each for each in parameters() if each.is_leaf and each.grad is not None), None)
            self._probe = None if probe is None else weakref.ref(probe)
        return self.number

    def optimizer_stepped(self, optimizer: object) -> None:
        self._was_updated = True
        if self._optimizer is None:
            self.number = min(self.number, self._discarded)
            self._numbers = array("q", (min(each, self.number) for each in self._numbers))
        elif self._optimizer() not in (optimizer, None) and self._others_steps < _PATIENCE:
            self._others_steps += 1
            return
        self._optimizer, self._others_steps, self._has_ended = weakref.ref(optimizer), 0, True
