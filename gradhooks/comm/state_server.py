"""Let one rank read its peers' shares of gradients and optimizer state, whatever their loops are doing.

A script saves its checkpoint on rank 0, while the others wait in a barrier, train on, or exit. So each rank
answers on a thread of its own, and at exit waits for its peers.

A request is the server's token, which travels through the control plane, and a line of JSON. A reply is a
line of JSON and then raw bytes, whose length the reader knows beforehand. Nothing is ever unpickled.
"""

import hmac
import json
import multiprocessing.util
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from secrets import token_hex
from typing import Any, Protocol

from gradhooks.comm.addresses import LOOPBACK, choose_interface, own_address
from gradhooks.comm.handshake import PeerAddress
from gradhooks.comm.state_keys import StateKeys
from gradhooks.comm.transport import POLL_SECONDS
from gradhooks.comm.waits import Waits
from gradhooks.errors import Members, MismatchError, RankLostError, StallError, ending_error
from gradhooks.telemetry.events import report

_GREETING_SECONDS = 2.0
_MOST_LINE_BYTES = 16 << 20
_MOST_PATIENCE = 3600.0  # seconds, even where the watchdog never aborts
# A reply's status: its bytes follow; the rank has yet to publish that; it never will.
_HERE, _NOT_YET, _GONE_ON = "here", "not yet", "gone on"
_servers: list["StateServer"] = []


class Published(Protocol):
    """This rank's shares of some tensors, by name."""

    def size_of(self, name: str) -> int:
        """The share's bytes, or -1 if there is none of that name."""

    def read(self, name: str) -> memoryview:
        """The share in host memory. The server's thread calls this."""

    def is_wanted(self) -> bool:
        """Whether this rank may still ask its peers for their shares of the same tensors."""


class StateServer:
    def __init__(self, rank: int, members: Members, waits: Waits, progress: Callable[[], list[int]]) -> None:
        """`progress` counts this rank's control rounds, and the user's calls on the group."""
        self.published: dict[str, Published] = {}  # under keys that all ranks choose alike
        self.keys = StateKeys()
        self.patience = float("inf")
        self._rank, self._members, self._waits, self._progress = rank, members, waits, progress
        self._token, self._exiting = token_hex(16), False
        self._peers: list[PeerAddress] = []
        self._last_meeting = 0, 0  # `progress` when all ranks were last known to be at one point

    def listen(self, on_loopback: bool) -> PeerAddress:
        for earlier in [server for server in _servers if server._waits.stopped.is_set()]:
            earlier._close_unless(bool(earlier.wanted()))
        family, host = LOOPBACK if on_loopback else own_address(choose_interface())
        self._listener = _Listener(family, host, self)
        serve = self._listener.serve_forever
        threading.Thread(target=serve, args=(POLL_SECONDS,), name="gradhooks-state", daemon=True).start()
        _servers.append(self)
        # Unlike atexit, this also runs in a child of multiprocessing. It follows the group's farewell.
        self._at_exit = multiprocessing.util.Finalize(None, self._wait_for_peers, exitpriority=0)
        return PeerAddress(host, self._listener.server_address[1], self._token)

    def meet(self, addresses: Sequence[Any]) -> None:
        self._peers = [PeerAddress(*address) for address in addresses]

    def wanted(self) -> list[str]:
        """The keys that this rank may still read, for a control round."""
        return sorted(key for key, each in self.published.items() if each.is_wanted())

    def keep_only(self, keys: Collection[str]) -> None:
        """Just after a control round, which has shown that no rank wants any other key."""
        rounds, issued = self._progress()
        self._last_meeting = rounds, issued
        self.published = {key: each for key, each in self.published.items() if key in keys}

    def group_closed(self) -> None:
        """It serves on if anything is published, since a script may save after destroying its group."""
        self._progress = self._progress().copy
        self._close_unless(bool(self.published))

    def read(self, rank: int, key: str, targets: Mapping[str, memoryview], what: str) -> None:
        """Fill `targets` with that rank's shares of `what`. A rank that is behind is waited for."""
        who, deadline = self._members.name(rank), time.monotonic() + self._seconds
        try:
            while (status := self._ask(rank, key, targets, self._seconds)) == _NOT_YET:
                if time.monotonic() > deadline:
                    raise TimeoutError
                time.sleep(0.002)
        except TimeoutError:
            raise StallError(f"{who} has not given its share of {what} in {self._seconds:.0f} s") from None
        except (OSError, ValueError) as error:
            raise RankLostError(f"{who} is gone, with its share of {what}") from error
        if status != _HERE:
            raise MismatchError(
                f"{who} does not hold its share of {what}. With optimizer.shard, step an optimizer, and load "
                "its state, on all ranks or on none."
            )

    @property
    def _seconds(self) -> float:
        return min(self.patience, _MOST_PATIENCE)

    def _close_unless(self, is_needed: bool) -> None:
        if not is_needed and self in _servers:
            _servers.remove(self)
            self.published = {}
            self._at_exit.cancel()
            self._listener.shutdown()
            self._listener.server_close()

    def _position(self) -> list[int]:
        """Calls count from the last meeting, since sends and receives leave the ranks' totals apart."""
        (meeting, issued_then), (rounds, issued) = self._last_meeting, self._progress()
        return [rounds, meeting, issued - issued_then]

    def _ask(self, rank: int, key: str | None, targets: Mapping[str, memoryview], seconds: float) -> object:
        """Returns the reply's status."""
        peer, sizes = self._peers[rank], {name: target.nbytes for name, target in targets.items()}
        with socket.create_connection((peer.host, peer.port), seconds) as connection:
            connection.sendall(f"{peer.token}{json.dumps([key, sizes, self._position()])}\n".encode())
            with connection.makefile("rb") as reply:
                status = json.loads(reply.readline(_MOST_LINE_BYTES))
                for target in targets.values() if status == _HERE else ():
                    if reply.readinto(target) != target.nbytes:
                        raise ConnectionError("the reply was cut short")
                return status

    def _answer(self, request: bytes) -> Iterator[bytes | memoryview]:
        key, sizes, theirs = json.loads(request)
        rounds, meeting, calls = self._position()
        gone_on = self._exiting or rounds > theirs[0] or (meeting == theirs[1] and calls > theirs[2])
        published = self.published.get(key)
        if published is None:
            yield _line(_GONE_ON if gone_on else _NOT_YET)
        elif any(published.size_of(name) != size for name, size in sizes.items()):
            yield _line(_GONE_ON)
        else:
            yield _line(_HERE)
            yield from map(published.read, sizes)

    def _wait_for_peers(self) -> None:
        """Until each is exiting too, or waits for this rank in vain. One that has failed leaves at once."""
        self._exiting = True
        if not self.published or self._waits.fault or ending_error():
            return
        deadline = time.monotonic() + self._seconds
        for rank in range(len(self._peers)):
            with suppress(OSError, ValueError):
                while (left := deadline - time.monotonic()) > 0 and self._ask(
                    rank, None, {}, left
                ) == _NOT_YET:
                    time.sleep(POLL_SECONDS)
            if time.monotonic() >= deadline:
                me, who = self._members.name(self._rank), self._members.name(rank)
                report(
                    "warning",
                    f"{me} has waited {self._seconds:.0f} s for {who} to end, and now exits with its share "
                    "of the optimizer's state. Save the state sooner, or raise watchdog.abort_after.",
                )
                return


def _line(value: object) -> bytes:
    return f"{json.dumps(value)}\n".encode()


class _Listener(socketserver.TCPServer):
    """One request at a time, since no thread can be started while Python exits."""

    request_queue_size = socket.SOMAXCONN

    def __init__(self, family: socket.AddressFamily, host: str, server: StateServer) -> None:
        self.address_family, self._server = family, server
        super().__init__((host, 0), socketserver.BaseRequestHandler)

    def finish_request(self, request: Any, client_address: object) -> None:
        token = self._server._token.encode()
        with suppress(OSError), request.makefile("rb") as stream:
            request.settimeout(_GREETING_SECONDS)
            if hmac.compare_digest(stream.read(len(token)), token):
                request.settimeout(self._server._seconds)
                request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for part in self._server._answer(stream.readline(_MOST_LINE_BYTES)):
                    request.sendall(part)
