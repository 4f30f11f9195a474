"""Shares that this rank has published, and the way to its peers' shares of the same tensors."""

import weakref
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from functools import cache

import torch

from gradhooks._torch.cuda import relaxed_capture
from gradhooks._torch.patches import Holder
from gradhooks._torch.subclasses import assignments_to_data
from gradhooks.comm.communicator import Communicator
from gradhooks.comm.transport import as_bytes
from gradhooks.errors import UnsupportedError
from gradhooks.sharded.split import Split


class Publication:
    """Every rank publishes its shares under the same key, and must not write them while they are there.

    The ranks keep them for as long as this object lives on any rank. So whatever may need a peer's share has
    to hold its publication, and nothing else may.
    """

    def __init__(self, comm: Communicator, what: str, keeps_copies: bool) -> None:
        """`what` names the tensors in errors. With `keeps_copies`, one that was read stays on its device."""
        assert comm.state_server is not None
        self.rank, self.world, self.what, self.keeps_copies = comm.rank, comm.world, what, keeps_copies
        self.key: str | None = None
        self.is_touched = False  # one of its tensors has been edited, or has got a whole copy
        self._server = comm.state_server
        self._patches = Holder(assignments_to_data)  # its tensors may outlive the wrapper

    def publish(self, key: str, shares: Mapping[str, torch.Tensor], devices: Iterable[torch.device]) -> None:
        """The shares are flat. The caller's streams on those devices may still be writing them."""
        self.key, self._server.published[key] = key, _Shares(self, shares, devices)

    def withdraw(self) -> None:
        """Before the shares are overwritten, once a control round has shown that no peer is reading them."""
        if self.key is not None:
            self._server.published.pop(self.key, None)
        self.key = None

    def before_fetching(self, names: Collection[str]) -> None:
        """For subclasses that need to know."""

    def fetch(self, wholes: Mapping[str, tuple[Split, torch.Tensor]]) -> None:
        """Fill in the peers' shares of these flat tensors in host memory. Their loops are not disturbed."""
        if self.key is None:
            raise UnsupportedError(
                f"this tensor was part of {self.what}, which optimizer.shard divides among the ranks, and "
                "the other ranks no longer hold their shares of it. To keep a copy, clone it at once."
            )
        self.before_fetching(wholes)
        # Ranks that all fetch start at different peers.
        for rank in ((self.rank + offset) % self.world for offset in range(1, self.world)):
            targets = {
                name: as_bytes(flat[split.span(rank)]).numpy().data
                for name, (split, flat) in wholes.items()
                if rank in split.ranks
            }
            if targets:
                self._server.read(rank, self.key, targets, self.what)


class _Shares:
    """What the server's thread sees."""

    def __init__(
        self, publication: Publication, shares: Mapping[str, torch.Tensor], devices: Iterable[torch.device]
    ) -> None:
        self._publication, self._shares = weakref.ref(publication), shares
        gpus = [device for device in devices if device.type == "cuda"]
        is_capturing = gpus and torch.cuda.is_current_stream_capturing()
        self._written = {} if is_capturing else {d: torch.cuda.current_stream(d).record_event() for d in gpus}

    def is_wanted(self) -> bool:
        return self._publication() is not None

    def size_of(self, name: str) -> int:
        return self._shares[name].nbytes if name in self._shares else -1

    def read(self, name: str) -> memoryview:
        """This only copies, and avoids the loop's streams, which may be waiting for the rank that asks."""
        share = self._shares[name]
        with ExitStack() as stack:
            if share.is_cuda:
                stack.enter_context(relaxed_capture(share.device.index))
                stream = stack.enter_context(_reading_stream(share.device))
                if written := self._written.get(share.device):
                    # Protects the share, which the kernels of the step or of backward are still writing.
                    stream.wait_event(written)
            return as_bytes(share.detach().cpu()).numpy().data


@cache
def _reading_stream(device: torch.device) -> torch.cuda.Stream:
    """torch deals streams out in turn from a pool for each priority. Scripts and NCCL seldom use this one."""
    return torch.cuda.Stream(device, priority=-2)
