"""Choose and connect what carries the tensors of CPU ranks. Every call here is collective."""

from collections.abc import Sequence
from contextlib import suppress

from gradhooks.comm import descriptors
from gradhooks.comm.cpu import arena
from gradhooks.comm.cpu.peers import Peers
from gradhooks.comm.cpu.shared_memory import Host, SharedMemory
from gradhooks.comm.cpu.tcp.bootstrap import TcpBootstrap
from gradhooks.comm.cpu.tcp.transport import Tcp
from gradhooks.comm.cpu.threads import SideThreads
from gradhooks.comm.stream import Channel
from gradhooks.comm.transport import Transport
from gradhooks.errors import ConfigError
from gradhooks.telemetry.events import report

_THREADS = 2  # while one transfer waits for a reply or a core, the other keeps the link busy
_INBOX_SHARE = 0.023  # of the largest model's gradients for each thread, so that both take under 5%
_LEAST_INBOX_BYTES = 512 << 10  # with less, a small model's transfers wake a thread so often that it shows
_SMALL_BROADCAST_BYTES = 256 << 10


class CpuChannels:
    """Each transport takes a descriptor for every peer, so it is connected only once something needs it."""

    def __init__(self, comm: Peers) -> None:
        self._comm, self._tcp = comm, TcpBootstrap(comm)
        self._neighbours = next(ranks for ranks in comm.hosts if comm.rank in ranks)
        shortage = comm.world > 1 and self._first_problem(
            descriptors.make_room(comm.world, descriptors.SPARE)
        )
        if shortage and comm.rank == 0:
            report("warning", f"gradients go round a ring of sockets, which is slow: {shortage}")
        self._gloo: list[Transport] = [] if shortage else [comm.gloo("cpu-0", range(comm.world))]
        self._ring = comm.ring() if shortage else None
        self._direct: list[Transport] = []  # over TCP connections of our own
        self.stream = SideThreads(_THREADS, comm.waits)
        self._memory: arena.Arena | None = None  # from which those send
        self._most_bytes = 0
        self._shared: SharedMemory | str | None = None  # a string says why there is none

    def for_gradients(self, choice: str, nbytes: int) -> Channel:
        """`choice` is the config's `transport`."""
        comm = self._comm
        if self._ring is not None:
            return Channel(self.stream, [self._ring])
        if choice == "collective" or comm.world == 1:
            return self._over_gloo()
        self._most_bytes = max(self._most_bytes, nbytes)
        self._connect_directly(1)
        if len(comm.hosts) == comm.world:
            if choice == "shared_memory":
                raise ConfigError('transport = "shared_memory" needs ranks that share a host, and no two do')
            return self._over_sockets()
        if self._shared is None:
            self._shared = self._share_memory((self._direct or self._gloo)[0])
        problem = self._shared if isinstance(self._shared, str) else self._lack_of_room(nbytes)
        if problem:
            if comm.rank == 0:
                report(
                    "warning", f"gradients go through sockets, which is slower than shared memory: {problem}"
                )
            return self._over_sockets()
        assert isinstance(self._shared, SharedMemory)
        return Channel(self.stream, [self._shared])

    def for_broadcast(self, nbytes: int) -> Channel:
        """A root that sends to each peer itself is quickest for few bytes, and a tree for many."""
        direct = self._direct if nbytes <= _SMALL_BROADCAST_BYTES else []
        return Channel(self.stream, [self._ring or (direct or self._gloo)[0]])

    def _over_sockets(self) -> Channel:
        self._connect_directly(_THREADS)
        return Channel(self.stream, self._direct.copy()) if self._direct else self._over_gloo()

    def _over_gloo(self) -> Channel:
        world = self._comm.world
        while len(self._gloo) < _THREADS and not self._lack_of_descriptors(world):
            self._gloo.append(self._comm.gloo(f"cpu-{len(self._gloo)}", range(world)))
        return Channel(self.stream, self._gloo.copy())

    def _connect_directly(self, count: int) -> None:
        """Have that many transports over TCP connections of our own, if there can be any."""
        with suppress(OSError, AttributeError):  # AttributeError: this Python has no memfd_create
            self._memory = self._memory or arena.Arena(shared=False)
        everyone = [range(self._comm.world)]
        while len(self._direct) < count and (transport := self._connect_tcp(everyone, self._memory)):
            self._direct.append(transport)
        for transport in self._direct:
            assert isinstance(transport, Tcp)
            transport.limit_inboxes(max(int(self._most_bytes * _INBOX_SHARE), _LEAST_INBOX_BYTES))

    def _connect_tcp(self, groups: Sequence[Sequence[int]], memory: arena.Arena | None) -> Transport | None:
        transport = self._tcp.connect(groups, memory)
        return transport and self._comm.own(transport)

    def _share_memory(self, everyone: Transport) -> SharedMemory | str:
        comm = self._comm
        host: Host | None = None
        if problem := self._lack_of_descriptors(len(self._neighbours) * (1 + (len(comm.hosts) > 1))):
            return problem
        try:
            host = Host(comm.rank, self._neighbours, comm.waits.stopped)
            address = host.address()
        except (OSError, AttributeError) as error:  # AttributeError: not Linux
            address = {"problem": str(error)}
        addresses = comm.control.all_gather_object("sharing memory", address)
        problem = next((address["problem"] for address in addresses if "problem" in address), None)
        if problem is None and host is not None:
            try:
                host.connect(addresses)
            except (OSError, ValueError) as error:
                problem = str(error)
        problem = self._first_problem(problem)
        if problem is not None or host is None:
            return str(problem)
        slices = min(map(len, comm.hosts))
        if len(comm.hosts) == 1:
            return comm.own(SharedMemory(host, slices, everyone, everyone, None))
        within = comm.gloo(f"within-{self._neighbours[0]}", self._neighbours)
        owners = [[ranks[index] for ranks in comm.hosts] for index in range(slices)]
        across = self._connect_tcp(owners, host.arena)
        if across is None and host.index < slices:
            across = comm.gloo(f"across-{host.index}", owners[host.index])
        return comm.own(SharedMemory(host, slices, everyone, within, across))

    def _lack_of_room(self, nbytes: int) -> str | None:
        needed, free = nbytes * len(self._neighbours), arena.free_bytes()
        problem = (
            f"{arena.DIRECTORY} has {free / 1e6:.0f} MB free, and the ranks of one host need "
            f"{needed / 1e6:.0f} MB. In Docker, raise --shm-size."
        )
        return self._first_problem(problem if needed > free else None)

    def _lack_of_descriptors(self, count: int) -> str | None:
        return self._first_problem(descriptors.make_room(count, descriptors.SPARE_BESIDE_OPTIONAL))

    def _first_problem(self, mine: str | None) -> str | None:
        return next(filter(None, self._comm.control.all_gather_object("sharing memory", mine)), None)
