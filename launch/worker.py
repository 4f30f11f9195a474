"""The Ray actor of one node. It starts that node's ranks, and hands over their output and telemetry."""

import shutil
import socket
import tempfile
from dataclasses import dataclass
from pathlib import Path

import ray

from . import environment, shipping
from .blame import Exit
from .collector import Tail
from .events import Lines
from .guard import Guard
from .rank import Rank
from .spec import Launch


@dataclass(frozen=True)
class NodeInfo:
    host: str
    ip: str
    fingerprint: str | None


@dataclass(frozen=True)
class Update:
    """What has happened on a node since the last poll."""

    lines: list[Lines]
    telemetry: dict[str, bytes]
    exits: list[Exit]  # all so far
    frozen_for: float  # the longest that any rank has been suspended
    done: bool  # every rank has ended, and nothing is left to send


class Worker:
    """No call waits for a rank, so a node that does not answer is in trouble itself."""

    def __init__(self, launch: Launch, node: int, cpus: int) -> None:
        self._launch, self._node = launch, node
        self._ip = ray.util.get_node_ip_address()
        self._host = f"node {node}" if launch.address is None else f"{socket.gethostname()} ({self._ip})"
        self._env = self._environment(cpus)
        self._cwd, self._command = launch.cwd, launch.command()
        self._copy: tuple[Path, dict[Path, int]] | None = None
        self._guard: Guard | None = None
        self._ranks: list[Rank] = []

    def describe(self) -> NodeInfo:
        files = shipping.fingerprint(self._launch) if self._launch.address else None
        return NodeInfo(self._host, self._ip, files)

    def receive(self, parcel: shipping.Parcel) -> None:
        """Runs the script from a copy of its folder, which lasts through restarts."""
        root = Path(tempfile.mkdtemp(prefix="gradhooks-job-"))
        self._cwd, self._command = shipping.unpack(parcel, root), self._launch.command(parcel.script)
        self._copy = root, shipping.snapshot(root)

    def free_port(self) -> int:
        return environment.free_port()

    def start(self, variables: dict[str, str]) -> None:
        """Starts an attempt, once nothing is left of the last one."""
        self._end_attempt()
        self._guard = Guard()
        scratch = Path(tempfile.mkdtemp(prefix="gradhooks-node-"))
        self._guard.own_folder(scratch)
        (scratch / "run").mkdir()
        self._tail = Tail(scratch / "run")
        env = self._env | variables | environment.write_config(self._launch, scratch)
        env |= {"GRADHOOKS_RUN_DIR": str(scratch / "run"), "PWD": str(self._cwd)}
        layout = self._launch.job.layout
        for local_rank in range(layout[self._node]):
            own = environment.rank_variables(layout, self._node, local_rank)
            self._ranks.append(Rank(self._guard, self._host, self._command, env | own, self._cwd))

    def poll(self) -> Update:
        exits = [rank.exit for rank in self._ranks if rank.exit]  # first, so that no last word is missed
        lines = [lines for rank in self._ranks for lines in rank.take_lines()]
        telemetry = self._tail.read()
        done = len(exits) == len(self._ranks) and not lines and not telemetry
        return Update(lines, telemetry, exits, max(rank.frozen_for() for rank in self._ranks), done)

    def stop(self, signal: int) -> None:
        for rank in self._ranks:
            rank.stop(signal)

    def close(self) -> str | None:
        """Cleans up. A copy of the script's folder stays if the job wrote there: returns where it is."""
        self._end_attempt()
        if self._copy is None:
            return None
        root, before = self._copy
        if shipping.snapshot(root) != before:
            return f"{self._cwd} on {self._host}"
        shutil.rmtree(root, ignore_errors=True)
        return None

    def _end_attempt(self) -> None:
        if self._guard:
            self._guard.close()
        self._guard, self._ranks = None, []

    def _environment(self, cpus: int) -> dict[str, str]:
        launch, layout = self._launch, self._launch.job.layout
        if launch.address is None:
            env = environment.defaults(self._ip, sum(layout)) | launch.environ
        else:
            env = environment.defaults(self._ip, layout[self._node]) | environment.without_rays_changes(cpus)
            env |= launch.environ
        env |= launch.job.env
        if launch.address is not None:  # Ray lists them in no fixed order
            gpus = sorted(map(str, ray.get_gpu_ids()), key=lambda name: (len(name), name))
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        elif shares := environment.share_gpus(launch):
            env["CUDA_VISIBLE_DEVICES"] = ",".join(shares[self._node])
        return env
