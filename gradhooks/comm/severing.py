"""End a wait inside Gloo or a store from outside. Neither has an abort, but both give up on a dead socket.

A peer whose host has lost power closes nothing, and a forked data loader keeps a closed socket alive.
Neither library tells which sockets it has. A thread of the script may connect at the same moment, so a new
socket counts as the library's only if it also has the library's mark.
"""

import math
import os
import socket
import stat
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

_Socket = tuple[int, int]  # a descriptor, and the inode that tells it from a later one with that number
_TIMEVAL = struct.Struct("li0l")
Mark = Callable[[socket.socket], bool]


def made_by_gloo(timeout: timedelta) -> Mark:
    """Gloo gives each connection its time-out as a socket option. Python's own time-outs use no option."""

    def has_mark(connection: socket.socket) -> bool:
        option = connection.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEVAL.size)
        seconds, microseconds = _TIMEVAL.unpack(option)
        return math.isclose(seconds + microseconds / 1e6, timeout.total_seconds(), abs_tol=0.02)

    return has_mark


def connected_to(port: int) -> Mark:
    return lambda connection: connection.getpeername()[1] == port


class Sockets:
    """The connections that a library made inside `noting()`."""

    def __init__(self) -> None:
        self._noted: dict[_Socket, tuple[Mark, ...]] = {}

    @contextmanager
    def noting(self, *marks: Mark) -> Iterator[None]:
        """A connection of the library's has at least one of these marks."""
        before = _open_sockets()
        yield
        self._noted = self._noted | dict.fromkeys(_open_sockets() - before, marks)

    def sever(self) -> None:
        """Any thread may call this. The descriptors stay open, for their owners to close."""
        noted = self._noted
        for descriptor, inode in noted.keys() & _open_sockets():
            with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as copy:
                if os.fstat(copy.fileno()).st_ino == inode and copy.family != socket.AF_UNIX:
                    copy.getpeername()  # raises for a listener
                    if any(has_mark(copy) for has_mark in noted[descriptor, inode]):
                        copy.shutdown(socket.SHUT_RDWR)


def _open_sockets() -> set[_Socket]:
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found.add((descriptor, status.st_ino))
    return found
