"""One rank's process, on its node."""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from .blame import Exit, recorded_error
from .events import Lines
from .guard import Guard
from .output import Output

LAST_LINES = 30


class Rank:
    """Starts the process, and notes when and how it ends."""

    def __init__(
        self, rank: int, guard: Guard, host: str, command: list[str], env: dict[str, str], cwd: Path
    ) -> None:
        self.rank, self._host = rank, host
        pipe = subprocess.PIPE
        self._process = guard.start(command, env=env, cwd=cwd, stdout=pipe, stderr=pipe, bufsize=0)
        stdout, stderr = self._process.stdout, self._process.stderr
        assert stdout and stderr
        self._stdout, self._stderr = Output(self.rank, False, stdout), Output(self.rank, True, stderr)
        self._error_file = Path(env["TORCHELASTIC_ERROR_FILE"])
        self._ended = threading.Event()
        self._stopping = self._stopped = self._overdue = False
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

    def stop(self, number: int, after: float, grace: float) -> None:
        """Sends the signal in `after` seconds, and SIGKILL `grace` seconds later. The first call counts."""
        if not self._stopping:
            self._stopping = True
            threading.Thread(target=self._stop, args=(number, after, grace), daemon=True).start()

    def _stop(self, number: int, after: float, grace: float) -> None:
        with suppress(ProcessLookupError):
            if not self._ended.wait(after):
                self.frozen_for()  # a frozen rank cannot handle a signal
                self._stopped = True
                os.killpg(self._process.pid, signal.SIGKILL if self._frozen_since else number)
            if not self._ended.wait(grace):
                self._overdue = True
                os.killpg(self._process.pid, signal.SIGKILL)

    def _wait(self) -> None:
        code = self._process.wait()
        self._ended.set()
        with suppress(OSError):
            if code < 0:  # its data loader's workers would hold its pipes and sockets open
                os.killpg(self._process.pid, signal.SIGKILL)
        error, when = recorded_error(self._error_file) or ("", self._frozen_since or time.time())
        how = self._stopped, self._stopped and self._frozen_since is not None, self._overdue
        self._stdout.join()
        self._stderr.join()
        stderr = "\n".join(self._stderr.tail.decode(errors="replace").strip("\n").split("\n")[-LAST_LINES:])
        path = self._error_file.with_suffix(".result")
        result = path.read_bytes() if code == 0 and path.exists() else None
        self.exit = Exit(self.rank, self._host, code, when, error.rstrip(), stderr, *how, result)
