"""How the ranks of a mesh connect to each other."""

import hmac
import os
import select
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from gradhooks.transport.mesh import Mesh, close_all

_CONNECT_SECONDS = 5.0
_TOKEN_BYTES = 16


class Handshake(ExitStack):
    """Connects a mesh in two steps, with a round between them. The port is open only inside the `with`.

    A caller proves that it belongs to the job with the token on the card, which travels on the job's own
    connections. Every step raises OSError if it cannot be done.
    """

    def __init__(self, rank: int, world: int) -> None:
        super().__init__()
        self._rank, self._world, self._token = rank, world, os.urandom(_TOKEN_BYTES)
        self._connections: dict[int, socket.socket] = {}
        self.callback(lambda: close_all(self._connections.values()))

    def listen(self, family: socket.AddressFamily, address: str) -> dict[str, Any]:
        """The card that peers need."""
        self._listener = self.enter_context(socket.create_server((address, 0), family=family))
        return {"address": address, "port": self._listener.getsockname()[1], "token": self._token.hex()}

    def call(self, cards: Sequence[Mapping[str, Any]]) -> None:
        """Connect to the lower ranks."""
        for peer, card in enumerate(cards[: self._rank]):
            self._connections[peer] = socket.create_connection(
                (card["address"], card["port"]), _CONNECT_SECONDS
            )
            self._connections[peer].sendall(bytes.fromhex(card["token"]) + bytes([self._rank]))

    def answer(self) -> None:
        """Accept the higher ranks, which have all called by now. Anyone else is turned away."""
        deadline = time.monotonic() + _CONNECT_SECONDS
        strangers: list[socket.socket] = []
        self.callback(close_all, strangers)
        while len(self._connections) < self._world - 1:
            poll, waiting = select.poll(), {each.fileno(): each for each in (self._listener, *strangers)}
            for descriptor in waiting:
                poll.register(descriptor, select.POLLIN)
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("a peer's connection did not arrive")
            for descriptor, _ in poll.poll(left * 1e3):
                if waiting[descriptor] is self._listener:
                    strangers.append(self._listener.accept()[0])
                else:
                    strangers.remove(waiting[descriptor])
                    self._admit(waiting[descriptor])

    def mesh(self, stopped: threading.Event) -> Mesh:
        connections, self._connections = self._connections, {}
        return Mesh(self._rank, connections, stopped)

    def _admit(self, connection: socket.socket) -> None:
        greeting = b""
        with suppress(OSError):
            greeting = connection.recv(_TOKEN_BYTES + 1, socket.MSG_DONTWAIT)
        if hmac.compare_digest(greeting[:-1], self._token):
            self._connections[greeting[-1]] = connection
        else:
            connection.close()
