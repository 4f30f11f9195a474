"""Which host this rank is on, and the interface and address at which other hosts can reach it."""

import fcntl
import os
import socket
from contextlib import suppress
from pathlib import Path

LOOPBACK = socket.AF_INET, "127.0.0.1"
_GET_IPV4_ADDRESS = 0x8915  # Linux's SIOCGIFADDR


def machine_id() -> str:
    """The same for processes that share a clock."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def host_id() -> str:
    """The same for processes that can see each other's memory, with no network link between them."""
    parts = [machine_id(), os.environ.get("GRADHOOKS_HOST_ID", "")]
    with suppress(OSError):
        parts += [os.readlink("/proc/self/ns/pid"), os.readlink("/proc/self/ns/net")]
    return " ".join(parts)


def choose_interface() -> str | None:
    """The interface for connections between hosts. None stands for whatever the host's name resolves to.

    Many systems resolve the name to loopback, which NCCL never notices and other hosts cannot reach.
    """
    if named := os.environ.get("GLOO_SOCKET_IFNAME"):
        return named.split(",")[0]
    if (chosen := os.environ.get("NCCL_SOCKET_IFNAME", "")) and not chosen.startswith("^"):
        names = [name for _, name in socket.if_nameindex()]
        for wanted in chosen.removeprefix("=").split(","):
            matches = [
                name for name in names if name == wanted or (chosen[0] != "=" and name.startswith(wanted))
            ]
            if matches:
                return min(matches, key=len)
    return _default_route() if _name_is_loopback() else None


def own_address(interface: str | None) -> tuple[socket.AddressFamily, str]:
    """The interface's address, or else what the host's name resolves to, as for Gloo."""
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
    except OSError:
        return True


def _default_route() -> str | None:
    """Its interface. A cluster's private network may have none, and then the only other will do."""
    with suppress(OSError):
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
        only = routes[0][0] if len({route[0] for route in routes}) == 1 else None
        return next((route[0] for route in routes if route[1] == "00000000"), only)
    return None
