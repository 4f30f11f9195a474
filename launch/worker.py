"""A node as a Ray actor."""

import os
import shutil
import socket
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import ray

from . import environment, shipping
from .node import Node
from .spec import Launch


class Placed(NamedTuple):
    worker: Any
    id: str
    host: str
    ip: str
    fingerprint: str | None


class Worker(Node):
    def __init__(self, launch: Launch, index: int, cpus: int) -> None:
        self._ip = ray.util.get_node_ip_address()
        self._copy: tuple[Path, dict[Path, int]] | None = None
        if launch.address is None:
            super().__init__(launch, f"node {index}", environment.on_this_machine(launch, index, self._ip))
            return
        if os.environ.get("OMP_NUM_THREADS") == str(cpus):  # Ray's doing, and meant for a single process
            del os.environ["OMP_NUM_THREADS"]
        env = environment.defaults(self._ip, launch.job.cpus_per_rank) | os.environ | launch.environ
        gpus = sorted(map(str, ray.get_gpu_ids()), key=lambda name: (len(name), name))  # in no fixed order
        env |= {**launch.job.env, "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        super().__init__(launch, f"{socket.gethostname()} ({self._ip})", env)

    def describe(self) -> tuple[str, str, str, str | None]:
        files = shipping.fingerprint(self._launch) if self._launch.address else None
        return ray.get_runtime_context().get_node_id(), self._host, self._ip, files

    def receive(self, parcel: shipping.Parcel) -> None:
        """Runs the script from a copy of its folder, which lasts through restarts."""
        root = Path(tempfile.mkdtemp(prefix="gradhooks-job-"))
        self._cwd, self._command = shipping.unpack(parcel, root), self._launch.command(parcel.script)
        self._copy = root, shipping.snapshot(root)

    def free_port(self) -> int:
        return environment.free_port()

    def close(self) -> str | None:
        """Cleans up. A copy of the script's folder stays if the job wrote there: returns where it is."""
        self.end_attempt()
        if self._copy is None:
            return None
        root, before = self._copy
        if shipping.snapshot(root) != before:
            return f"{self._cwd} on {self._host}"
        shutil.rmtree(root, ignore_errors=True)
        return None
