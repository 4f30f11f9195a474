"""Starts the driver's process, and passes its events and the user's signals along."""

import dataclasses
import os
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

from . import embedded
from .events import Event, Failure, Finished
from .guard import Guard
from .spec import Launch, LaunchError

# Ray's own limits leave a wrong address, or a cluster whose head is gone, unexplained for minutes.
_PATIENCE = {"RAY_NUM_REDIS_GET_RETRIES": "3", "RAY_gcs_server_request_timeout_seconds": "15"}


class Launcher:
    def __init__(self, launch: Launch, guard: Guard, scratch: Path) -> None:
        if launch.job.launcher == "torchrun":  # each attempt gets a store of its own
            env = launch.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        elif launch.address is None:
            env = embedded.environment(launch.environ, scratch)
        else:
            env = embedded.QUIET | _PATIENCE | launch.environ
            passed = {name: value for name, value in launch.environ.items() if name == "OMP_NUM_THREADS"}
            launch = dataclasses.replace(launch, environ=passed)  # the rest may hold secrets
        if "PYTHONPATH" in env:
            env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, env["PYTHONPATH"].split(os.pathsep)))
        self._log = scratch / "driver.log"
        self._driver, theirs = Pipe()
        code = f"from gradhooks.launch.driver import main; main({theirs.fileno()})"
        with theirs, self._log.open("wb") as log:
            # Not in the user's folder: Ray puts a driver's working directory on its workers' import path.
            self._process = guard.start(
                [sys.executable, "-P", "-c", code],
                env=env,
                cwd=scratch,
                pass_fds=[theirs.fileno()],
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        with suppress(ConnectionError):
            self._driver.send(launch)

    def poll(self, timeout: float) -> Event | None:
        try:
            if not self._driver.poll(timeout):
                return None
            event: Event | LaunchError = self._driver.recv()
        except (EOFError, ConnectionError):
            ending = "\n".join(self._log.read_text(errors="replace").splitlines()[-20:])
            return Finished(Failure("the driver ended early, or lost its cluster", output=ending))
        if isinstance(event, LaunchError):
            raise event
        return event

    def interrupt(self, signal: int) -> None:
        with suppress(OSError):
            self._driver.send(signal)

    def close(self) -> None:
        self._driver.close()
        self._process.wait()
