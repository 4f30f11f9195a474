"""Keep the parameters' AccumulateGrad nodes between steps, as DDP does, which spares autograd making them.

A node stays on the stream that it was made for. So they are kept only while a module runs on one stream, and
let go as soon as a forward is on another, or is being captured.
"""

from collections.abc import Hashable, Sequence

import torch
from torch.autograd.graph import Node

from gradhooks._torch.autograd import accumulator
from gradhooks.comm.stream import CommStream


class Accumulators:
    def __init__(self, parameters: Sequence[torch.Tensor], streams: Sequence[CommStream]) -> None:
        """`streams` has one for each of the module's devices."""
        self._parameters, self._stream = parameters, streams[0] if len(streams) == 1 else None
        self._nodes: list[Node] = []
        self._made_for: Hashable | None = None

    def before_forward(self, capturing: bool) -> None:
        current = None if capturing or self._stream is None else self._stream.current_key()
        if current != self._made_for:
            self._nodes, self._made_for = [], current

    def after_backward(self) -> None:
        if not self._nodes and self._stream and self._stream.produced_only_on(self._made_for):
            with torch.enable_grad():
                self._nodes = [accumulator(each) for each in self._parameters if each.requires_grad]
