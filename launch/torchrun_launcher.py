"""Runs a job through torchrun, which starts, watches and restarts the ranks."""

import json
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import IO

from . import environment
from .blame import Exit, first_failure
from .environment import LOOPBACK
from .events import Event, Failure, Finished, Notice, Started
from .guard import Guard
from .output import Output
from .spec import Launch

STOP_SECONDS = 10.0

# torchrun's own --tee tears lines and keeps all output on disk. So each rank begins as this shell command,
# which gives it two named pipes to write to, and then becomes the script.
_REDIRECT = (
    'p="$0/$TORCHELASTIC_RESTART_COUNT-$RANK-$$"; mkfifo "$p.out" "$p.err" && exec "$@" >"$p.out" 2>"$p.err"'
)


class TorchrunLauncher:
    """With an address, this machine is one node of the job. Without, it runs an agent for every node."""

    def __init__(self, launch: Launch, guard: Guard, scratch: Path) -> None:
        self._launch, self._guard, self._scratch = launch, guard, scratch
        self._outputs: dict[str, Output] = {}
        self._stderr: dict[int, Output] = {}  # of each rank's latest attempt
        self._restarts = 0
        self._deadline = float("inf")
        self._pending: list[Event] = [Started(True)]
        port = environment.free_port()
        nodes = range(len(launch.job.layout) if launch.address is None else 1)
        self._agents = [self._start_agent(node, port) for node in nodes]

    def poll(self, timeout: float) -> list[Event]:
        codes = [agent.poll() for agent in self._agents]
        if any(codes):
            self._deadline = min(self._deadline, time.monotonic() + STOP_SECONDS)
        over = None not in codes or time.monotonic() > self._deadline
        self._open_new_pipes()
        if None not in codes:
            for output in self._outputs.values():
                output.join(0.1)
        events, self._pending = self._pending, []
        events += [lines for output in self._outputs.values() for lines in output.take()]
        if over and (not events or None in codes):
            events.append(Finished(self._failure(), self._restarts))
        if not events:
            time.sleep(timeout)
        return events

    def interrupt(self, signal: int) -> None:
        self._deadline = time.monotonic() + STOP_SECONDS
        for agent in self._agents:
            agent.send_signal(signal)

    def close(self) -> None:
        for agent in self._agents:
            agent.wait()

    def _start_agent(self, node: int, port: int) -> "subprocess.Popen[bytes]":
        job = self._launch.job
        command = [sys.executable, "-P", "-m", "gradhooks.launch.torchrun_agent"]
        command += [str(self._scratch / f"failed-{node}.json"), *self._rendezvous(node, port)]
        command += [f"--nnodes={len(job.layout)}", f"--nproc-per-node={job.layout[node]}"]
        command += [f"--max-restarts={job.max_restarts}", f"--log-dir={self._scratch / 'torchrun'}"]
        rank = ["sh", "-c", _REDIRECT, str(self._scratch), *self._launch.command()]
        command += ["--no-python", *(word.replace("$", "$$") for word in rank)]  # torchrun expands $
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "bufsize": 0}
        agent = self._guard.start(command, env=self._environment(node), **pipes)
        stream = agent.stdout
        assert stream
        self._outputs[f"agent-{node}"] = Output(None, True, lambda: stream)
        return agent

    def _rendezvous(self, node: int, port: int) -> list[str]:
        if self._launch.address is not None:
            return ["--rdzv-backend=c10d", f"--rdzv-endpoint={self._launch.address}", "--rdzv-id=gradhooks"]
        host = environment.loopback_name()
        if len(self._launch.job.layout) == 1:
            return ["--rdzv-backend=c10d", f"--rdzv-endpoint={host}:0", f"--local-addr={host}"]
        return [f"--node-rank={node}", f"--master-addr={host}", f"--master-port={port}"]

    def _environment(self, node: int) -> dict[str, str]:
        launch, layout = self._launch, self._launch.job.layout
        local = launch.address is None
        env = environment.defaults(LOOPBACK if local else None, sum(layout) if local else layout[0])
        env |= launch.environ | dict(launch.job.env) | environment.write_config(launch, self._scratch)
        if (local or launch.job.device == "cpu") and (gpus := environment.share_gpus(launch)):
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[node])
        return env | {"GRADHOOKS_RUN_DIR": str(launch.folder)}

    def _open_new_pipes(self) -> None:
        for path in sorted(self._scratch.glob("*.err")):
            if path.name in self._outputs:
                continue
            attempt, rank, pid = map(int, path.stem.split("-"))
            self._guard.own_session(pid)
            for pipe in (path.with_suffix(".out"), path):
                self._outputs[pipe.name] = Output(rank, pipe == path, partial(_open_pipe, pipe))
            self._stderr[rank] = self._outputs[path.name]
            if attempt > self._restarts:
                self._restarts = attempt
                self._pending.append(Notice(f"restart {attempt} of {self._launch.job.max_restarts}"))

    def _failure(self) -> Failure | None:
        codes: dict[int, int] = {}
        for path in self._scratch.glob("failed-*.json"):
            codes |= {int(rank): code for rank, code in json.loads(path.read_text()).items()}
        # torchrun ends the other ranks with SIGTERM, and lists them as failed too.
        others = any(code != -signal.SIGTERM for code in codes.values())
        host, now = socket.gethostname(), time.time()
        exits = [
            Exit.of(
                rank, host, code, self._stderr[rank], when=now, stopped=others and code == -signal.SIGTERM
            )
            for rank, code in codes.items()
            if rank in self._stderr
        ]
        code = next((agent.returncode for agent in self._agents if agent.returncode), 0)
        return first_failure(exits) or (Failure(f"torchrun exited with code {code}") if code else None)


def _open_pipe(path: Path) -> IO[bytes]:
    return path.open("rb", buffering=0)
