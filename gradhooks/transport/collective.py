"""Collectives through a torch.distributed backend of our own."""

import threading
from datetime import timedelta

import torch

from gradhooks._torch import distributed as backends
from gradhooks.transport.base import Transport, as_bytes

POLL_SECONDS = 0.1


class ConnectionLost(Exception):
    """A transfer failed. The watchdog turns this into an error that names the cause."""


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


class Collective(Transport):
    """Gloo, whose calls are awaited by the calling thread, or NCCL, whose calls join the current stream."""

    def __init__(self, name: str, backend: backends.Backend, stopped: threading.Event) -> None:
        self.name, self.rank, self.world = name, backend.rank(), backend.size()
        self._backend, self._stopped = backend, stopped
        self._asynchronous = name == "gloo"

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
        while self._asynchronous and not finished(work, POLL_SECONDS):
            if self._stopped.is_set():
                raise ConnectionLost("the job is shutting down")
