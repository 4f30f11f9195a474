"""Starts the benchmark's ranks and hands them jobs. They end when this process does, however it ends."""

import contextlib
import dataclasses
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gradhooks.bench.link import Place
from gradhooks.bench.spec import Job
from gradhooks.errors import GradhooksError

# The benchmark's options alone decide the config and the run folder.
_NOT_INHERITED = ("GRADHOOKS_CONFIG", "GRADHOOKS_RUN_DIR", "TORCHELASTIC_RESTART_COUNT")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool:
    def __init__(self, places: Sequence[Place], env: Mapping[str, str] | None = None) -> None:
        self._env = env or {}
        self.messages: queue.Queue[tuple[int, dict[str, Any]]] = queue.Queue()
        self.log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self.processes = [self._start(rank, len(places), place) for rank, place in enumerate(places)]

    def _start(self, rank: int, world: int, place: Place) -> subprocess.Popen[bytes]:
        env = {"OMP_NUM_THREADS": str(max(1, cores() // world))}
        env |= {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        env |= {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": str(world),
            **place.env,
            **self._env,
        }
        ours, theirs = os.pipe()
        process = subprocess.Popen(
            [*place.prefix, sys.executable, "-u", "-m", "gradhooks.bench.rank", str(theirs)],
            stdin=subprocess.PIPE,
            stdout=self.log,
            stderr=self.log,
            env=env,
            bufsize=0,
            pass_fds=[theirs],
            start_new_session=True,
        )
        os.close(theirs)
        threading.Thread(target=self._listen, args=(rank, ours), daemon=True).start()
        return process

    def _listen(self, rank: int, descriptor: int) -> None:
        with open(descriptor) as pipe, contextlib.suppress(json.JSONDecodeError):  # killed in mid-line
            for line in pipe:
                self.messages.put((rank, json.loads(line)))
        self.messages.put((rank, {"error": "its process ended."}))

    def run(self, job: Job, progress: Callable[[str], None]) -> dict[str, Any]:
        """Rank 0's result. If any rank fails, raise with what it said."""
        request = {"job": dataclasses.asdict(job), "port": None}
        self._send(self.processes[:1], json.dumps(request))
        request["port"] = self._await("port", 1, progress)
        self._send(self.processes[1:], json.dumps(request))
        result = self._await("result", len(self.processes), progress)
        self._send(self.processes, "")
        self._await("exit", len(self.processes), progress)
        return result

    def _send(self, processes: Sequence[subprocess.Popen[bytes]], line: str) -> None:
        for process in processes:
            assert process.stdin is not None
            with contextlib.suppress(BrokenPipeError):  # its listener reports that
                process.stdin.write(f"{line}\n".encode())

    def _await(self, key: str, count: int, progress: Callable[[str], None]) -> Any:
        answers: dict[int, Any] = {}
        while len(answers) < count:
            rank, message = self.messages.get()
            if key in message:
                answers[rank] = message[key]
            elif "progress" not in message:
                reason = message.get("error") or f"its process ended with code {message.get('exit')}."
                raise GradhooksError(
                    f"The benchmark failed on rank {rank}: {reason}\n{self.output()}".rstrip()
                )
            elif rank == 0:
                progress(message["progress"])
        return answers[0]

    def output(self) -> str:
        """The end of what the ranks printed, such as a warning that shared memory was too small."""
        self.log.seek(0)
        lines = [
            line for line in self.log if "hostname of the client socket" not in line and "[Gloo]" not in line
        ]
        return "".join(lines[-40:])

    def close(self) -> None:
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
        self.log.close()
