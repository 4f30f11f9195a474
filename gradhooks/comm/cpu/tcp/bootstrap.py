"""Connect direct TCP where it is known to pay, and Gloo's settings allow it."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from gradhooks.comm import descriptors
from gradhooks.comm.addresses import LOOPBACK, choose_interface, own_address
from gradhooks.comm.cpu.arena import Arena
from gradhooks.comm.cpu.peers import Peers
from gradhooks.comm.cpu.tcp.congestion import stop_pacing
from gradhooks.comm.cpu.tcp.transport import Tcp
from gradhooks.comm.handshake import Handshake, PeerAddress
from gradhooks.comm.sockets import Mesh
from gradhooks.telemetry.events import report

MOST_RANKS = 8  # each talks to every other; beyond this, Gloo's rings and trees take over
_CONNECT_SECONDS = 5.0


class TcpBootstrap:
    def __init__(self, comm: Peers) -> None:
        self._comm = comm
        self._given_up = False

    def connect(self, groups: Sequence[Sequence[int]], arena: Arena | None) -> Tcp | None:
        """Collective. This rank's transport within its group. If any rank cannot connect, none gets one."""
        if self._given_up or not 2 <= max(map(len, groups)) <= MOST_RANKS:
            return None
        members = next((group for group in groups if self._comm.rank in group), [self._comm.rank])
        place = members.index(self._comm.rank)
        with Handshake(place, [other for other in range(len(members)) if other != place]) as handshake:
            addresses = self._step(lambda: self._listen(handshake, len(members)))
            if not addresses or None in addresses:
                self._given_up = True
            elif self._step(lambda: _call(handshake, [addresses[member] for member in members[:place]])):
                self._step(lambda: _answer(handshake))
            if self._given_up or len(members) == 1:
                return None
            connections = handshake.take_connections()
            for connection in connections.values():
                with suppress(OSError):  # a sandbox's kernel may not know these options
                    stop_pacing(connection)
            return Tcp(place, Mesh(connections, self._comm.waits.stopped), arena)

    def _listen(self, handshake: Handshake, ranks: int) -> PeerAddress | None:
        """None where Gloo was told to encrypt, or to spread its traffic over several interfaces."""
        plain = os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP") == "TCP"
        if sys.platform != "linux" or not plain or "," in os.environ.get("GLOO_SOCKET_IFNAME", ""):
            return None
        if problem := descriptors.make_room(ranks, descriptors.SPARE_BESIDE_OPTIONAL):
            raise OSError(problem)
        return handshake.listen(
            *(LOOPBACK if len(self._comm.hosts) == 1 else own_address(choose_interface()))
        )

    def _step(self, action: Callable[[], Any]) -> list[Any]:
        """Every rank's result, or none if one of them failed."""
        try:
            mine = {"result": action()}
        except OSError as error:
            mine = {"problem": f"rank {self._comm.global_rank} could not connect to its peers: {error}"}
        answers = self._comm.control.all_gather_object("connecting", mine)
        problem = next((answer["problem"] for answer in answers if "problem" in answer), None)
        if problem is None:
            return [answer["result"] for answer in answers]
        self._given_up = True
        if self._comm.rank == 0:
            report("warning", f"using Gloo, which is slower than direct connections: {problem}")
        return []


def _call(handshake: Handshake, addresses: Sequence[Any]) -> None:
    for peer, address in enumerate(addresses):
        handshake.call(peer, PeerAddress(*address), _CONNECT_SECONDS)


def _answer(handshake: Handshake) -> None:
    if not handshake.answer(_CONNECT_SECONDS):
        raise TimeoutError("a peer's connection did not arrive")
