"""An all-reduce in two chunks, of which the first may leave while the second is still being computed."""

import threading
from time import perf_counter

import torch

from gradhooks.comm.transport import Transport

_SHARE = 0.25  # on a link slow enough to matter, these rows are on the wire until the others are ready


class ChunkedAllReduce:
    """Every rank reduces the bucket in the same two chunks, however it came to fill them."""

    def __init__(self, table: torch.Tensor) -> None:
        self.rows = int(len(table) * _SHARE)
        self.writing = threading.Lock()  # held by backward while the second chunk is incomplete
        self._numel = self.rows * table.shape[1]

    def __call__(self, transport: Transport, values: torch.Tensor) -> float:
        """Returns the seconds that it waited, or the planner would take the link for slower than it is."""
        transport.all_reduce(values[: self._numel])
        began = perf_counter()
        with self.writing:
            waited = perf_counter() - began
        transport.all_reduce(values[self._numel :])
        return waited
