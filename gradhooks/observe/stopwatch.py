"""Divide one wrapper's step among the things that the loop does, with a time stamp at each change."""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from gradhooks._torch.autograd import in_backward
from gradhooks._torch.cuda import can_relax_capture
from gradhooks.comm.stream import Clock, Stamp
from gradhooks.telemetry.places import Place, place_of, stack_of

Phase = Literal["before_forward", "optimizer", "no_grad", "forward", "forward_wait", "backward", "exposed"]
"""`before_forward` is the time between a backward and the next training forward, apart from the optimizer's
step and from a model's passes under `no_grad`."""
Waiting = Literal["collective", "gather", "reduction"]
"""What the loop waits for: a collective of the script's, sharded weights, or a reduction of FSDP2 or DDP."""

_MOST_LAPS = 4000  # forwards may go on for ever with no backward
_MOST_DEVICE_LAPS = (
    256  # after these, optimizers and the script's collectives are not worth a device's events
)


@dataclass
class Laps:
    """Of one step. A lap is its phase, what it waits for if anything, and its start."""

    begun: list[tuple[Phase, Waiting | None, Stamp]] = field(default_factory=list)
    places: dict[Phase, Counter[Place]] = field(default_factory=dict)  # where the host was seen
    sites: dict[int, str] = field(default_factory=dict)  # of the script's collectives, by the lap's index
    gc_seconds: float = 0.0


class Stopwatch:
    def __init__(self, clock: Clock) -> None:
        self.laps = Laps()
        self.on_failure: Callable[[Exception], None] | None = None  # if it is None, the error is raised
        self.thread = threading.get_ident()  # that runs the loop
        self._clock, self._most = clock, _MOST_DEVICE_LAPS if clock.runs_behind_host else _MOST_LAPS
        self._phase: Phase = "before_forward"
        self._optimizer: int | None = None  # the outermost that is stepping
        self._waiting: Waiting | None = None

    # The wrapper's own progress.

    def enter(self, phase: Phase) -> Stamp:
        self._phase, self._waiting = phase, None
        if phase == "forward":
            self.thread = threading.get_ident()
        return self._lap()

    def next_step(self) -> tuple[Laps, Stamp]:
        """The laps so far, and the moment at which they end."""
        laps, self.laps = self.laps, Laps()
        return laps, self.enter("before_forward")

    def reset(self) -> None:
        """Nothing is timed until the wrapper's next forward or backward."""
        self.laps, self._phase = Laps(), "before_forward"

    # What else the process does.

    def follow(self, phase: Phase) -> None:
        """Some wrapper has entered this phase. Here its work is forward, and its wait a collective."""
        if self._phase not in ("backward", "exposed"):
            self._phase = "before_forward" if phase == "before_forward" else "forward"
            self._waiting = "collective" if phase in ("forward_wait", "exposed") else None
            self._note_change(_MOST_LAPS)

    def optimizer_began(self, optimizer: object) -> None:
        if self._optimizer is None:
            self._optimizer = id(optimizer)
            self._note_change(self._most)

    def optimizer_ended(self, optimizer: object) -> None:
        if self._optimizer == id(optimizer):
            self._optimizer = None
            self._note_change(_MOST_LAPS)

    def pass_began(self, has_grad: bool) -> bool:
        """A model is called. Returns whether `pass_ended` is to follow.

        An evaluation can have thousands of passes. Once the step has many laps, the previous pass's lap is
        continued, so the gap between the two passes counts as part of them.
        """
        if self._current() != ("before_forward", None) or self.thread != threading.get_ident():
            return False
        self._phase, begun = "forward" if has_grad else "no_grad", self.laps.begun
        if not has_grad and len(begun) >= self._most // 2 and begun[-2][0] == "no_grad":
            self._clock.recycle([begun.pop()[2]])
        self._note_change(_MOST_LAPS)
        return not has_grad

    def pass_ended(self) -> None:
        if self._phase == "no_grad":
            self._phase = "before_forward"
            self._note_change(_MOST_LAPS)

    def wait_began(self, waiting: Waiting, site: str | None) -> bool:
        """Returns whether `wait_ended` is to follow. `site` is the line that called a collective."""
        is_loop = self.thread == threading.get_ident() or (self._phase == "backward" and in_backward())
        if self._waiting or self._phase == "exposed" or not is_loop:
            return False
        self._waiting, index = waiting, len(self.laps.begun)
        self._note_change(self._most if waiting == "collective" else _MOST_LAPS // 2)
        if site is not None and len(self.laps.begun) > index:
            self.laps.sites[index] = site
        return True

    def wait_ended(self) -> None:
        self._waiting = None
        self._note_change(_MOST_LAPS)

    def sample(self) -> None:
        """On another thread. While a device is still in an earlier phase, the host does not hold it up."""
        laps = self.laps
        if not 0 < len(laps.begun) < _MOST_LAPS or (self._clock.runs_behind_host and not can_relax_capture()):
            return
        phase, waiting, began = laps.begun[-1]
        with suppress(RuntimeError):  # the watchdog reports a device that has failed
            if (
                not waiting
                and phase not in ("no_grad", "forward_wait", "exposed")
                and self._clock.passed([began])
            ):
                with stack_of(self.thread) as innermost:
                    place = place_of(innermost)
                # Replaced and never changed, since the loop's thread may be reading them.
                laps.places = laps.places | {phase: laps.places.get(phase, Counter()) + Counter([place])}

    def _current(self) -> tuple[Phase, Waiting | None]:
        """An optimizer may run forward and backward, through a closure."""
        stepping = self._optimizer is not None and self._phase == "before_forward"
        return "optimizer" if stepping else self._phase, self._waiting

    def _note_change(self, most: int) -> None:
        begun = self.laps.begun
        if 0 < len(begun) < most and begun[-1][:2] != self._current() and not self._clock.is_capturing():
            self._lap()

    def _lap(self) -> Stamp:
        stamp, begun = self._clock.now(), self.laps.begun
        if len(begun) < _MOST_LAPS - 1:
            begun.append((*self._current(), stamp))
        elif len(begun) < _MOST_LAPS:
            begun.append(("forward", None, stamp))
        return stamp
