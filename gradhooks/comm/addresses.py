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
    usual = _default_route() if _address_of_name().startswith("127.") else None
    if not (setting := os.environ.get("NCCL_SOCKET_IFNAME")):
        return usual
    allowed = _allowed_by_nccl(setting)
    if setting.startswith("^"):  # it only rules some out, so the usual choice stands unless it is among them
        allowed.pop("lo", None)
        if usual in allowed or (
            usual is None and any(_address_of_name() in each for each in allowed.values())
        ):
            return usual
    return next(iter(allowed), usual)


def _allowed_by_nccl(setting: str) -> dict[str, list[str]]:
    """The interfaces that NCCL would use, in its order, with their addresses.

    The setting lists prefixes, or whole names after "=". A leading "^" turns it into a list to avoid. NCCL
    skips an interface that is down or has no address, as the spare ports of a network card often are.
    """
    import psutil

    avoids, exact = setting.startswith("^"), setting.removeprefix("^").startswith("=")
    listed = tuple(filter(None, setting.lstrip("^=").split(",")))
    addresses, states = psutil.net_if_addrs(), psutil.net_if_stats()
    allowed: dict[str, list[str]] = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        for _, name in socket.if_nameindex():
            is_listed = name in listed if exact else name.startswith(listed)
            usable = [
                a.address for a in addresses.get(name, ()) if a.family == family and _is_routable(a.address)
            ]
            if is_listed != avoids and usable and name in states and states[name].isup:
                allowed.setdefault(name, []).extend(usable)
    return allowed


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
        if family in (socket.AF_INET, socket.AF_INET6) and _is_routable(address):
            return family, address
    raise OSError(f"{interface or socket.gethostname()} has no address that other hosts can reach")


def _is_routable(address: str) -> bool:
    return not address.startswith("fe80:")


def _address_of_name() -> str:
    """The address that the host's name resolves to."""
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        return LOOPBACK[1]


def _default_route() -> str | None:
    """Its interface. A cluster's private network may have none, and then the only other will do."""
    with suppress(OSError):
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
        only = routes[0][0] if len({route[0] for route in routes}) == 1 else None
        return next((route[0] for route in routes if route[1] == "00000000"), only)
    return None
