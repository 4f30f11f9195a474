"""Run a Python function while Dynamo traces. Importing this does not import torch."""

from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F", bound=Callable[..., object])


def runs_at_trace_time(function: F) -> F:
    """`torch.compiler.assume_constant_result`: Dynamo calls the function, and adds no node or guard."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


class PassesThroughDynamo(AssertionError):
    """A base for errors raised at trace time. Dynamo reports other kinds as bugs of its own."""
