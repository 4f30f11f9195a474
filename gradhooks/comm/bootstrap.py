"""Connect the control plane, with nothing but the job's store to go by."""

import json
import time
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from gradhooks.comm.addresses import LOOPBACK, choose_interface, host_id, own_address
from gradhooks.comm.exchange import hops
from gradhooks.comm.handshake import Handshake, PeerAddress
from gradhooks.comm.sockets import Mesh
from gradhooks.comm.waits import Fault, Waits
from gradhooks.errors import GradhooksError

_CONNECT_SECONDS = 30.0
_WHAT = "its peers to connect"


def connect(store: dist.Store, rank: int, world: int, waits: Waits) -> Mesh:
    """Collective. Each rank connects only to the 2 log(world) peers that it meets in a round."""
    peers = sorted({peer for hop in hops(rank, world) for peer in hop})
    lower, higher = [peer for peer in peers if peer < rank], [peer for peer in peers if peer > rank]
    store.set(f"host/{rank}", json.dumps(host_id()))
    with Handshake(rank, peers) as handshake:
        try:
            if higher:
                near = all(host == host_id() for host in _read(store, "host", higher, waits))
                address = handshake.listen(*(LOOPBACK if near else own_address(choose_interface())))
                store.set(f"address/{rank}", json.dumps(address))
            for peer, theirs in zip(lower, _read(store, "address", lower, waits), strict=True):
                handshake.call(peer, PeerAddress(*theirs), _CONNECT_SECONDS)
            waits.until(handshake.answer, _WHAT)
        except OSError as error:
            message = (
                f"rank {rank} could not connect to its peers: {error}. Set GLOO_SOCKET_IFNAME or "
                "NCCL_SOCKET_IFNAME to the network interface on which the hosts reach each other."
            )
            waits.fail(Fault(GradhooksError, message, [rank]))
            waits.raise_fault()
        return Mesh(handshake.take_connections(), waits.stopped)


def _read(store: dist.Store, name: str, ranks: Sequence[int], waits: Waits) -> list[Any]:
    """Polled, because nothing could end a wait inside the store."""
    keys, began = [f"{name}/{rank}" for rank in ranks], time.monotonic()

    def are_there(seconds: float) -> bool:
        if store.check(keys):
            return True
        time.sleep(min(seconds, 0.001 + (time.monotonic() - began) / 10))
        return False

    if not keys:
        return []
    waits.until(are_there, _WHAT)
    return [json.loads(value) for value in store.multi_get(keys)]
