"""Make meshes of TCP connections where they are known to pay, and Gloo's settings allow it."""

import os
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from gradhooks.session.control import Control
from gradhooks.session.interface import own_address
from gradhooks.transport.handshake import Handshake
from gradhooks.transport.mesh import Mesh
from gradhooks.watchdog import report

MOST_RANKS = 8  # each talks to every other; beyond this, Gloo's rings and trees take over


class Dialer:
    def __init__(
        self, control: Control, stopped: threading.Event, interface: str | None, one_host: bool
    ) -> None:
        self._control, self.stopped, self._interface, self._one_host = control, stopped, interface, one_host
        self._given_up = False

    def mesh(self, groups: Sequence[Sequence[int]]) -> Mesh | None:
        """Collective. This rank's mesh within its group. If any rank cannot connect, none gets one."""
        if self._given_up or not 2 <= max(map(len, groups)) <= MOST_RANKS:
            return None
        rank = self._control.rank
        members = next((group for group in groups if rank in group), [rank])
        with Handshake(members.index(rank), len(members)) as handshake:
            cards = self._step(lambda: self._listen(handshake))
            if not cards or None in cards:
                self._given_up = True
            elif self._step(lambda: handshake.call([cards[member] for member in members])):
                self._step(handshake.answer)
            return None if self._given_up or len(members) == 1 else handshake.mesh(self.stopped)

    def _listen(self, handshake: Handshake) -> dict[str, Any] | None:
        """None where Gloo was told to encrypt, or to spread its traffic over several interfaces."""
        interface = self._interface or os.environ.get("GLOO_SOCKET_IFNAME", "")
        plain = os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP") == "TCP" and "," not in interface
        if sys.platform != "linux" or not plain:
            return None
        return handshake.listen(
            *((socket.AF_INET, "127.0.0.1") if self._one_host else own_address(interface))
        )

    def _step(self, action: Callable[[], Any]) -> list[Any]:
        """Every rank's result, or none if one of them failed."""
        try:
            mine = {"result": action()}
        except OSError as error:
            mine = {"problem": f"rank {self._control.rank} could not connect to its peers: {error}"}
        answers = self._control.meet("connecting", mine)
        problem = next((answer["problem"] for answer in answers if "problem" in answer), None)
        if problem is None:
            return [answer["result"] for answer in answers]
        self._given_up = True
        if self._control.rank == 0:
            report("warning", f"using Gloo, which is slower than direct connections: {problem}")
        return []
