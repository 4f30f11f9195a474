"""Let one rank read what its peers have published, whatever their loops are doing.

A script saves its checkpoint on rank 0, while the others wait in a barrier, train on, or exit. So each rank
answers on a thread of its own, and at exit waits for its peers. A request must carry the server's token,
which travels through the control plane.
"""

import hmac
import json
import multiprocessing.util
import pickle
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from secrets import token_hex
from typing import Any, Protocol

from gradhooks.comm.addresses import LOOPBACK, choose_interface, own_address
from gradhooks.comm.control import describe_error, rebuild_error
from gradhooks.comm.handshake import PeerAddress
from gradhooks.comm.transport import POLL_SECONDS
from gradhooks.comm.waits import Waits
from gradhooks.errors import Members, MismatchError, RankLostError, StallError, ending_error

_GREETING_SECONDS = 2.0
_MOST_REQUEST_BYTES = 4096
_servers: list["StateServer"] = []


class Published(Protocol):
    def read(self, question: Any) -> Iterator[Any]:
        """On the server's thread. The items are pickled and sent one by one."""

    def is_outdated(self) -> bool:
        """Whether its owner has replaced or dropped it. A slower peer may still ask for it."""


class StateServer:
    def __init__(self, rank: int, members: Members, waits: Waits, progress: Callable[[], list[int]]) -> None:
        """`progress` counts this rank's control rounds, and the user's calls on the group."""
        self.published: dict[str, Published] = {}
        self.patience = float("inf")
        self._rank, self._members, self._waits, self._progress = rank, members, waits, progress
        self._token, self._exiting = token_hex(16), False
        self._peers: list[PeerAddress] = []
        self._last_meeting = 0, 0  # `progress` when all ranks were last known to be at one point

    def listen(self, on_loopback: bool) -> PeerAddress:
        for earlier in [server for server in _servers if server._waits.stopped.is_set()]:
            earlier.drop_outdated()
        family, host = LOOPBACK if on_loopback else own_address(choose_interface())
        self._listener = _Listener(family, host, self._answer)
        serve = self._listener.serve_forever
        threading.Thread(target=serve, args=(POLL_SECONDS,), name="gradhooks-state", daemon=True).start()
        _servers.append(self)
        # Unlike atexit, this also runs in a child of multiprocessing. It follows the group's farewell.
        self._at_exit = multiprocessing.util.Finalize(None, self._wait_for_peers, exitpriority=0)
        return PeerAddress(host, self._listener.server_address[1], self._token)

    def meet(self, addresses: Sequence[Any]) -> None:
        self._peers = [PeerAddress(*address) for address in addresses]

    def drop_outdated(self) -> None:
        """Once a round has shown that no peer is behind."""
        if not self._waits.stopped.is_set():
            rounds, issued = self._progress()
            self._last_meeting = rounds, issued
        self.published = {key: each for key, each in self.published.items() if not each.is_outdated()}
        if self._waits.stopped.is_set() and not self.published and self in _servers:
            _servers.remove(self)
            self._at_exit.cancel()
            self._listener.shutdown()
            self._listener.server_close()

    def group_closed(self) -> None:
        """It serves on if anything is published, since a script may save after destroying its group."""
        self._progress = self._progress().copy
        if not self.published:
            self.drop_outdated()

    def read(self, rank: int, key: str, question: Any) -> Iterator[Any]:
        """What that rank's `published[key]` answers. A rank that has yet to get there is waited for."""
        who, deadline = self._members.name(rank), time.monotonic() + self.patience
        try:
            while time.monotonic() < deadline:
                for kind, value in self._ask(rank, key, question):
                    if kind == "item":
                        yield value
                    elif kind == "end":
                        return
                    elif kind == "error":
                        raise rebuild_error(value, f"on {who}: ")
                    elif kind == "gone on":
                        raise MismatchError(
                            f"{who} does not hold its share of this optimizer's state. Step an optimizer, "
                            "and load its state, on all ranks or on none."
                        )
                time.sleep(0.01)
        except TimeoutError:
            pass
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise RankLostError(f"{who} is gone, with its share of the optimizer's state") from error
        raise StallError(f"{who} has not given its share of the optimizer's state in {self.patience:.0f} s")

    def _position(self) -> list[int]:
        """Calls count from the last meeting, since sends and receives leave the ranks' totals apart."""
        (meeting, issued_then), (rounds, issued) = self._last_meeting, self._progress()
        return [rounds, meeting, issued - issued_then]

    def _ask(self, rank: int, key: str | None, question: Any) -> Iterator[tuple[str, Any]]:
        peer = self._peers[rank]
        with socket.create_connection((peer.host, peer.port), min(self.patience, 1e6)) as connection:
            connection.sendall(f"{peer.token}{json.dumps([key, question, self._position()])}\n".encode())
            with connection.makefile("rb") as replies:
                while (reply := pickle.load(replies))[0] == "item":
                    yield reply
                yield reply

    def _answer(self, request: bytes) -> Iterator[tuple[str, Any]]:
        if not hmac.compare_digest(request[: len(self._token)], self._token.encode()):
            return
        key, question, theirs = json.loads(request[len(self._token) :])
        rounds, meeting, calls = self._position()
        gone_on = self._exiting or rounds > theirs[0] or (meeting == theirs[1] and calls > theirs[2])
        if (published := self.published.get(key)) is None:
            yield "gone on" if gone_on else "not yet", None
            return
        try:
            for item in published.read(question):
                yield "item", item
            yield "end", None
        except Exception as error:
            yield "error", describe_error(error)

    def _wait_for_peers(self) -> None:
        """Until each is exiting too, or waits for this rank in vain. One that has failed leaves at once."""
        self._exiting = True
        if not self.published or self._waits.fault or ending_error():
            return
        for rank in range(len(self._peers)):
            with suppress(OSError, EOFError, pickle.UnpicklingError):
                while list(self._ask(rank, None, None)) == [("not yet", None)]:
                    time.sleep(POLL_SECONDS)


class _Listener(socketserver.TCPServer):
    """One request at a time, since no thread can be started while Python exits."""

    request_queue_size = socket.SOMAXCONN

    def __init__(
        self, family: socket.AddressFamily, host: str, answer: Callable[[bytes], Iterator[object]]
    ) -> None:
        self.address_family, self._answer = family, answer
        super().__init__((host, 0), socketserver.BaseRequestHandler)

    def finish_request(self, request: Any, client_address: object) -> None:
        with suppress(OSError), request.makefile("rwb") as stream:
            request.settimeout(_GREETING_SECONDS)
            line = stream.readline(_MOST_REQUEST_BYTES)
            request.settimeout(None)
            for reply in self._answer(line):
                pickle.dump(reply, stream, pickle.HIGHEST_PROTOCOL)
