"""The job's store, in the driver, and the traffic between it and the roster."""

import socket
import threading
import time
from collections import defaultdict
from collections.abc import Hashable

import torch.distributed as dist

from gradhooks.elastic import protocol
from gradhooks.elastic.notifier import Notifier, notify
from gradhooks.elastic.protocol import Status, Verdict, View
from gradhooks.elastic.roster import Roster, Seat
from gradhooks.telemetry.recorder import JOINING_VARIABLE

_MOST_FALSE_STARTS = 3
_MOST_IN_AN_HOUR = 12


class Coordinator:
    def __init__(self, roster: Roster, ip: str, host: str) -> None:
        """The store listens at `ip` alone, which the ranks know as `host`."""
        self.roster = roster
        family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        listener = socket.create_server((ip, 0), family=family, backlog=socket.SOMAXCONN)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(ip, port, None, True, master_listen_fd=listener.detach())
        self._address = f"{host}:{port}"
        self._told: dict[int, Verdict] = {}
        self._view: View | None = None
        self._notified = threading.Event()
        self._notifier = Notifier(self._store, protocol.DRIVERS_NOTIFIER_KEY, self._notified)
        self._publish()

    def admit(self, host: str) -> tuple[Seat, dict[str, str]]:
        """A seat for a process that is about to start, and that process's variables."""
        seat = self.roster.admit(host)
        self._store.set(protocol.status_key(seat.number), protocol.encode(Status()))
        self._publish()
        variables = {protocol.STORE_VARIABLE: self._address, protocol.MEMBER_VARIABLE: str(seat.number)}
        if self.roster.has_begun:  # it runs alone up to `elastic.run`, so that it holds up no one
            variables |= {JOINING_VARIABLE: "1", "RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": "0"}
        return seat, variables

    def serve(self, seconds: float) -> None:
        """Act on what the roster has been told, and for so long on each word from a member."""
        until = time.monotonic() + seconds
        self._update()
        while (left := until - time.monotonic()) > 0 and self._notified.wait(left):
            self._update()

    def close(self) -> None:
        self._notifier.close()

    def _update(self) -> None:
        numbers = []
        if self._notified.is_set():
            self._notified.clear()
            numbers = [seat.number for seat in self.roster.present]
        answers = self._store.multi_get(list(map(protocol.status_key, numbers))) if numbers else []
        self.roster.update(dict(zip(numbers, map(protocol.read_status, answers), strict=True)), time.time())
        self._publish()

    def _publish(self) -> None:
        seats = self.roster.seats
        readers = {number for number, seat in seats.items() if self._told.get(number) is not seat.verdict}
        for number in readers:
            self._told[number] = seats[number].verdict
            self._store.set(protocol.verdict_key(number), seats[number].verdict)
        if self._view != self.roster.view:
            self._view = self.roster.view
            self._store.set(protocol.VIEW_KEY, protocol.encode(self._view))
            readers.update(seat.number for seat in self.roster.present)
        for number in readers:
            notify(self._store, protocol.notifier_key(number))


class Replacements:
    """Decides whether a place on a node gets another process, after one has failed there."""

    def __init__(self) -> None:
        self._false_starts: dict[Hashable, int] = defaultdict(int)
        self._failures: dict[Hashable, list[float]] = defaultdict(list)

    def refusal(self, place: Hashable, had_stepped: bool, now: float) -> str | None:
        """Notes a failure, and says why it is the last, if it is."""
        self._false_starts[place] = 0 if had_stepped else self._false_starts[place] + 1
        self._failures[place] = [then for then in self._failures[place] if then > now - 3600] + [now]
        if self._false_starts[place] >= _MOST_FALSE_STARTS:
            return f"{_MOST_FALSE_STARTS} in a row have failed before their first step"
        if len(self._failures[place]) >= _MOST_IN_AN_HOUR:
            return f"{_MOST_IN_AN_HOUR} have failed within an hour"
        return None
