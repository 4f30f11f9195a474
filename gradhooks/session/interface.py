"""Pick a network interface for the control connection of a job that has only ever used NCCL.

Gloo binds to whatever the host's name resolves to. Many systems resolve that to loopback, which NCCL never
notices and peers on other hosts cannot reach.
"""

import os
import socket
from contextlib import suppress
from pathlib import Path


def control_interface() -> str | None:
    """None leaves the choice to Gloo."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    if (chosen := os.environ.get("NCCL_SOCKET_IFNAME", "")) and not chosen.startswith("^"):
        names = [name for _, name in socket.if_nameindex()]
        for wanted in chosen.removeprefix("=").split(","):
            matches = [
                name for name in names if name == wanted or (chosen[0] != "=" and name.startswith(wanted))
            ]
            if matches:
                return min(matches, key=len)
    several_hosts = os.environ.get("LOCAL_WORLD_SIZE") != os.environ.get("WORLD_SIZE")
    return _default_route() if several_hosts and _name_is_loopback() else None


def _name_is_loopback() -> bool:
    try:
        return socket.gethostbyname(socket.gethostname()).startswith("127.")
    except OSError:  # Gloo falls back to loopback
        return True


def _default_route() -> str | None:
    with suppress(OSError):
        routes = (line.split() for line in Path("/proc/net/route").read_text().splitlines())
        return next((route[0] for route in routes if route[1] == "00000000"), None)
    return None
