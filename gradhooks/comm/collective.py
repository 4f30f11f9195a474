"""Collectives through a torch.distributed backend of our own: NCCL, or Gloo."""

import threading
from abc import abstractmethod
from collections.abc import Callable
from datetime import timedelta

import torch

from gradhooks._torch import distributed as backends
from gradhooks._torch.nccl import OwnBackend
from gradhooks.comm.transport import POLL_SECONDS, ConnectionLost, Transport, as_bytes

_LAUNCH_SECONDS = 1.0  # a call to NCCL that takes longer is blocked, and only an abort can end it


class _Collective(Transport):
    def __init__(self, backend: backends.Backend) -> None:
        self.rank, self.world, self._backend = backend.rank(), backend.size(), backend

    def all_reduce(self, tensor: torch.Tensor) -> None:
        if tensor.numel():
            self._run(backends.all_reduce, tensor)

    def all_gather(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        if tensor.numel():
            self._run(backends.all_gather, as_bytes(out), as_bytes(tensor))

    def all_to_all(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        if tensor.numel():
            self._run(backends.all_to_all, as_bytes(out), as_bytes(tensor))

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        if tensor.numel():
            self._run(backends.broadcast, as_bytes(tensor), root)

    @abstractmethod
    def _run(self, collective: Callable[..., backends.Work], *arguments: object) -> None:
        """Run the collective on this transport's backend."""


class Nccl(_Collective):
    name = "nccl"

    def __init__(self, own: OwnBackend, device: torch.device) -> None:
        super().__init__(own.collectives)
        self.device = device
        self._own: OwnBackend | None = own
        self._launching = threading.Lock()

    def reduce_scatter(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        if tensor.numel():
            self._run(backends.reduce_scatter, out, tensor.view(-1))

    def set_timeout(self, seconds: float) -> None:
        if self._own is not None:
            backends.set_timeout(self._own.backend, seconds)

    def abort(self) -> None:
        """End the collectives that are under way, and leave their results undefined."""
        self._end(OwnBackend.abort)

    def close(self) -> None:
        self._end(OwnBackend.shutdown)

    def _run(self, collective: Callable[..., backends.Work], *arguments: object) -> None:
        """A call that is not asynchronous joins the current stream, so there is no work to wait for."""
        with self._launching:
            if (backend := self._backend) is None:
                raise ConnectionLost("the job is shutting down")
            collective(backend, *arguments, asynchronous=False)

    def _end(self, end: Callable[[OwnBackend], None]) -> None:
        own, self._own, self._backend = self._own, None, None
        # Another thread may be launching a collective, and would crash if its communicator were freed now.
        if self._launching.acquire(timeout=_LAUNCH_SECONDS):
            self._launching.release()
        if own is not None and self.was_captured:
            # NCCL would wait until every CUDA graph that holds the communicator is gone, and the script may
            # keep its graphs until the process exits.
            backends.keep_for_ever(own)
        elif own is not None:
            end(own)


class Gloo(_Collective):
    name = "gloo"

    def __init__(self, backend: backends.Backend, stopped: threading.Event) -> None:
        super().__init__(backend)
        self._stopped, self._unfinished = stopped, False

    def close(self) -> None:
        if self._unfinished:  # Gloo's destructor would wait for that collective
            backends.keep_for_ever(self._backend)
        self._backend = None

    def _run(self, collective: Callable[..., backends.Work], *arguments: object) -> None:
        work = collective(self._backend, *arguments, asynchronous=True)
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
