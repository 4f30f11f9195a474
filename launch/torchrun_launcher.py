"""Runs a job through torchrun, which starts, watches and restarts the ranks."""

import json
import subprocess
import sys
import time
from pathlib import Path

from . import environment
from .blame import first_failure
from .environment import LOOPBACK
from .events import Event, Failure, Finished, Notice, Started
from .guard import Guard
from .output import Output
from .spec import STOP_SECONDS, Launch
from .torchrun_ranks import REDIRECT, RankWatcher


class TorchrunLauncher:
    """With an address, this machine is one node of the job. Without, it runs an agent for every node."""

    def __init__(self, launch: Launch, guard: Guard, scratch: Path) -> None:
        self._launch, self._guard, self._scratch = launch, guard, scratch
        self._outputs: list[Output] = []  # the agents' own
        self._restarts = 0
        self._deadline = float("inf")
        self._pending: list[Event] = [Started(True)]
        port = environment.free_port()
        nodes = range(len(launch.job.layout) if launch.address is None else 1)
        self._agents = [self._start_agent(node, port) for node in nodes]
        self._ranks = RankWatcher(guard, scratch)

    def poll(self, timeout: float) -> list[Event]:
        codes = [agent.poll() for agent in self._agents]
        if any(codes):
            self._deadline = min(self._deadline, time.monotonic() + STOP_SECONDS)
        ended, outputs = None not in codes, self._ranks.outputs + self._outputs
        for output in outputs if ended else []:
            output.join(0.1)
        events, self._pending = self._pending, []
        if self._ranks.restarts > self._restarts:
            self._restarts = self._ranks.restarts
            events.append(Notice(f"restart {self._restarts} of {self._launch.job.max_restarts}"))
        events += [lines for output in outputs for lines in output.take()]
        drained, overdue = ended and not events, not ended and time.monotonic() > self._deadline
        if drained or overdue:
            events.append(Finished(self._failure(), self._restarts))
        if not events:
            time.sleep(timeout)
        return events

    def interrupt(self, signal: int) -> None:
        self._deadline = time.monotonic() + STOP_SECONDS
        for agent in self._agents:
            agent.send_signal(signal)

    def close(self) -> None:
        self._ranks.close()
        for agent in self._agents:
            agent.wait()

    def _start_agent(self, node: int, port: int) -> "subprocess.Popen[bytes]":
        job = self._launch.job
        command = [sys.executable, "-P", "-m", "gradhooks.launch.torchrun_agent"]
        command += [str(self._scratch / f"failed-{node}.json"), *self._rendezvous(node, port)]
        command += [f"--nnodes={len(job.layout)}", f"--nproc-per-node={job.layout[node]}"]
        command += [f"--max-restarts={job.max_restarts}", f"--log-dir={self._scratch / 'torchrun'}"]
        rank = ["sh", "-c", REDIRECT, str(self._scratch), *self._launch.command()]
        command += ["--no-python", *(word.replace("$", "$$") for word in rank)]  # torchrun expands $
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "bufsize": 0}
        agent = self._guard.start(command, env=self._environment(node), **pipes)
        stream = agent.stdout
        assert stream
        self._outputs.append(Output(None, True, lambda: stream))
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

    def _failure(self) -> Failure | None:
        self._ranks.close()
        codes: dict[int, int] = {}
        for path in self._scratch.glob("failed-*.json"):
            codes |= {int(rank): code for rank, code in json.loads(path.read_text()).items()}
        code = next((agent.returncode for agent in self._agents if agent.returncode), 0)
        agents_own = Failure(f"torchrun exited with code {code}") if code else None
        return first_failure(self._ranks.exits(codes)) or agents_own
