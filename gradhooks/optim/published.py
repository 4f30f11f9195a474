"""This rank's share of an optimizer's state, as its peers can read it."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch

from gradhooks._torch.cuda import relaxed_capture
from gradhooks._torch.ddp import map_tensors
from gradhooks.errors import GradhooksError
from gradhooks.optim.share import Share, State


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, which later steps leave alone."""
    return tensor.detach().to("cpu", copy=True)


def outline(tensor: torch.Tensor) -> torch.Tensor:
    """Its shape and dtype, or a copy if it is only a counter."""
    return torch.empty_like(tensor, device="meta") if tensor.dim() else on_host(tensor)


def converter(with_values: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    return on_host if with_values else outline


class PublishedState:
    """It holds the state but no parameter, so that it outlasts an optimizer that the script has let go of."""

    def __init__(self, optimizer: torch.optim.Optimizer, shares: Sequence[Share]) -> None:
        mine = [share for share in shares if share.mine]
        self._optimizer: Callable[[], torch.optim.Optimizer | None] = weakref.ref(optimizer)
        self._names = {id(share.parameter): share.name for share in mine}
        self._table, self._overwritten = id(optimizer.state), False
        self._states = self._named(optimizer.state)
        devices = {share.parameter.device for share in mine if share.parameter.is_cuda}
        capturing = devices and torch.cuda.is_current_stream_capturing()
        self._written = {
            d: None if capturing else torch.cuda.current_stream(d).record_event() for d in devices
        }

    def outdate(self, overwritten: bool) -> None:
        self._optimizer, self._overwritten = lambda: None, overwritten

    def is_of(self, table: object) -> bool:
        return id(table) == self._table

    def is_outdated(self) -> bool:
        return self._optimizer() is None

    def read(self, with_values: Any) -> Iterator[tuple[str, State]]:
        """One parameter at a time, which bounds the extra memory."""
        optimizer = self._optimizer()
        table = None if optimizer is None else optimizer.state
        # The loop's thread puts another table there while it saves or loads.
        for name, state in (
            self._named(table) if table is not None and self.is_of(table) else self._states
        ).items():
            with ExitStack() as stack:
                self._leave_the_loops_streams(stack)
                copy = map_tensors(converter(with_values), state)
            yield name, copy
        if self._overwritten:
            raise GradhooksError("the optimizer took a step while its state was being read")

    def _named(self, table: Mapping[Any, State]) -> dict[str, State]:
        states = list(table.items())
        return {self._names[id(key)]: state for key, state in states if id(key) in self._names and state}

    def _leave_the_loops_streams(self, stack: ExitStack) -> None:
        """They may be waiting in a collective for the very rank that is asking."""
        for device, written in self._written.items():
            stack.enter_context(relaxed_capture(device.index))
            stream = _reading_stream(device)
            if written is not None:
                stream.wait_event(written)  # protects the state, which the step's kernels are still writing
            stack.enter_context(stream)


@cache
def _reading_stream(device: torch.device) -> torch.cuda.Stream:
    """torch deals streams out in turn from a pool for each priority. Scripts and NCCL seldom use this one."""
    return torch.cuda.Stream(device, priority=-2)
