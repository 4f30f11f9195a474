"""How two ranks open a TCP connection that no stranger can take the place of.

A caller proves that it belongs to the job with the token in the listener's address, which travels through
the job's store or its control plane. Every step raises OSError if it cannot be done.
"""

import hmac
import os
import select
import socket
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import NamedTuple

from gradhooks.comm.sockets import close_all

_TOKEN_BYTES, _RANK_BYTES = 16, 4


class PeerAddress(NamedTuple):
    host: str
    port: int
    token: str


class Handshake(ExitStack):
    """Of two peers, the higher rank calls the lower. The port is open only inside the `with`."""

    def __init__(self, rank: int, peers: Collection[int]) -> None:
        super().__init__()
        self._rank, self._peers, self._token = rank, peers, os.urandom(_TOKEN_BYTES)
        self._connections: dict[int, socket.socket] = {}
        self._strangers: list[socket.socket] = []
        self.callback(lambda: close_all([*self._connections.values(), *self._strangers]))

    def listen(self, family: socket.AddressFamily, host: str) -> PeerAddress:
        self._listener = self.enter_context(socket.create_server((host, 0), family=family))
        return PeerAddress(host, self._listener.getsockname()[1], self._token.hex())

    def call(self, peer: int, address: PeerAddress, seconds: float) -> None:
        self._connections[peer] = socket.create_connection((address.host, address.port), seconds)
        self._connections[peer].sendall(bytes.fromhex(address.token) + self._rank.to_bytes(_RANK_BYTES))

    def answer(self, seconds: float) -> bool:
        """Accept callers for that long at most, and turn strangers away. True once every peer is there."""
        deadline = time.monotonic() + seconds
        while len(self._connections) < len(self._peers):
            poll = select.poll()
            waiting = {each.fileno(): each for each in (self._listener, *self._strangers)}
            for descriptor in waiting:
                poll.register(descriptor, select.POLLIN)
            if (left := deadline - time.monotonic()) <= 0:
                return False
            for descriptor, _ in poll.poll(left * 1e3):
                if waiting[descriptor] is self._listener:
                    self._strangers.append(self._listener.accept()[0])
                else:
                    self._strangers.remove(waiting[descriptor])
                    self._admit(waiting[descriptor])
        return True

    def take_connections(self) -> dict[int, socket.socket]:
        """By rank. They are the caller's to close."""
        connections, self._connections = self._connections, {}
        return connections

    def _admit(self, connection: socket.socket) -> None:
        greeting = b""
        with suppress(OSError):
            greeting = connection.recv(_TOKEN_BYTES + _RANK_BYTES, socket.MSG_DONTWAIT)
        if hmac.compare_digest(greeting[:-_RANK_BYTES], self._token):
            self._connections[int.from_bytes(greeting[-_RANK_BYTES:])] = connection
        else:
            connection.close()
