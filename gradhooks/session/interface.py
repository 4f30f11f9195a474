"""The network interface and address at which peers on other hosts can reach this rank."""

import fcntl
import os
import socket
from contextlib import suppress
from pathlib import Path

_GET_IPV4_ADDRESS = 0x8915  # Linux's SIOCGIFADDR


def control_interface() -> str | None:
    """The interface for the control connection of a job that has only used NCCL. None leaves it to Gloo.

    Gloo binds to whatever the host's name resolves to. Many systems resolve that to loopback, which NCCL
    never notices and peers on other hosts cannot reach.
    """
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


def own_address(interface: str) -> tuple[socket.AddressFamily, str]:
    """The address that Gloo takes: the interface's, or else what the host's name resolves to."""
    if interface:
        with suppress(OSError), socket.socket() as probe:  # the usual case, without psutil's memory
            answer = fcntl.ioctl(probe, _GET_IPV4_ADDRESS, interface.encode().ljust(40, b"\0"))
            return socket.AF_INET, socket.inet_ntoa(answer[20:24])
        import psutil

        found = [(each.family, each.address) for each in psutil.net_if_addrs().get(interface, ())]
    else:
        resolved = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)
        found = [(family, str(address[0])) for family, *_, address in resolved]
    for family, address in found:
        if family in (socket.AF_INET, socket.AF_INET6) and not address.startswith("fe80:"):
            return family, address
    raise OSError(f"{interface or socket.gethostname()} has no address that other hosts can reach")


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
