"""Runs the real command line, and finds the processes that a command has left."""

import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

SCRIPTS = Path(__file__).parent / "scripts"
GRADHOOKS = [sys.executable, "-m", "gradhooks"]
LAUNCHERS = [pytest.param("ray", marks=pytest.mark.ray), "torchrun"]


def clean_environment():
    """The user's settings left out, and torch's store kept from asking DNS about loopback."""
    dropped = ("RAY_", "GRADHOOKS_", "OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME", "CUDA_VISIBLE_DEVICES")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    return kept | {"RES_OPTIONS": "attempts:0", "CUDA_VISIBLE_DEVICES": ""}


def as_in_a_terminal():
    """A `preexec_fn` for a command that gets Ctrl-C. A background job inherits an ignored SIGINT."""
    os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


class Command:
    """A running command. Its output goes to files, and all that it starts inherits a mark."""

    def __init__(self, words, cwd, env=None, **options):
        self.mark = uuid.uuid4().hex
        self._paths = [Path(cwd).parent / f"{self.mark}.{name}" for name in ("out", "err")]
        # Without SPT_NOENV, Ray's process titles overwrite the environment.
        env = clean_environment() | {"TEST_MARK": self.mark, "SPT_NOENV": "1"} | (env or {})
        env = {name: str(value) for name, value in env.items() if value is not None}
        with self._paths[0].open("w") as out, self._paths[1].open("w") as err:
            options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err} | options
            self.process = subprocess.Popen(list(map(str, words)), cwd=cwd, env=env, **options)

    @property
    def stdout(self):
        return self._paths[0].read_text()

    @property
    def stderr(self):
        return self._paths[1].read_text()

    def finish(self, code=0):
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(170)
        assert self.process.returncode == code, self.stdout[-3000:] + self.stderr[-6000:]
        return self

    def wait_for(self, text, times=1):
        until(lambda: self.stdout.count(text) >= times or self.process.poll() is not None)
        assert self.stdout.count(text) >= times, self.stderr[-6000:]
        return self

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self.mark:
                    found.append(process)
        return found

    def kill(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()
