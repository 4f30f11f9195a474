"""What the CPU transports need from a process group's communicator while they connect."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from gradhooks.comm.control import ControlPlane
from gradhooks.comm.transport import Transport
from gradhooks.comm.waits import Waits

_Transport = TypeVar("_Transport", bound=Transport)


class Peers(Protocol):
    """`Communicator` implements this, and documents each member."""

    rank: int
    world: int
    global_rank: int
    hosts: list[list[int]]
    waits: Waits

    @property
    def control(self) -> ControlPlane: ...

    def own(self, transport: _Transport) -> _Transport: ...

    def gloo(self, name: str, ranks: Sequence[int]) -> Transport: ...

    def ring(self) -> Transport: ...
