"""Spans of torch.profiler that end on another thread."""

from collections.abc import Callable
from functools import partial

import torch

from gradhooks._torch.names import needs


@needs(
    "torch.autograd:_profiler_enabled",
    "torch.profiler:record_function._call_end_callbacks_on_future",
    otherwise=lambda: False,
)
def profiler_is_on() -> bool:
    return torch.autograd._profiler_enabled()


def begin_profiler_span(name: str) -> Callable[[], None]:
    """Returns what ends it, which any thread may call."""
    future: torch.futures.Future[None] = torch.futures.Future()
    with torch.profiler.record_function(name) as span:
        span._call_end_callbacks_on_future(future)
    return partial(future.set_result, None)
