"""A small process that cleans up after its owner, however the owner ends.

The owner names sessions and folders on a pipe. When the pipe closes, the guard kills those sessions, with
their descendants, and removes the folders. Unlike a parent-death signal, this reaches grandchildren, such
as data loader workers. This file also runs as a script, so it imports nothing from the package.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil


class Guard:
    """Owns processes and folders. They go on `close()`, or when this process dies."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", __file__]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)

    def start(self, command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        """`Popen` in a session of its own, out of reach of the terminal's Ctrl-C."""
        # A Ray worker blocks SIGINT, and a child would inherit that.
        blocked = signal.pthread_sigmask(signal.SIG_SETMASK, [])
        try:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        self._tell("session", process.pid)
        return process

    def own_folder(self, folder: Path) -> None:
        self._tell("folder", str(folder))

    def close(self) -> None:
        """Returns once everything is gone."""
        self._tell("end", None)
        self._process.communicate()

    def _tell(self, kind: str, value: object) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError, ValueError):  # the guard has ended
            os.write(self._process.stdin.fileno(), json.dumps([kind, value]).encode() + b"\n")


def kill_sessions(leaders: Collection[int]) -> None:
    """Kills every process of these sessions, and their descendants, and waits a while for them to go."""
    deadline = time.monotonic() + 10
    doomed: set[psutil.Process] = set()
    while time.monotonic() < deadline:
        doomed = {process for process in doomed | _members(leaders) if _alive(process)}
        if not doomed:
            return
        for process in doomed:
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        time.sleep(0.02)


def _members(leaders: Collection[int]) -> set[psutil.Process]:
    members = set()
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) in leaders:
                process = psutil.Process(pid)
                members |= {process, *process.children(recursive=True)}
    return {process for process in members if process.pid != os.getpid()}


def _alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _watch() -> None:
    # Stop being the owner's child: an exiting Ray worker kills its children, and the guard must outlive it.
    if os.fork():
        os._exit(0)
    sessions: set[int] = set()
    folders = []
    threading.Thread(target=_forget_ended, args=(sessions,), daemon=True).start()
    for line in sys.stdin:
        kind, value = json.loads(line)
        if kind == "end":
            break
        if kind == "folder":
            folders.append(value)
        else:
            sessions.add(value)
    kill_sessions(set(sessions))
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _forget_ended(sessions: set[int]) -> None:
    """Once a session is empty, the system may give its id to a stranger."""
    while True:
        time.sleep(1)
        for leader in set(sessions):
            if not psutil.pid_exists(leader) and not _members([leader]):
                sessions.discard(leader)


if __name__ == "__main__":
    _watch()
