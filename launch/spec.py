"""What to launch: the job as the user states it, and as the launchers receive it."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gradhooks.errors import GradhooksError

LAUNCHERS = ("ray", "torchrun")
DEVICES = ("auto", "cpu", "cuda")
MAX_NODES = 10_000
MAX_LOCAL_NODES = 32
MAX_LOCAL_RANKS = 512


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
    nnodes: int | str | None = None
    """Unset: as many as `nproc_per_node` lists, else one. `"MIN:MAX"` makes the job elastic."""
    nproc_per_node: int | Sequence[int] | str = 1
    """`"gpu"`: a rank for each GPU. `"auto"`: that, or with no GPU as many as the CPUs allow."""
    max_restarts: int = 0
    config: str | os.PathLike[str] | None = None
    settings: Sequence[str] = ()
    """`key=value` strings, which win over `config`."""
    replace_ddp: bool = False
    watch: bool = True
    """Call `gradhooks.watch()` in each rank, so that a job gets a report whatever wraps its model."""
    out: str | os.PathLike[str] | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    device: str = "auto"
    working_dir: str | os.PathLike[str] | None = None
    """The folder to ship to nodes that do not see this machine's files. Unset: the script's."""
    wait: float | None = None
    """Seconds to wait for a cluster to have room. Unset: 600 where a node may be booting, else 30."""
    shutdown_timeout: float = 30.0
    """Seconds from the signal that stops the ranks to SIGKILL."""
    cpus_per_rank: int = 1

    def __post_init__(self) -> None:
        for name, choices in (("launcher", LAUNCHERS), ("device", DEVICES)):
            if (value := getattr(self, name)) not in choices:
                raise LaunchError(f"--{name} must be one of {', '.join(choices)}, not {value!r}")
        if isinstance(self.args, str) or isinstance(self.settings, str):
            raise LaunchError("args and settings are lists of strings, not one string")
        if self.max_restarts < 0:
            raise LaunchError(f"--max-restarts must be 0 or more, not {self.max_restarts}")
        if self.cpus_per_rank < 1:
            raise LaunchError(f"--cpus-per-rank must be 1 or more, not {self.cpus_per_rank}")
        for flag, seconds in (("--wait", self.wait), ("--shutdown-timeout", self.shutdown_timeout)):
            if seconds is not None and not 0 < seconds < 1e7:
                raise LaunchError(f"{flag} must be a number of seconds above 0, not {seconds}")
        for name, value in self.env.items():
            if not name or "=" in name or not isinstance(value, str) or "\0" in name + value:
                raise LaunchError(f"--env: cannot set {name!r} to {value!r}")
        self._check_size()
        self._check_files()

    @property
    def layout(self) -> tuple[int, ...]:
        """The number of ranks on each node. `gpu` and `auto` count as one until `fitted`."""
        asked = 1 if self.nproc_per_node in ("gpu", "auto") else self.nproc_per_node
        counts: Sequence[Any] = (asked,) if isinstance(asked, int) else asked
        return tuple(counts) * (self._nodes[-1] if self._nodes else 1) if len(counts) == 1 else tuple(counts)

    @property
    def least_nodes(self) -> int | None:
        """Of an elastic job, whose `layout` is the largest."""
        return self._nodes[0] if len(self._nodes) == 2 else None

    @property
    def _nodes(self) -> list[int]:
        return [] if self.nnodes is None else list(map(int, str(self.nnodes).split(":")))

    def fitted(self, gpus: float, cpus: float) -> "Job":
        """With a number in place of `gpu` or `auto`, for nodes that each have so many GPUs and CPUs."""
        if not isinstance(self.nproc_per_node, str):
            return self
        if gpus >= 1 and self.device != "cpu":
            return replace(self, nproc_per_node=int(gpus))
        if self.nproc_per_node == "gpu":
            raise LaunchError("--nproc-per-node gpu needs a GPU on each node, and found none to use")
        return replace(self, nproc_per_node=max(int(cpus // self.cpus_per_rank), 1))

    def _check_size(self) -> None:
        if self.nnodes is not None and not (
            re.fullmatch(r"[0-9]{1,9}(:[0-9]{1,9})?", str(self.nnodes))
            and 1 <= self._nodes[0] <= self._nodes[-1] <= MAX_NODES
        ):
            raise LaunchError(f"--nnodes must be from 1 to {MAX_NODES}, or MIN:MAX, not {self.nnodes}")
        layout = self.layout
        if not layout or not all(isinstance(count, int) and count >= 1 for count in layout):
            raise LaunchError("--nproc-per-node must be 1 or more on every node, or gpu, or auto")
        if self.least_nodes and (self.launcher != "ray" or len(set(layout)) > 1):
            raise LaunchError("--nnodes MIN:MAX needs the Ray launcher, and one number for --nproc-per-node")
        if self._nodes and self._nodes[-1] != len(layout):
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
    call: bytes | None = None  # the function to run, pickled with its arguments

    @property
    def on_cluster(self) -> bool:
        return self.job.launcher == "ray" and self.address is not None

    def headline(self) -> str:
        job = self.job
        size = f"{count(sum(job.layout), 'rank')} on {count(len(job.layout), 'node')}"
        if job.least_nodes:
            size = f"{count(job.layout[0], 'rank')} on each of {job.least_nodes} to {len(job.layout)} nodes"
        where = f"of the Ray cluster at {self.address}" if self.address else "of an embedded Ray cluster"
        where = "through torchrun" if job.launcher == "torchrun" else where
        device = "CUDA" if job.device == "cuda" or (job.device == "auto" and self.gpus) else "CPU"
        if device == "CPU" and job.device == "auto":
            device += " (no GPU found" + ("; --device cuda waits for one)" if self.on_cluster else ")")
        return f"starting {size} {where}, on {device}; the run folder is {self.shown_folder}"

    @property
    def shown_folder(self) -> Path:
        return self.folder.relative_to(self.cwd) if self.folder.is_relative_to(self.cwd) else self.folder

    def command(self, script: str | None = None) -> list[str]:
        """A rank's command line, with this process's Python."""
        job = self.job
        ddp = ["-m", "gradhooks.integrations.replace_ddp"] if job.replace_ddp else []
        target = [*(["-m"] if job.module else []), script or os.fspath(job.script)]
        entry = [str(Path(__file__).with_name("entry.py")), "watch" if job.watch else "plain"]
        return [sys.executable, "-u", *entry, *ddp, *target, *job.args]


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(path))


def count(number: float, noun: str) -> str:
    return f"{number:g} {noun}{'' if number == 1 else 's'}"
