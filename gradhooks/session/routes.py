"""Choose and connect what carries each device's gradients. Every call here is collective."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from gradhooks._torch import distributed as backends
from gradhooks.errors import ConfigError, UnsupportedError
from gradhooks.session.control import Control
from gradhooks.session.dialer import Dialer
from gradhooks.transport import arena
from gradhooks.transport.base import Transport
from gradhooks.transport.collective import Collective
from gradhooks.transport.lane import Route
from gradhooks.transport.shared_memory import Host, SharedMemory
from gradhooks.transport.stream_lane import StreamLane
from gradhooks.transport.tcp import Tcp
from gradhooks.transport.thread_lane import ThreadLane
from gradhooks.watchdog import Watchdog, report

_TRACKS = 2  # while one transfer waits for a reply or a core, the other keeps the link busy
_INBOX_SHARE = 0.023  # of the largest model's gradients for each track, so that both stay under 5%
_SMALL_BROADCAST_BYTES = 256 << 10


class Routes:
    def __init__(
        self,
        connect: Callable[[str, Callable[[dist.Store], Any]], backends.Backend],
        dialer: Dialer,
        control: Control,
        watchdog: Watchdog,
        hosts: Sequence[str],
        nccl_ranks: list[int] | None,
    ) -> None:
        self._connect, self._dialer, self._stopped = connect, dialer, dialer.stopped
        self._control, self._watchdog, self._nccl_ranks = control, watchdog, nccl_ranks
        self._hosts = [
            [rank for rank, its in enumerate(hosts) if its == host] for host in dict.fromkeys(hosts)
        ]
        self._neighbours = next(ranks for ranks in self._hosts if control.rank in ranks)
        self._collective: dict[torch.device, Route] = {}
        self._direct: Route | None = None
        self._most_bytes = 0
        self._shared: SharedMemory | str | None = None  # a string says why there is none

    def choose(self, device: torch.device, choice: str, nbytes: int) -> Route:
        """The route for `nbytes` of gradients on `device`, where `choice` is the config's `transport`."""
        route = self.collective(device)
        if choice == "shared_memory" and device.type != "cpu":
            raise ConfigError(f'transport = "shared_memory" is for CPU models, and this one is on {device}')
        if choice == "collective" or device.type != "cpu" or self._control.world == 1:
            return route
        route = self._direct = self._direct or self._connect_directly(route)
        self._size_inboxes(route, nbytes)
        if len(self._hosts) == self._control.world:
            if choice == "shared_memory":
                raise ConfigError('transport = "shared_memory" needs ranks that share a host, and no two do')
            return route
        if self._shared is None:
            self._shared = self._share_memory(route.transports[0])
        problem = self._shared if isinstance(self._shared, str) else self._lack_of_room(nbytes)
        if problem:
            if self._control.rank == 0:
                report(
                    "warning", f"gradients go through sockets, which is slower than shared memory: {problem}"
                )
            return route
        assert isinstance(self._shared, SharedMemory)
        return Route(route.lane, [self._shared])

    def for_broadcast(self, device: torch.device, nbytes: int) -> Route:
        """A root that sends to each peer itself is quickest for few bytes, and a tree for many."""
        direct = self._direct if device.type == "cpu" and nbytes <= _SMALL_BROADCAST_BYTES else None
        return direct or self.collective(device)

    def collective(self, device: torch.device) -> Route:
        if device not in self._collective:
            route = self._collective[device] = self._open(device, f"data-{len(self._collective)}")
            self._watchdog.lanes.append(route.lane)
        return self._collective[device]

    def _open(self, device: torch.device, name: str) -> Route:
        everyone = range(self._control.world)
        if device.type == "cpu":
            return Route(ThreadLane(_TRACKS), [self._gloo(f"{name}-{n}", everyone) for n in range(_TRACKS)])
        if device.type != "cuda":
            raise UnsupportedError(
                f"gradhooks reduces on CPU and CUDA, and this model has tensors on {device}"
            )
        if self._nccl_ranks is None:
            return Route(StreamLane(device), [self._gloo(name, everyone)], may_overlap=False)
        make = partial(backends.nccl_backend, rank=self._control.rank, global_ranks=self._nccl_ranks)
        route = Route(StreamLane(device), [Collective("nccl", self._connect(name, make), self._stopped)])
        self._watchdog.blocking(lambda: route.submit(partial(_warm_up, device), "NCCL"), "NCCL to connect")
        return route

    def _gloo(self, name: str, ranks: Sequence[int]) -> Collective:
        make = partial(backends.gloo_backend, rank=ranks.index(self._control.rank), world=len(ranks))
        return Collective("gloo", self._connect(name, make), self._stopped)

    def _connect_directly(self, gloo: Route) -> Route:
        """The same lane over TCP connections of our own, or `gloo` if there can be none."""
        meshes = [self._dialer.mesh([range(self._control.world)]) for _ in range(_TRACKS)]
        if not all(meshes):
            return gloo
        memory = None
        with suppress(OSError):
            memory = arena.Arena(shared=False)
        return Route(gloo.lane, [Tcp(mesh, memory) for mesh in meshes if mesh])

    def _size_inboxes(self, route: Route, nbytes: int) -> None:
        self._most_bytes = max(self._most_bytes, nbytes)
        for transport in route.transports:
            if isinstance(transport, Tcp):
                transport.limit_inboxes(int(self._most_bytes * _INBOX_SHARE))

    def _share_memory(self, everyone: Transport) -> SharedMemory | str:
        host: Host | None = None
        try:
            host = Host(self._control.rank, self._neighbours, self._stopped)
            card = host.card()
        except (OSError, AttributeError) as error:  # AttributeError: not Linux
            card = {"problem": str(error)}
        cards = self._control.meet("sharing memory", card)
        problem = next((card["problem"] for card in cards if "problem" in card), None)
        if problem is None and host is not None:
            try:
                host.connect(cards)
            except (OSError, ValueError) as error:
                problem = str(error)
        problem = next(filter(None, self._control.meet("sharing memory", problem)), None)
        if problem is not None or host is None:
            return str(problem)
        host.seal()
        slices = min(map(len, self._hosts))
        if len(self._hosts) == 1:
            return SharedMemory(host, slices, everyone, everyone, None)
        within = self._gloo(f"within-{self._neighbours[0]}", self._neighbours)
        owners = [[ranks[index] for ranks in self._hosts] for index in range(slices)]
        across: Transport | None = None
        if mesh := self._dialer.mesh(owners):
            across = Tcp(mesh, host.arena)
        elif host.index < slices:
            across = self._gloo(f"across-{host.index}", owners[host.index])
        return SharedMemory(host, slices, everyone, within, across)

    def _lack_of_room(self, nbytes: int) -> str | None:
        needed, free = nbytes * len(self._neighbours), arena.free_bytes()
        problem = (
            f"{arena.DIRECTORY} has {free / 1e6:.0f} MB free, and the ranks of one host need "
            f"{needed / 1e6:.0f} MB. In Docker, raise --shm-size."
        )
        return next(
            filter(None, self._control.meet("sharing memory", problem if needed > free else None)), None
        )


def _warm_up(device: torch.device, transport: Transport) -> None:
    """NCCL connects on the first use of each pattern, and blocks the host to do so. A hook must not."""
    one, many = torch.zeros(1, device=device), torch.zeros(transport.world, device=device)
    transport.all_reduce(one)
    transport.all_gather(many, one)
