"""One rank's file-backed memory, which neighbours can map and `sendfile` can send.

A shared arena is a file in /dev/shm that never has a name, so nothing is left behind however the job ends.
Peers reach it through /proc/<pid>/fd, which only the same user may do. The file is sparse: memory is reserved
before it is handed out, so a full /dev/shm is an error code here and never a bus error later.
"""

import ctypes
import mmap
import os
import threading
import weakref

import numpy as np
import torch

DIRECTORY = "/dev/shm"
_SPAN = 1 << 38  # address space, not memory
_ALIGNMENT = 64


def free_bytes() -> int:
    stats = os.statvfs(DIRECTORY)
    return stats.f_bavail * stats.f_frsize


def _map(descriptor: int) -> mmap.mmap:
    """It stays out of core dumps, which would write the whole span."""
    mapping = mmap.mmap(descriptor, _SPAN)
    mapping.madvise(mmap.MADV_DONTDUMP)
    return mapping


def map_peer(pid: int, descriptor: int) -> torch.Tensor:
    """The whole of another rank's arena, as bytes. torch's mapping holds no descriptor, unlike Python's."""
    try:
        memory = torch.from_file(f"/proc/{pid}/fd/{descriptor}", True, _SPAN, dtype=torch.uint8, device="cpu")
    except RuntimeError as error:
        raise OSError(str(error)) from error
    ctypes.CDLL(None).madvise(ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(_SPAN), mmap.MADV_DONTDUMP)
    return memory


class Arena:
    def __init__(self, shared: bool = True) -> None:
        """One that is not `shared` lies outside /dev/shm, and is only there for `sendfile` to read."""
        if shared:
            self.descriptor = os.open(DIRECTORY, os.O_TMPFILE | os.O_RDWR | os.O_EXCL, 0o600)
        else:
            self.descriptor = os.memfd_create("gradhooks")
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, _SPAN)
        self._map = _map(self.descriptor)
        self._base = np.frombuffer(self._map, np.uint8, 1).ctypes.data
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._gaps = [(0, _SPAN)]  # start and end of each unused stretch, in order
        # Freed, but still backed by memory. It is filled without the lock.
        self._released: list[tuple[int, int]] = []

    def empty(self, numel: int, dtype: torch.dtype, scratch: bool = False) -> torch.Tensor | None:
        """A shared tensor, or None if /dev/shm has no room.

        When its last alias dies, its memory goes back to the system. `scratch` is kept for reuse.
        """
        nbytes = numel * dtype.itemsize
        size = -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        with self._lock:
            start = self._reuse(size)
            if start is None:
                start = self._reserve(size)
        if start is None:
            return None
        memory = np.frombuffer(self._map, np.uint8, nbytes, start)
        weakref.finalize(memory, self._release, start, start + size, scratch).atexit = False
        return torch.frombuffer(memory, dtype=dtype)

    def offset(self, tensor: torch.Tensor) -> int | None:
        """Where the tensor lies in the arena, if it does."""
        offset = tensor.data_ptr() - self._base
        return offset if 0 <= offset < _SPAN else None

    def _release(self, start: int, end: int, scratch: bool) -> None:
        """The collector may call this anywhere: under the lock, or in a forked child that shares the file."""
        self._released.append((start, end))
        if not scratch and os.getpid() == self._pid and self._lock.acquire(blocking=False):
            try:
                self._give_back()
            finally:
                self._lock.release()

    def _reuse(self, size: int) -> int | None:
        for start, end in self._released.copy():
            if end - start == size:
                self._released.remove((start, end))
                return start
        return None

    def _reserve(self, size: int) -> int | None:
        self._give_back()
        for index, (start, end) in enumerate(self._gaps):
            if end - start >= size:
                try:
                    os.posix_fallocate(self.descriptor, start, size)
                except OSError:
                    return None
                self._gaps[index] = start + size, end
                return start
        return None

    def _give_back(self) -> None:
        """Merge released stretches into the gaps, and return their whole pages to the system."""
        if not self._released:
            return
        while self._released:
            self._gaps.append(self._released.pop())
        merged: list[tuple[int, int]] = []
        for start, end in sorted(self._gaps):
            if merged and merged[-1][1] == start:
                start = merged.pop()[0]
            merged.append((start, end))
        self._gaps = merged
        for start, end in merged:
            first, last = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE, end // mmap.PAGESIZE * mmap.PAGESIZE
            if first < last:
                self._map.madvise(mmap.MADV_REMOVE, first, last - first)
