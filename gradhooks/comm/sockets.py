"""TCP connections to some peers, driven by the thread that waits for them.

Two things make this cheaper than Gloo when the ranks have no core to spare. The kernel wakes the thread once
for each megabyte and not for each packet, and memory that is backed by a file is sent without a copy.
"""

import os
import select
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from gradhooks.comm.transport import POLL_SECONDS, ConnectionLost

WAKE_BYTES = 1 << 20
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


@dataclass(slots=True)
class FileSpan:
    """Bytes to send from a file. They must stay as they are until the peer has read them."""

    descriptor: int
    start: int
    end: int


class Peer:
    """What is still to be sent to one rank, and where its next bytes go."""

    def __init__(self, connection: socket.socket) -> None:
        self.outgoing: deque[memoryview | FileSpan] = deque()
        self.incoming: deque[memoryview] = deque()
        self.socket, self._wake_bytes = connection, 1
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(False)

    def send(self, data: memoryview | FileSpan) -> None:
        self.outgoing.append(data)

    def expect(self, target: memoryview) -> None:
        if len(target):
            self.incoming.append(target)

    def write(self) -> None:
        """Send as much as the kernel takes."""
        while self.outgoing:
            data = self.outgoing[0]
            if isinstance(data, FileSpan):
                data.start += os.sendfile(
                    self.socket.fileno(), data.descriptor, data.start, data.end - data.start
                )
                if data.start < data.end:
                    return
            elif (count := self.socket.send(data, _NO_SIGNAL)) < len(data):
                self.outgoing[0] = data[count:]
                return
            self.outgoing.popleft()

    def read(self) -> None:
        """Receive what has come."""
        while self.incoming:
            count = self.socket.recv_into(self.incoming[0])
            if not count:
                raise ConnectionResetError("connection closed by peer")
            if count < len(self.incoming[0]):
                self.incoming[0] = self.incoming[0][count:]
                return
            self.incoming.popleft()

    def events(self) -> int:
        """What to poll for."""
        if self.incoming and (wanted := min(len(self.incoming[0]), WAKE_BYTES)) != self._wake_bytes:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, wanted)
            self._wake_bytes = wanted
        return (select.POLLIN if self.incoming else 0) | (select.POLLOUT if self.outgoing else 0)


class Mesh:
    """`peers` are keyed by rank."""

    def __init__(self, connections: Mapping[int, socket.socket], stopped: threading.Event) -> None:
        self.peers = {peer: Peer(connections[peer]) for peer in sorted(connections)}
        self._by_descriptor = {peer.socket.fileno(): peer for peer in self.peers.values()}
        self._stopped = stopped
        self.close = weakref.finalize(self, close_all, list(connections.values()))
        self.close.atexit = False

    def advance(self, seconds: float, flush: bool = True) -> bool:
        """Move bytes for that long at most. True once nothing is awaited, nor, if `flush`, unsent."""
        deadline = time.monotonic() + seconds
        ready = [(descriptor, select.POLLIN | select.POLLOUT) for descriptor in self._by_descriptor]
        try:
            while True:
                for descriptor, events in ready:
                    _serve(self._by_descriptor[descriptor], events)
                if not any(peer.incoming or (flush and peer.outgoing) for peer in self.peers.values()):
                    return True
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                poll = select.poll()
                for descriptor, peer in self._by_descriptor.items():
                    if events := peer.events():
                        poll.register(descriptor, events)
                ready = poll.poll(left * 1e3)
        except OSError as error:
            raise ConnectionLost(str(error)) from error

    def wait(self, flush: bool = True) -> None:
        while not self.advance(POLL_SECONDS, flush):
            if self._stopped.is_set():
                raise ConnectionLost("the job is shutting down")


def _serve(peer: Peer, events: int) -> None:
    """An error event goes both ways, so that whichever is pending raises it."""
    if events & ~select.POLLIN:
        with suppress(BlockingIOError):
            peer.write()
    if events & ~select.POLLOUT:
        with suppress(BlockingIOError):
            peer.read()


def close_all(connections: Iterable[socket.socket]) -> None:
    for connection in connections:
        connection.close()
