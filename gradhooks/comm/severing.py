"""End a wait inside Gloo or a store from outside. Neither has an abort, but both give up on a dead socket.

A peer whose host has lost power closes nothing, and a forked data loader keeps a closed socket alive.
"""

import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_Socket = tuple[int, int]  # a descriptor, and the inode that tells it from a later one with that number


class Sockets:
    """The connections that this process made inside `noting()`."""

    def __init__(self) -> None:
        self._noted: set[_Socket] = set()

    @contextmanager
    def noting(self) -> Iterator[None]:
        before = _open_sockets()
        yield
        self._noted = self._noted | (_open_sockets() - before)

    def sever(self) -> None:
        """Any thread may call this. The descriptors stay open, for their owners to close."""
        for descriptor, inode in self._noted & _open_sockets():
            with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as copy:
                if os.fstat(copy.fileno()).st_ino == inode and copy.family != socket.AF_UNIX:
                    copy.getpeername()  # raises for a listener
                    copy.shutdown(socket.SHUT_RDWR)


def _open_sockets() -> set[_Socket]:
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found.add((descriptor, status.st_ino))
    return found
