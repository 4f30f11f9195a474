"""Let the first rows of a tied table leave while the others are still being computed.

The output layer's product is the first large job of backward, and the link idles until it is done.
"""

import threading
from time import perf_counter

import torch

_SHARE = 0.25  # on a link slow enough to matter, these rows are on the wire until the others are ready


class HeadStart:
    """Every rank reduces the bucket in the same two parts, however it came to fill them."""

    def __init__(self, table: torch.Tensor) -> None:
        self.rows = int(len(table) * _SHARE)
        self.numel = self.rows * table.shape[1]
        self.writing = threading.Lock()  # held by backward while the second part is incomplete

    def wait_for_rest(self) -> float:
        """The seconds that it took."""
        if not self.writing.locked():
            return 0.0
        began = perf_counter()
        with self.writing:
            return perf_counter() - began
