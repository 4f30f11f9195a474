"""gradhooks' own connections among the ranks of one process group.

Nothing is ever sent on the user's group, where it could pair with one of the user's own collectives.
"""

import os
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist

from gradhooks._torch import distributed as backends
from gradhooks._torch.nccl import OwnBackend, abort_together, group_aborts
from gradhooks.comm import bootstrap, descriptors
from gradhooks.comm.addresses import choose_interface, host_id, machine_id
from gradhooks.comm.collective import Gloo, Nccl
from gradhooks.comm.control import ControlPlane
from gradhooks.comm.cpu.channels import CpuChannels
from gradhooks.comm.cpu.tcp.ring import Ring, ring_neighbours
from gradhooks.comm.cuda_stream import CudaStream
from gradhooks.comm.exchange import Traffic
from gradhooks.comm.severing import Sockets, made_by_gloo
from gradhooks.comm.state_server import StateServer
from gradhooks.comm.stream import Channel, CommStream, Work
from gradhooks.comm.transport import Transport
from gradhooks.comm.waits import Fault, Waits
from gradhooks.errors import ConfigError, GradhooksError, Members, UnsupportedError

_Backend = TypeVar("_Backend")
_Transport = TypeVar("_Transport", bound=Transport)


class Communicator:
    """`connect` and the calls that give a channel are collective. The rest are local."""

    def __init__(self, group: dist.ProcessGroup, recoverable: bool = False) -> None:
        """If it is `recoverable`, another thread may interrupt it, and the process trains on afterwards."""
        self._begin(group, recoverable)

    def _begin(self, group: dist.ProcessGroup, recoverable: bool) -> None:
        self.rank, self.world = group.rank(), group.size()
        self.global_rank, self.global_world = dist.get_rank(), dist.get_world_size()
        self.members, self.group = Members(dist.get_process_group_ranks(group)), weakref.ref(group)
        self._store: dist.Store | None = None
        self.waits, self.traffic = Waits(recoverable), Traffic()
        self.streams: list[CommStream] = []
        self.hosts: list[list[int]] = []  # the ranks of each
        self.neighbours: dict[int, int] = {}  # the process id of each global rank on this host
        self._backend_names = dist.get_backend_config(group)
        self._timeout = float("inf")
        self._control: ControlPlane | None = None
        self._transports: list[Transport] = []
        self._gloo_sockets = Sockets()
        self._cpu: CpuChannels | None = None
        self._cuda: dict[torch.device, Channel] = {}
        self._cuda_broadcasts: dict[torch.device, Channel] = {}
        self.state_server: StateServer | None = None  # which outlives `close`

    @property
    def store(self) -> dist.Store:
        if self._store is None:
            group = self.group()
            assert group is not None
            self._store = self.waits.call(partial(store_of_this_start, group, "gradhooks"), "the job's store")
        return self._store

    def connect(self) -> None:
        mesh = bootstrap.connect(self.store, self.rank, self.members, self.waits)
        self._control = ControlPlane(mesh, self.rank, self.members, self.waits, self.traffic, self.issued)
        places = self.control.all_gather_object("connecting", [host_id(), machine_id()])
        pids = self.control.all_gather_object("connecting", os.getpid())
        self.run_id = self.control.from_rank_0("connecting", lambda: os.urandom(8).hex())
        hosts: dict[str, list[int]] = {}
        for rank, (host, _) in enumerate(places):
            hosts.setdefault(host, []).append(rank)
        self.hosts = list(hosts.values())
        self.neighbours = {self.members[rank]: pids[rank] for rank in hosts[places[self.rank][0]]}
        self.clock_offset = 0.0  # turns this host's Unix time into rank 0's
        if len({machine for _, machine in places}) > 1:
            offset = self._measure_clock_offset()
            self.clock_offset = 0.0 if places[0][1] == machine_id() else offset

    def restart(self, group: dist.ProcessGroup) -> None:
        """Abort, and become this rank's end of another group. `connect` comes next."""
        self.abort()
        self._begin(group, self.waits.is_recoverable)

    def abort(self) -> None:
        """Like `close`, but waits for no transfer. The results of those under way are undefined."""
        interrupt_together([self], with_torchs_groups=False)
        self.close()

    def await_devices(self) -> None:
        """Wait until the GPUs have finished every transfer, or raise the reason why they never will."""

        channels = [*self._cuda.values(), *self._cuda_broadcasts.values()]

        def are_idle(seconds: float) -> bool:
            is_busy = any(channel.stream.oldest() for channel in channels)
            time.sleep(0.001 if is_busy else 0)
            return not is_busy

        self.waits.until(are_idle, "its last transfers")

    def close(self) -> None:
        """End the threads and connections, once the devices have finished what was submitted."""
        self.waits.stopped.set()
        if self.state_server is not None:
            self.state_server.group_closed()
        for stream in self.streams:
            stream.close()
        for transport in self._transports:
            transport.close()
        if self._control is not None:
            self._control.close()
        self.streams, self._transports, self._cpu = [], [], None
        self._cuda, self._cuda_broadcasts = {}, {}
        self._store = dist.HashStore()  # the job's own may have a server that lives as long as it is held

    @property
    def control(self) -> ControlPlane:
        assert self._control is not None, "not connected"
        return self._control

    def gradient_channel(self, device: torch.device, choice: str, nbytes: int) -> Channel:
        """For `nbytes` of gradients on `device`, where `choice` is the config's `transport`."""
        if device.type == "cpu":
            return self._cpu_channels().for_gradients(choice, nbytes)
        channel = self._cuda_channel(device)
        if choice == "shared_memory":
            raise ConfigError(f'transport = "shared_memory" is for CPU models, and this one is on {device}')
        return channel

    def broadcast_channel(self, device: torch.device, nbytes: int) -> Channel:
        if device.type == "cpu":
            return self._cpu_channels().for_broadcast(nbytes)
        return self._cuda_broadcasts.get(device) or self._cuda_channel(device)

    def separate_broadcasts(self, device: torch.device) -> None:
        """Collective. Give broadcasts a channel of their own, so that none queues behind a long gather."""
        if device.type == "cuda" and device not in self._cuda_broadcasts:
            name = f"cuda-broadcast-{len(self._cuda_broadcasts)}"
            self._cuda_broadcasts[device] = self._connect_cuda(name, device)

    def serve_state(self) -> None:
        """Collective. From now on a rank can read what its peers publish."""
        if self.state_server is None:
            self.state_server = StateServer(self.rank, self.members, self.waits, self._progress)
            address = self.state_server.listen(on_loopback=len(self.hosts) == 1)
            self.state_server.meet(self.control.all_gather_object("connecting", address))

    def drop_unwanted_shares(self) -> None:
        """Collective. Free what this rank has published, unless some rank may still read it."""
        if (server := self.state_server) is not None:
            server.keys.model_wrapped()
            server.keep_only(
                set().union(*self.control.all_gather_object("wrapping a model", server.wanted()))
            )

    def _progress(self) -> list[int]:
        return [self.traffic.rounds, self.issued()]

    def is_capturing(self) -> bool:
        """Whether the caller's work is being recorded into a CUDA graph."""
        return bool(self._cuda) and torch.cuda.is_current_stream_capturing()

    @property
    def was_captured(self) -> bool:
        """Whether a CUDA graph has recorded one of its transfers."""
        return any(transport.was_captured for transport in self._transports)

    def wait_all(self) -> None:
        """Put the caller's next work after every submitted transfer."""
        self.wait_for(self.streams)

    def wait_for(self, transfers: Iterable[Work | CommStream]) -> None:
        """Put the caller's next work after these transfers, or after all of these streams' transfers."""
        try:
            for each in transfers:
                each.wait()
        except BaseException as error:
            self.fail(error)
            raise
        self.confirm()

    def confirm(self) -> None:
        """Where NCCL may be aborted, wait for the device, and raise unless what it has received is sound.

        The host runs ahead of its device. It must not queue a step that would run on an aborted reduction.
        """
        if self.waits.is_recoverable and self._cuda and not self.is_capturing():
            with self.waits.blocking("its device"):
                for device in self._cuda:
                    torch.cuda.current_stream(device).synchronize()
            self.waits.raise_fault()

    def fail(self, error: BaseException, doing: str = "reducing gradients") -> None:
        """End the job for a local error that leaves this rank's transfers out of step with its peers'."""
        message = f"rank {self.global_rank} failed while {doing}: {type(error).__name__}: {error}"
        self.waits.fail(Fault(GradhooksError, message, [self.global_rank]))

    def set_timeout(self, seconds: float) -> None:
        """NCCL ends the process, from a thread that needs no GIL, once a collective has taken this long."""
        self._timeout = seconds
        for transport in self._transports:
            if isinstance(transport, Nccl):
                transport.set_timeout(seconds)

    def issued(self) -> int:
        """How many collectives the user has called on their own group."""
        with suppress(RuntimeError, AttributeError):
            return backends.collectives_issued(self.group())  # type: ignore[arg-type]
        return 0

    def own(self, transport: _Transport) -> _Transport:
        """Have it closed with this communicator."""
        self._transports.append(transport)
        return transport

    def gloo(self, name: str, ranks: Sequence[int]) -> Gloo:
        """Collective among `ranks`. Gloo chooses its address only where that is known to work."""
        tried = "gloo" in self._backend_names or len(self.hosts) == 1 or os.environ.get("GLOO_SOCKET_IFNAME")
        store, interface = dist.PrefixStore(name, self.store), None if tried else choose_interface()
        make = partial(backends.gloo_backend, store, ranks.index(self.rank), len(ranks), interface)
        if problem := descriptors.make_room(len(ranks), descriptors.SPARE):
            self.waits.fail(Fault(GradhooksError, problem, [self.global_rank]))
            self.waits.raise_fault()
        with (
            self._gloo_sockets.noting(made_by_gloo(backends.NO_TIMEOUT))
            if self.waits.is_recoverable
            else nullcontext()
        ):
            backend = self._connect_backend(make, "its peers to connect")
        return self.own(Gloo(backend, self.waits.stopped))

    def ring(self) -> Ring:
        """Collective."""
        store, peers = dist.PrefixStore("ring", self.store), ring_neighbours(self.rank, self.world)
        mesh = bootstrap.connect(store, self.rank, self.members, self.waits, peers)
        return self.own(Ring(self.rank, self.world, mesh))

    def _cpu_channels(self) -> CpuChannels:
        if self._cpu is None:
            self._cpu = CpuChannels(self)
            self.streams.append(self._cpu.stream)
        return self._cpu

    def _cuda_channel(self, device: torch.device) -> Channel:
        if device not in self._cuda:
            self._cuda[device] = self._connect_cuda(f"cuda-{len(self._cuda)}", device)
        return self._cuda[device]

    def _connect_cuda(self, name: str, device: torch.device) -> Channel:
        if device.type != "cuda":
            raise UnsupportedError(
                f"gradhooks reduces on CPU and CUDA, and this model has tensors on {device}"
            )
        stream, group = CudaStream(device), self.group()
        self.streams.append(stream)
        if "nccl" not in self._backend_names or group is None:
            channel = Channel(stream, [self.gloo(name, range(self.world))], may_overlap=False)
        else:
            make = partial(_first_call, dist.PrefixStore(name, self.store), group, self._timeout, device)
            channel = Channel(stream, [self.own(self._connect_backend(make, "NCCL to connect"))])
            self.waits.raise_fault()  # one that came before an interrupt could know of this transport
            with self.waits.blocking("NCCL to connect"), torch.cuda.device(device):
                channel.submit(partial(_connect_nccl, device), "NCCL to connect").wait()
        return channel

    def _connect_backend(self, make: Callable[[], _Backend], what: str) -> _Backend:
        """No abort reaches a backend that is still connecting, so a rank that must go on abandons it."""
        if self.waits.is_recoverable:
            return self.waits.call(make, what)
        with self.waits.blocking(what):
            return make()

    def _measure_clock_offset(self) -> float:
        """At some instant of a round every rank is inside it. That bounds the offset from rank 0's clock."""
        spans = []
        for _ in range(8):
            entered = time.time()
            self.control.all_reduce_object("comparing clocks", 0, max)
            spans.append([entered, time.time()])
        pairs = list(zip(self.control.from_rank_0("comparing clocks", lambda: spans), spans, strict=True))
        lowest = max(theirs[0] - mine[1] for theirs, mine in pairs)
        highest = min(theirs[1] - mine[0] for theirs, mine in pairs)
        return (lowest + highest) / 2


def interrupt_together(
    comms: Iterable[Communicator], with_torchs_groups: bool, device: torch.device | None = None
) -> None:
    """End the transfers of these communicators at once. `device` is this rank's, in case they use none."""
    ours: list[Nccl] = []
    for comm in comms:
        comm._gloo_sockets.sever()
        ours += [transport for transport in comm._transports.copy() if isinstance(transport, Nccl)]
    device = ours[0].device if ours else device
    if device is not None and device.type == "cuda":
        aborts = [transport.abort for transport in ours]
        abort_together([*aborts, *(group_aborts() if with_torchs_groups else ())], device)


def _first_call(store: dist.Store, group: dist.ProcessGroup, timeout: float, device: torch.device) -> Nccl:
    """NCCL makes its communicator here: at once, or in an older torch, at the first collective."""
    with torch.cuda.device(device):
        transport = Nccl(OwnBackend(store, group, device, timeout), device)
        transport.all_reduce(torch.zeros(1, device=device))
    return transport


def _connect_nccl(device: torch.device, transport: Transport) -> None:
    """NCCL connects at the first use of each pattern, and blocks the host to do so. A hook must not."""
    one, many = torch.zeros(1, device=device), torch.zeros(transport.world, device=device)
    transport.all_gather(many, one)
    transport.broadcast(one, 0)


def store_of_this_start(group: dist.ProcessGroup, prefix: str) -> dist.Store:
    """A store can outlive both a restart and a process group, so each start gets keys of its own."""
    one_agent = os.environ.get("GROUP_WORLD_SIZE", "1") == "1"  # agents' counts differ
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT") if one_agent else None
    store = dist.PrefixStore(f"{prefix}/{attempt}", group.get_group_store())
    return dist.PrefixStore(str(store.add(f"starts/{group.rank()}", 1)), store)
