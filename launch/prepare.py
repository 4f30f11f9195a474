"""Checks a job and makes its run folder, before any process starts."""

import os
import sys
import time
from dataclasses import replace
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gradhooks import config
from gradhooks.errors import ConfigError
from gradhooks.telemetry import folder

from . import environment
from .spec import MAX_LOCAL_NODES, Job, Launch, LaunchError, absolute


def prepare(job: Job, call: bytes | None = None) -> Launch:
    address = _address(job)
    gpus: tuple[str, ...] = ()
    if address is None or job.launcher == "torchrun":
        gpus, nodes = environment.local_gpus(os.environ), 1 if address else len(job.layout)
        cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        job = job.fitted(len(gpus) / nodes, cpus / nodes)
    _check_launcher(job, address, len(gpus))
    given = config.combine(job.config, job.settings)
    loaded = _load_alone(given)
    if job.least_nodes and loaded.optimizer.shard:
        raise LaunchError(
            "optimizer.shard cannot go with --nnodes MIN:MAX: a lost rank takes its share with it"
        )
    if address is None:
        _check_plugins(job, loaded)
    plan = given.get("strategy", {}).get("plan")
    out = job.out or loaded.telemetry.dir or Path("runs", time.strftime("%Y%m%d-%H%M%S"))
    return Launch(
        job=replace(job, args=list(map(str, job.args)), env=dict(job.env)),  # plain data, to be pickled
        address=address,
        cwd=Path.cwd(),
        environ=dict(os.environ),
        config=given,
        pinned_plan=Path(plan).read_bytes() if plan else None,
        abort_after=loaded.watchdog.abort_after,
        gpus=gpus,
        call=call,
        folder=absolute(folder.create(os.path.expanduser(out))),
    )


def _load_alone(given: dict[str, Any]) -> config.Config:
    """`given` alone. It holds what it should of the GRADHOOKS_CONFIG file, which --config replaces."""
    named = os.environ.pop("GRADHOOKS_CONFIG", None)
    try:
        return config.load(given)
    finally:
        if named is not None:
            os.environ["GRADHOOKS_CONFIG"] = named


def _check_plugins(job: Job, loaded: config.Config) -> None:
    """Looks for the module of each `module:Class`. Importing it would run the user's code here."""
    beside = [os.getcwd() if job.module else str(Path(job.script).resolve().parent)]
    beside += job.env.get("PYTHONPATH", "").split(os.pathsep)
    for key, name in (("strategy.name", loaded.strategy.name), ("codec.name", loaded.codec.name)):
        top = name.partition(":")[0].partition(".")[0]
        is_plugin = ":" in name and top not in sys.modules
        if is_plugin and not (PathFinder.find_spec(top, beside) or find_spec(top)):
            raise ConfigError(f'{key}: "{name}" needs a module "{top}", beside the script or installed')


def _address(job: Job) -> str | None:
    """None for this machine. `ray job submit` names its cluster in RAY_ADDRESS."""
    address = job.address or (os.environ.get("RAY_ADDRESS") if job.launcher == "ray" else None)
    if not address or address == "local":
        return None
    if address == "auto" and job.launcher == "ray":
        return address
    source = "--address" if job.address else "RAY_ADDRESS"
    if "://" in address:
        raise LaunchError(
            f"{source} must be HOST:PORT, as given to `ray start`, not {address}. "
            "From outside a cluster, use `ray job submit -- gradhooks run ...`"
        )
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return address
    except ValueError:
        pass
    raise LaunchError(f"{source} must be HOST:PORT, not {address!r}")


def _check_launcher(job: Job, address: str | None, gpus: int) -> None:
    layout = job.layout
    if job.launcher == "ray" and find_spec("ray") is None:
        raise LaunchError("Ray is not installed: `pip install ray`, or use --launcher torchrun")
    if job.launcher == "torchrun" and address is not None:
        if len(set(layout)) > 1:
            raise LaunchError("with torchrun and --address, give --nproc-per-node for this node alone")
        layout = layout[:1]
    elif address is not None:
        return
    if len(layout) > MAX_LOCAL_NODES:
        raise LaunchError(f"at most {MAX_LOCAL_NODES} nodes run on one machine; give a cluster's --address")
    if job.device == "cuda" and gpus < sum(layout):
        raise LaunchError(f"--device cuda needs a GPU for each rank: {sum(layout)}, and there are {gpus}")
