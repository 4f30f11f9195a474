"""A real slow link: each rank in its own network namespace, joined by veth and shaped by `tc tbf`.

The namespaces have no names. Each is held by a process that ends when its pipe from this one closes, so
the kernel removes them, with their interfaces, even after SIGKILL. The host's own network is not touched.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gradhooks.comm.startup import nccl_as_own_host
from gradhooks.config import values
from gradhooks.errors import ConfigError, UnsupportedError

_PACKAGES = {"ip": "iproute2", "tc": "iproute2", "unshare": "util-linux", "nsenter": "util-linux"}


@dataclass(frozen=True)
class Place:
    """Where a rank runs: what goes before its command, and how it finds its peers."""

    prefix: list[str]
    env: dict[str, str]


def parse_rate(text: str) -> int:
    """Bits a second, within what `tc` can shape."""
    rate = round(values.bits_per_second(text))
    if not 10**6 <= rate <= 10**12:
        raise ConfigError(
            f'--link: "{text}" is not a rate from 1mbit to 1000gbit. Write it like 2gbit or 500mbit.'
        )
    return rate


def bytes_sent() -> int:
    """By the calling rank so far, if it is behind a link."""
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.partition(":")[2].split()[8]) for line in lines if line.strip().startswith("eth0:"))


@contextlib.contextmanager
def places(world: int, rate: int | None) -> Iterator[list[Place]]:
    """A place for each rank: all on loopback, or each behind a link of `rate` bits a second each way."""
    if rate is None:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        env = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        yield [Place([], env)] * world
        return
    if not 2 <= world <= 250:
        raise ConfigError("--link needs from 2 to 250 ranks.")
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(_namespace()) for _ in range(world)]
        if world == 2:
            hosts[0].run("ip", f"link add eth0 type veth peer name eth0 netns {hosts[1].pid}")
        else:
            _join_by_switch(stack.enter_context(_namespace()), hosts, rate)
        for rank, host in enumerate(hosts):
            host.run("ip", "link set lo up")
            host.run("ip", f"address add 10.0.0.{rank + 1}/24 dev eth0")
            host.shape("eth0", rate)
        env = {"MASTER_ADDR": "10.0.0.1", "GLOO_SOCKET_IFNAME": "eth0", "NCCL_SOCKET_IFNAME": "eth0"}
        yield [Place(host.prefix, env | nccl_as_own_host(f"bench-{host.pid}")) for host in hosts]


class _Namespace:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.prefix = [_tool("nsenter"), f"--net=/proc/{pid}/ns/net"]

    def run(self, tool: str, arguments: str) -> None:
        done = subprocess.run([*self.prefix, _tool(tool), *arguments.split()], capture_output=True, text=True)
        if done.returncode:
            raise UnsupportedError(
                f"--link: `{tool} {arguments}` failed: {done.stderr.strip()}\n"
                "It needs CAP_NET_ADMIN, and a kernel with veth, bridge and sch_tbf."
            )

    def shape(self, interface: str, rate: int) -> None:
        burst = max(128 << 10, rate // 8000)  # a millisecond's worth, and room for one offloaded segment
        self.run("tc", f"qdisc add dev {interface} root tbf rate {rate}bit burst {burst} latency 100ms")
        self.run("ip", f"link set {interface} up")


def _join_by_switch(switch: _Namespace, hosts: list[_Namespace], rate: int) -> None:
    switch.run("ip", "link add switch up type bridge")
    for rank, host in enumerate(hosts):
        switch.run("ip", f"link add port{rank} master switch type veth peer name eth0 netns {host.pid}")
        switch.shape(f"port{rank}", rate)


@contextlib.contextmanager
def _namespace() -> Iterator[_Namespace]:
    command = [_tool("unshare"), "--net", "sh", "-c", "echo ready; read line"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True) as holder:
        assert holder.stdout is not None
        answer = holder.stdout.readline().strip()
        if answer != "ready":
            raise UnsupportedError(
                f"--link lacks the right to make network namespaces ({answer}). Run it as root; in a "
                "container, add the capabilities SYS_ADMIN and NET_ADMIN."
            )
        yield _Namespace(holder.pid)


def _tool(name: str) -> str:
    if sys.platform != "linux":
        raise UnsupportedError("--link needs Linux, for its network namespaces.")
    path = shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    if path is None:
        raise UnsupportedError(f"--link needs the `{name}` command. Install {_PACKAGES[name]}.")
    return path
