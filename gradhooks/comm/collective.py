"""Collectives through a torch.distributed backend of our own: NCCL, or Gloo."""

import threading
from datetime import timedelta

import torch

from gradhooks._torch import distributed as backends
from gradhooks.comm.transport import POLL_SECONDS, ConnectionLost, Transport, as_bytes


class _Collective(Transport):
    _asynchronous: bool

    def __init__(self, backend: backends.Backend) -> None:
        self.rank, self.world, self._backend = backend.rank(), backend.size(), backend

    def all_reduce(self, tensor: torch.Tensor) -> None:
        if tensor.numel():
            self._await(backends.all_reduce(self._backend, tensor, self._asynchronous))

    def all_gather(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        if tensor.numel():
            self._await(
                backends.all_gather(self._backend, as_bytes(out), as_bytes(tensor), self._asynchronous)
            )

    def all_to_all(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        if tensor.numel():
            self._await(
                backends.all_to_all(self._backend, as_bytes(out), as_bytes(tensor), self._asynchronous)
            )

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        if tensor.numel():
            self._await(backends.broadcast(self._backend, as_bytes(tensor), root, self._asynchronous))

    def _await(self, work: backends.Work) -> None:
        """A call that is not asynchronous has joined the current stream, and needs nothing more."""


class Nccl(_Collective):
    name = "nccl"
    _asynchronous = False

    def can_average(self, dtype: torch.dtype) -> bool:
        """NCCL does not promise to divide before it adds, and float16 has no range to spare."""
        return self.world > 1 and dtype not in (torch.float16, torch.complex32)

    def average(self, tensor: torch.Tensor) -> None:
        if tensor.numel():
            backends.all_reduce(self._backend, tensor, False, average=True)

    def set_timeout(self, seconds: float) -> None:
        backends.set_timeout(self._backend, seconds)

    def abort(self) -> None:
        """End the collectives that are under way, and leave their results undefined."""
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.abort()

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.shutdown()


class Gloo(_Collective):
    name = "gloo"
    _asynchronous = True

    def __init__(self, backend: backends.Backend, stopped: threading.Event) -> None:
        super().__init__(backend)
        self._stopped, self._unfinished = stopped, False

    def close(self) -> None:
        if self._unfinished:
            backends.keep_for_ever(self._backend)
        self._backend = None

    def _await(self, work: backends.Work) -> None:
        self._unfinished = True
        while not finished(work, POLL_SECONDS):
            if self._stopped.is_set():
                raise ConnectionLost("the job is shutting down")
        self._unfinished = False


def finished(work: backends.Work, seconds: float) -> bool:
    """Wait that long for a Gloo collective. A wait that times out leaves it running."""
    try:
        work.wait(timedelta(seconds=seconds))
    except RuntimeError:
        if not work.is_completed():
            return False
        try:
            work.wait()
        except RuntimeError as error:
            raise ConnectionLost(str(error)) from error
    return True
