"""Connect each rank to a few of its peers, with nothing but the job's store to go by."""

import json
import time
from collections.abc import Iterable, Sequence
from typing import Any

import torch.distributed as dist

from gradhooks.comm import descriptors
from gradhooks.comm.addresses import LOOPBACK, choose_interface, host_id, own_address
from gradhooks.comm.exchange import hops
from gradhooks.comm.handshake import Handshake, PeerAddress
from gradhooks.comm.sockets import Mesh
from gradhooks.comm.transport import POLL_SECONDS
from gradhooks.comm.waits import Fault, Waits
from gradhooks.errors import GradhooksError, Members

_CONNECT_SECONDS = 30.0
_WHAT = "its peers to connect"


def connect(store: dist.Store, rank: int, members: Members, waits: Waits, wanted: Iterable[int] = ()) -> Mesh:
    """Collective. Connect to the `wanted` ranks, or by default to the few that a control round meets."""
    peers = sorted(set(wanted) or {peer for hop in hops(rank, len(members)) for peer in hop})
    lower, higher = [peer for peer in peers if peer < rank], [peer for peer in peers if peer > rank]
    if problem := descriptors.make_room(len(peers) + bool(higher), spare=1):
        waits.fail(Fault(GradhooksError, problem, [members[rank]]))
    _write(store, f"host/{rank}", host_id(), waits)
    with Handshake(rank, peers) as handshake:
        try:
            if higher:
                near = all(host == host_id() for host in _read(store, "host", higher, waits))
                address = handshake.listen(*(LOOPBACK if near else own_address(choose_interface())))
                _write(store, f"address/{rank}", address, waits)
            for peer, theirs in zip(lower, _read(store, "address", lower, waits), strict=True):
                handshake.call(peer, PeerAddress(*theirs), _CONNECT_SECONDS)
            waits.until(handshake.answer, _WHAT)
        except OSError as error:
            message = (
                f"rank {members[rank]} could not connect to its peers: {error}. Set GLOO_SOCKET_IFNAME or "
                "NCCL_SOCKET_IFNAME to the network interface on which the hosts reach each other."
            )
            waits.fail(Fault(GradhooksError, message, [members[rank]]))
            waits.raise_fault()
        return Mesh(handshake.take_connections(), waits.stopped)


def _write(store: dist.Store, key: str, value: object, waits: Waits) -> None:
    waits.call(lambda: store.set(key, json.dumps(value)), _WHAT)


def _read(store: dist.Store, name: str, ranks: Sequence[int], waits: Waits) -> list[Any]:
    """Polled, because a wait inside the store has the store's time-out, and blocks its other users."""
    keys, began = [f"{name}/{rank}" for rank in ranks], time.monotonic()

    def read() -> list[bytes]:
        while not store.check(keys):
            waits.raise_fault()
            time.sleep(min(POLL_SECONDS, 0.001 + (time.monotonic() - began) / 10))
        return store.multi_get(keys)

    return [json.loads(value) for value in waits.call(read, _WHAT)] if keys else []
