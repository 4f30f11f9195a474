"""A Ray cluster on this machine that listens on loopback alone and sends nothing outward."""

import ctypes
import os
import secrets
import site
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from .environment import LOOPBACK
from .guard import kill_sessions

_PR_SET_CHILD_SUBREAPER = 36

# Without the last of these, Ray finds its own address by opening a socket towards a public DNS server.
QUIET = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or, under `uv run`, Ray starts its workers through uv too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_TUNING = {
    # Ranks inherit these from their Ray worker, and must be treated as they are under torchrun.
    "RAY_worker_niceness": "0",
    "RAY_worker_oom_score_adjustment": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    # Nothing reads these, and they take time from the ranks.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}


def environment(environ: Mapping[str, str], scratch: Path) -> dict[str, str]:
    """For the process that will call `start`: Ray reads these on import."""
    # Ray asks the clouds' metadata services where it runs, unless HOME holds a cluster config.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    kept = {name: value for name, value in environ.items() if not name.startswith("RAY_")}
    private = dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(scratch))
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}  # not every Ray's default
    return kept | QUIET | _TUNING | private | token | {"PYTHONUSERBASE": site.getuserbase()}


def start(nodes: int) -> str:
    """Starts the nodes in this process's session, behind a fresh token. Returns the cluster's address."""
    from ray.cluster_utils import Cluster

    if sys.platform == "linux":  # adopt orphans, so that `stop` leaves not even a zombie
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    cluster = Cluster(shutdown_at_exit=False)
    for _ in range(nodes):
        cluster.add_node(
            node_ip_address=LOOPBACK,
            num_cpus=1,
            num_gpus=0,  # the ranks get theirs from `on_this_machine`
            resources={"TPU": 0},  # looking for TPUs asks a metadata service too
            object_store_memory=80 << 20,
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
            dashboard_agent_listen_port=0,
        )
    return str(cluster.address)


def stop() -> None:
    """Ray's own shutdown takes seconds, and leaves agents that end later."""
    kill_sessions([os.getsid(0)])
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
