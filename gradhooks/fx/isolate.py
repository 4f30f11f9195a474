"""Runs a user's code in a forked copy of this process, where it can neither change nor delay the job."""

import json
import os
import select
import signal
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch

_REACHES_OUT = ("socket.", "subprocess.", "shutil.", "os.")
_HARMLESS = ("os.listdir", "os.scandir", "os.putenv", "os.unsetenv")


def in_a_copy(function: Callable[[], Any], seconds: float) -> Any:
    """What `function()` returns, by way of JSON. None if it raises, crashes or runs out of time."""
    if sys.platform != "linux":  # elsewhere, system libraries do not survive a fork
        return None
    read_end, write_end = os.pipe()
    with open(read_end, "rb", buffering=0) as pipe:
        try:
            with warnings.catch_warnings(
                action="ignore"
            ):  # of a fork among threads: the deadline covers that
                pid = os.fork()
            if pid == 0:
                _answer(function, write_end, seconds)
        except OSError:
            return None
        finally:
            os.close(write_end)
        try:
            return _read_line(pipe.fileno(), time.monotonic() + seconds)
        finally:
            with suppress(ProcessLookupError, ChildProcessError):  # where SIGCHLD is ignored
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _read_line(descriptor: int, deadline: float) -> Any:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    line = b""
    while not line.endswith(b"\n"):
        ready = poll.poll(max(deadline - time.monotonic(), 0) * 1e3)
        if not (ready and (chunk := os.read(descriptor, 1 << 16))):
            return None
        line += chunk
    return json.loads(line)


def _answer(function: Callable[[], Any], descriptor: int, seconds: float) -> NoReturn:
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(int(seconds) + 2)  # in case the parent is killed first
        _cut_off(keep=descriptor)
        with open(descriptor, "w") as pipe:
            pipe.write(json.dumps(function()) + "\n")
    finally:
        os._exit(0)  # no exit handlers, and no flush of the parent's buffers


def _cut_off(keep: int) -> None:
    """Part this copy from the job's terminal, files and peers."""
    torch.set_num_threads(1)  # OpenMP's threads did not come along
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in (keep, null):
            os.dup2(null, descriptor)
    sys.dont_write_bytecode = True
    sys.addaudithook(_refuse_to_reach_out)


def _refuse_to_reach_out(event: str, args: tuple[Any, ...]) -> None:
    writes = event == "open" and not isinstance(args[0], int) and args[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or (event.startswith(_REACHES_OUT) and event not in _HARMLESS):
        raise PermissionError(f"{event} while a model is traced")
