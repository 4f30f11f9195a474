"""The environment of a rank: what torchrun would give it, and gradhooks's own variables."""

import json
import re
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from .spec import Launch

LOOPBACK = "127.0.0.1"


def rank_variables(layout: Sequence[int], node: int, shared: Mapping[str, str]) -> dict[int, dict[str, str]]:
    """For each rank of `node`."""
    first, world = sum(layout[:node]), sum(layout)
    sizes = {"WORLD_SIZE": world, "ROLE_WORLD_SIZE": world, "LOCAL_WORLD_SIZE": layout[node]}
    sizes |= {"GROUP_RANK": node, "GROUP_WORLD_SIZE": len(layout)}
    ranks = ({"RANK": first + n, "ROLE_RANK": first + n, "LOCAL_RANK": n} for n in range(layout[node]))
    return {own["RANK"]: {**shared, **{name: str(n) for name, n in (sizes | own).items()}} for own in ranks}


def attempt_variables(launch: Launch, run_id: str, attempt: int, host: str, port: int) -> dict[str, str]:
    return {
        "ROLE_NAME": "default",
        "MASTER_ADDR": reachable_name(host),
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": str(attempt),
        "TORCHELASTIC_MAX_RESTARTS": str(launch.job.max_restarts),
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # rank 0 holds the store, so no key outlives an attempt
    }


def on_this_machine(launch: Launch, node: int, ip: str | None) -> dict[str, str]:
    """For ranks that run where the command does. Nodes split the GPUs, if there is one for each rank."""
    job, gpus = launch.job, launch.gpus
    layout = job.layout if launch.address is None else job.layout[:1]
    alone = sum(layout) == job.cpus_per_rank == 1  # it may use the whole machine, as under torchrun
    env = defaults(ip, None if alone else job.cpus_per_rank) | launch.environ
    if len(layout) > 1 and len(gpus) >= sum(layout):
        gpus = gpus[sum(layout[:node]) :][: layout[node]]
    if job.device == "cpu":
        return env | {**job.env, "CUDA_VISIBLE_DEVICES": ""}
    return env | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}) | dict(job.env)


def defaults(ip: str | None, threads: int | None) -> dict[str, str]:
    """Settings that the user's own win over. `ip` is the address at which peers reach this node."""
    found = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "PYTHONFAULTHANDLER": "1"}
    if threads:
        found["OMP_NUM_THREADS"] = str(threads)
    # Left alone, Gloo listens on whatever the host name resolves to, which peers often cannot reach.
    interfaces = {each.address: name for name, some in psutil.net_if_addrs().items() for each in some}
    if interface := interfaces.get(ip or ""):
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


def reachable_name(ip: str) -> str:
    return loopback_name() if ip == LOOPBACK else ip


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
