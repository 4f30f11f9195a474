"""Whether this rank's loop stands still, and what it is waiting for if it does."""

import time
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradhooks._torch.cuda import can_relax_capture, relaxed_capture
from gradhooks.comm.waits import Waits
from gradhooks.observe import calls, loop
from gradhooks.observe.loop_exits import outline
from gradhooks.telemetry.places import frames, stack_of, users_line

DEVICE = "its device"
# DDP and the functional collectives call the backend directly, so only the stack shows such a wait.
_COMMUNICATING_FILES = "/torch/distributed/", "/torch/nn/parallel/"
_SUSPENDED_SECONDS = 2.0


class Position(NamedTuple):
    """Where a rank stands. It travels through the store as JSON."""

    waits_in: str | None  # a collective's name, or DEVICE
    is_overdue: bool  # that wait has lasted for `warn_after`
    line: str
    stack: str
    groups: dict[str, Any]  # by name: the group's members, its count of calls, and its latest calls


class Standstill:
    def __init__(self, thread: int) -> None:
        self._thread, self._progress = thread, (-1, -1)
        self.since = self._ticked = self._frozen_since = time.monotonic()
        self._instruction: object = None
        self._function: str | None = None  # the innermost, if it communicates
        self._is_in_reducer = False
        self._line = self._stack = ""

    def has_moved(self, now: float) -> bool:
        """Whether a collective has begun or ended since the last call, or a phase of a step has."""
        progress = calls.progress, loop.announcements
        was_suspended = now - self._ticked > _SUSPENDED_SECONDS  # perhaps together with the whole job
        has_moved = progress != self._progress or was_suspended
        self._progress, self._ticked = progress, now
        if has_moved:
            self.since, self._instruction = now, None
        return has_moved

    def check_stack(self, now: float) -> None:
        with stack_of(self._thread) as frame:
            instruction = frame and (frame.f_code, frame.f_lasti, loop.passes)
            if frame is None or instruction == self._instruction:
                return
            # The first check comes only when the loop has stood still for a while.
            self._frozen_since = self.since if self._instruction is None else now
            self._instruction, self._line, self._stack = instruction, users_line(frame), outline(frame)
            communicates = any(part in frame.f_code.co_filename for part in _COMMUNICATING_FILES)
            self._function = f"torch's {frame.f_code.co_name}" if communicates else None
            self._is_in_reducer = any(each.f_code is Waits.until.__code__ for each in frames(frame))

    def describe(self, now: float, warn_after: float) -> Position:
        running = calls.running.copy()
        call = running.get(self._thread) or next(iter(running.values()), None)
        is_overdue = now - self._frozen_since > warn_after
        waits_in = call.name if call else self._function
        if waits_in is None and now - self._frozen_since > warn_after / 2 and _is_device_busy():
            waits_in = DEVICE
        if self._is_in_reducer and call is None:  # the watchdog times that wait, and warns of it
            waits_in, is_overdue = "a reduction of gradhooks.DataParallel", False
        line = call.site if call and call.site != "library code" else self._line
        if self._line not in (line, "library code"):
            line += f", called from {self._line}"
        return Position(waits_in, is_overdue and waits_in is not None, line, self._stack, _groups())


def _is_device_busy() -> bool:
    """NCCL's calls return at once, and the host then waits at its next `item()`.

    Only the default stream is asked, because asking a stream that is being captured would end the capture.
    """
    device = calls.device
    if device is None or not can_relax_capture():
        return False
    with suppress(RuntimeError), relaxed_capture(device.index):  # the device has failed
        return not torch.cuda.default_stream(device).query()
    return False


def _groups() -> dict[str, Any]:
    found = {}
    for name, log in calls.logs.copy().items():
        with suppress(KeyError, ValueError, RuntimeError):  # the group has been destroyed
            if (group := log.group()) is not None:
                found[name] = [dist.get_process_group_ranks(group), log.count, list(log.latest.copy())]
    return found
