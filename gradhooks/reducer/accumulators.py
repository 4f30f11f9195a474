"""Keep the parameters' AccumulateGrad nodes between steps, as DDP does, which spares autograd making them.

A node stays on the stream that it was made for. So they are kept only while a module runs on one stream, and
let go as soon as a forward is on another, or is being captured.
"""

from collections.abc import Hashable, Sequence

import torch
from torch.autograd.graph import Node

from gradhooks._torch.autograd import accumulator, will_all_accumulate
from gradhooks.comm.stream import CommStream


class Accumulators:
    def __init__(self, parameters: Sequence[torch.Tensor], streams: Sequence[CommStream]) -> None:
        """`streams` has one for each of the module's devices."""
        self._parameters, self._stream = parameters, streams[0] if len(streams) == 1 else None
        self._nodes: list[Node | None] = []  # by parameter number
        self._made_for: Hashable | None = None
        self._ran_there = False  # the last pass wrote gradients on that stream alone

    def before_forward(self, capturing: bool) -> None:
        current = None if capturing or self._stream is None else self._stream.current_key()
        if current != self._made_for:
            self._nodes, self._made_for, self._ran_there = [], current, False

    def will_run_here(self, numbers: Sequence[int]) -> bool:
        """Of gradients that came in the last pass: whether this backward writes them on the current stream.

        A cast gives a parameter a new node, even if it is undone. So the engine is asked about the kept ones.
        """
        if self._stream is None or self._stream.current_handle is None:
            return self._stream is not None
        return (
            self._ran_there
            and self._stream.current_key() == self._made_for
            and will_all_accumulate(map(self._nodes.__getitem__, numbers))
        )

    def after_backward(self) -> None:
        self._ran_there = self._stream is not None and self._stream.produced_only_on(self._made_for)
        if self._ran_there and not self._nodes:
            with torch.enable_grad():
                self._nodes = [accumulator(p) if p.requires_grad else None for p in self._parameters]
