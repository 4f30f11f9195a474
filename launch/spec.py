"""What to launch: the job as the user states it, and as the launchers receive it."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradhooks.errors import GradhooksError

LAUNCHERS = ("ray", "torchrun")
DEVICES = ("auto", "cpu", "cuda")
MAX_NODES = 10_000
MAX_LOCAL_NODES = 32
MAX_LOCAL_RANKS = 512
STOP_SECONDS = 10.0  # from a signal to SIGKILL


class LaunchError(GradhooksError):
    """A job could not be started."""


@dataclass(frozen=True)
class Job:
    """A script written for torchrun, and where to run it. The fields are `gradhooks run`'s flags."""

    script: str | os.PathLike[str]
    args: Sequence[str] = ()
    module: bool = False
    """`script` names a module, as with `python -m`."""
    launcher: str = "ray"
    address: str | None = None
    """Ray: a running cluster. torchrun: the rendezvous. Unset: everything runs on this machine."""
    nnodes: int | None = None
    """Unset: as many as `nproc_per_node` lists, else one."""
    nproc_per_node: int | Sequence[int] = 1
    max_restarts: int = 0
    config: str | os.PathLike[str] | None = None
    settings: Sequence[str] = ()
    """`key=value` strings, which win over `config`."""
    replace_ddp: bool = False
    out: str | os.PathLike[str] | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    device: str = "auto"
    working_dir: str | os.PathLike[str] | None = None
    """The folder to ship to nodes that do not see this machine's files. Unset: the script's."""
    wait: float = 30.0
    """Seconds to wait for a cluster to have room, at the start and after it loses a node."""

    def __post_init__(self) -> None:
        _check_choice("--launcher", self.launcher, LAUNCHERS)
        _check_choice("--device", self.device, DEVICES)
        if isinstance(self.args, str) or isinstance(self.settings, str):
            raise LaunchError("args and settings are lists of strings, not one string")
        if self.max_restarts < 0:
            raise LaunchError(f"--max-restarts must be 0 or more, not {self.max_restarts}")
        if not 0 < self.wait < 1e7:
            raise LaunchError(f"--wait must be a number of seconds above 0, not {self.wait}")
        for name, value in self.env.items():
            if not name or "=" in name or not isinstance(value, str) or "\0" in name + value:
                raise LaunchError(f"--env: cannot set {name!r} to {value!r}")
        self._check_size()
        self._check_files()

    @property
    def layout(self) -> tuple[int, ...]:
        """The number of ranks on each node."""
        counts = (self.nproc_per_node,) if isinstance(self.nproc_per_node, int) else self.nproc_per_node
        return tuple(counts) * (self.nnodes or 1) if len(counts) == 1 else tuple(counts)

    def _check_size(self) -> None:
        if self.nnodes is not None and not 1 <= self.nnodes <= MAX_NODES:
            raise LaunchError(f"--nnodes must be from 1 to {MAX_NODES}, not {self.nnodes}")
        layout = self.layout
        if not layout or not all(isinstance(count, int) and count >= 1 for count in layout):
            raise LaunchError("--nproc-per-node must be 1 or more on every node")
        if self.nnodes not in (None, len(layout)):
            raise LaunchError(f"--nproc-per-node lists {len(layout)} nodes, but --nnodes is {self.nnodes}")
        if max(layout) > MAX_LOCAL_RANKS:
            raise LaunchError(f"--nproc-per-node must be at most {MAX_LOCAL_RANKS}, not {max(layout)}")

    def _check_files(self) -> None:
        script = os.fspath(self.script)
        if self.module and not re.fullmatch(r"\w+(\.\w+)*", script):
            raise LaunchError(f"{script!r} is not the name of a module")
        if not self.module and not os.path.isfile(script):
            problem = "is not a file" if os.path.exists(script) else "does not exist"
            raise LaunchError(f"the script {script} {problem}")
        if self.working_dir is None:
            return
        if not os.path.isdir(self.working_dir):
            raise LaunchError(f"--working-dir {self.working_dir} is not a folder")
        if not self.module and not absolute(script).is_relative_to(absolute(self.working_dir)):
            raise LaunchError(f"the script {script} is not inside --working-dir {self.working_dir}")


@dataclass(frozen=True)
class Launch:
    """A job with its config read and its run folder made. It holds all that another process needs."""

    job: Job
    address: str | None
    folder: Path
    cwd: Path
    environ: dict[str, str]  # the caller's; only ranks on this machine's own cluster get it
    config: dict[str, Any]
    pinned_plan: bytes | None
    abort_after: float
    gpus: tuple[str, ...]  # this machine's, as CUDA_VISIBLE_DEVICES names them

    def command(self, script: str | None = None) -> list[str]:
        """A rank's command line, with this process's Python."""
        job = self.job
        replace = ["-m", "gradhooks.integrations.replace_ddp"] if job.replace_ddp else []
        target = [*(["-m"] if job.module else []), script or os.fspath(job.script)]
        return [sys.executable, "-u", *replace, *target, *job.args]


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(path))


def count(number: float, noun: str) -> str:
    return f"{number:g} {noun}{'' if number == 1 else 's'}"


def _check_choice(flag: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise LaunchError(f"{flag} must be one of {', '.join(choices)}, not {value!r}")
