"""The environment of a rank: what torchrun would give it, and gradhooks's own variables."""

import json
import os
import re
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from .spec import Launch

LOOPBACK = "127.0.0.1"


def rank_variables(layout: Sequence[int], node: int, local_rank: int) -> dict[str, str]:
    rank, world = sum(layout[:node]) + local_rank, sum(layout)
    numbers = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": node,
        "ROLE_RANK": rank,
        "WORLD_SIZE": world,
        "LOCAL_WORLD_SIZE": layout[node],
        "GROUP_WORLD_SIZE": len(layout),
        "ROLE_WORLD_SIZE": world,
    }
    return {name: str(number) for name, number in numbers.items()}


def attempt_variables(launch: Launch, run_id: str, attempt: int, host: str, port: int) -> dict[str, str]:
    return {
        "ROLE_NAME": "default",
        "MASTER_ADDR": loopback_name() if host == LOOPBACK else host,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": str(attempt),
        "TORCHELASTIC_MAX_RESTARTS": str(launch.job.max_restarts),
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # there is no agent, so rank 0 holds the store
    }


def defaults(ip: str | None, ranks_on_machine: int) -> dict[str, str]:
    """Settings that the user's own win over. `ip` is the address at which peers reach this node."""
    found = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "PYTHONFAULTHANDLER": "1"}
    if ranks_on_machine > 1:
        found["OMP_NUM_THREADS"] = "1"
    # Left alone, Gloo listens on whatever the host name resolves to, which peers often cannot reach.
    if interface := _interface_of(ip):
        found["GLOO_SOCKET_IFNAME"] = interface
        if ip == LOOPBACK:
            found["NCCL_SOCKET_IFNAME"] = interface
    return found


def write_config(launch: Launch, scratch: Path) -> dict[str, str]:
    """Writes the config, and any plan that it pins, on this node. Returns the variable that names it."""
    config = dict(launch.config)
    if launch.pinned_plan is not None:
        plan = scratch / f"pinned-{Path(config['strategy']['plan']).name}"
        plan.write_bytes(launch.pinned_plan)
        config["strategy"] = {**config["strategy"], "plan": str(plan)}
    path = scratch / "config.json"
    path.write_text(json.dumps(config))
    return {"GRADHOOKS_CONFIG": str(path)}


def loopback_name() -> str:
    """torch's store connects over IPv6, and asks DNS for the name of any address that /etc/hosts lacks."""
    with suppress(OSError):
        if re.search(r"^::1\s[^#\n]*(?<=\s)localhost(\s|$)", Path("/etc/hosts").read_text(), re.MULTILINE):
            return "localhost"
    return LOOPBACK


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def local_gpus(environ: Mapping[str, str]) -> tuple[str, ...]:
    """This machine's visible NVIDIA GPUs, found without importing torch."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ()
    present = sum(line.startswith("GPU ") for line in listing.splitlines())
    visible = environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(present))))
    names = (name.strip() for name in visible.split(","))
    return tuple(name for name in names if present and name and not name.startswith("-"))


def share_gpus(launch: Launch) -> list[tuple[str, ...]] | None:
    """The GPUs of each node that runs on this machine. None: every rank sees them all, as under torchrun."""
    layout, gpus = launch.job.layout, launch.gpus
    if launch.job.device == "cpu":
        return [() for _ in layout]
    if len(gpus) < sum(layout) or len(layout) == 1:
        return None
    return [gpus[sum(layout[:node]) :][:ranks] for node, ranks in enumerate(layout)]


def without_rays_changes(cpus: int) -> dict[str, str]:
    """A Ray worker's environment, less the thread count that Ray derives from the CPUs it reserved."""
    environ = dict(os.environ)
    if environ.get("OMP_NUM_THREADS") == str(cpus):
        del environ["OMP_NUM_THREADS"]
    return environ


def _interface_of(ip: str | None) -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == ip for address in addresses):
            return str(name)
    return None
