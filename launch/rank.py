"""One rank's process, on its node."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from .blame import Exit
from .events import Lines
from .guard import Guard
from .output import Output


class Rank:
    """Starts the process, and notes when and how it ends."""

    def __init__(
        self, guard: Guard, host: str, command: Sequence[str], env: Mapping[str, str], cwd: Path
    ) -> None:
        self.rank, self._host = int(env["RANK"]), host
        pipe = subprocess.PIPE
        self._process = guard.start(command, env=env, cwd=cwd, stdout=pipe, stderr=pipe, bufsize=0)
        stdout, stderr = self._process.stdout, self._process.stderr
        assert stdout and stderr
        self._stdout = Output(self.rank, False, lambda: stdout)
        self._stderr = Output(self.rank, True, lambda: stderr)
        self._stopped = False
        self._frozen_since: float | None = None
        self.exit: Exit | None = None
        threading.Thread(target=self._wait, daemon=True).start()

    def take_lines(self) -> list[Lines]:
        return self._stdout.take() + self._stderr.take()

    def frozen_for(self) -> float:
        """For how many seconds each look has found the process suspended."""
        with suppress(psutil.Error):
            # Not "tracing stop": profilers and strace put a healthy process there all the time.
            alive = self._process.returncode is None
            if alive and psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED:
                self._frozen_since = self._frozen_since or time.time()
                return time.time() - self._frozen_since
        if not self._stopped:
            self._frozen_since = None
        return 0.0

    def stop(self, number: int) -> None:
        """Signals the rank's process group. A frozen rank cannot handle a signal, so it is killed."""
        if self._process.returncode is not None:
            return
        self.frozen_for()
        self._stopped = True
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL if self._frozen_since else number)

    def _wait(self) -> None:
        code = self._process.wait()
        when, stopped = self._frozen_since or time.time(), self._stopped
        frozen = stopped and self._frozen_since is not None
        self._stdout.join()
        self._stderr.join()
        self.exit = Exit.of(
            self.rank, self._host, code, self._stderr, when=when, stopped=stopped, frozen=frozen
        )
