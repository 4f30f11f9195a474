"""The tracers that ship with gradhooks: the run's telemetry, `torch.profiler` and NVTX."""

import functools
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gradhooks import telemetry
from gradhooks.tracing.spans import Tracer

_LONGEST_ARG = 200
_CROSSES_THREADS = "gradhooks.backward"  # under CUDA it opens on an autograd thread and may close on another


class TelemetryTracer(Tracer):
    """Writes spans to the run folder, from where `gradhooks report` puts them in `trace.json`."""

    @classmethod
    @contextmanager
    def trace(cls, event_name: str, arg: Any) -> Iterator[None]:
        thread = threading.current_thread().name
        record: Any = {"kind": "span", "name": event_name, "arg": _plain(arg), "thread": thread}
        record["time"], start = time.time(), time.perf_counter()
        try:
            yield
        finally:
            record["duration_ms"] = (time.perf_counter() - start) * 1e3
            telemetry.emit_all(record)


class ProfilerTracer(Tracer):
    """Shows spans in `torch.profiler`, as `name` or `name[arg]`."""

    @classmethod
    @contextmanager
    def trace(cls, event_name: str, arg: Any) -> Iterator[None]:
        import torch

        # A profiler range is an operator, which these two would record in their graphs.
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            yield
            return
        with torch.profiler.record_function(_label(event_name, arg)):
            yield


class NvtxTracer(Tracer):
    """Shows spans in Nsight Systems, as `name` or `name[arg]`. Without NVTX, it warns once."""

    @classmethod
    @contextmanager
    def trace(cls, event_name: str, arg: Any) -> Iterator[None]:
        from torch.cuda import nvtx

        if not _has_nvtx():
            yield
        elif event_name == _CROSSES_THREADS:
            range_id = nvtx.range_start(_label(event_name, arg))
            try:
                yield
            finally:
                nvtx.range_end(range_id)
        else:
            nvtx.range_push(_label(event_name, arg))
            try:
                yield
            finally:
                nvtx.range_pop()


@functools.cache
def _has_nvtx() -> bool:
    from torch.cuda import nvtx

    try:
        nvtx.mark("gradhooks")
    except RuntimeError:
        warnings.warn(
            "gradhooks: this build of torch has no NVTX, so NvtxTracer records nothing.", stacklevel=1
        )
        return False
    return True


def _label(event_name: str, arg: Any) -> str:
    return event_name if arg is None else f"{event_name}[{_plain(arg)}]"


def _plain(arg: Any) -> str | int | float | None:
    """A short value for JSON. Other objects give their type: printing a tensor would wait for its device."""
    if arg is None or isinstance(arg, int):
        return arg
    if isinstance(arg, float):
        return arg if abs(arg) < float("inf") else str(arg)
    return _describe(arg, depth=2)[:_LONGEST_ARG]


def _describe(arg: Any, depth: int) -> str:
    if arg is None or isinstance(arg, str | int | float):
        return str(arg)
    if depth and isinstance(arg, list | tuple):
        return ", ".join(_describe(item, depth - 1) for item in arg[:_LONGEST_ARG])
    if depth and isinstance(arg, dict):
        return ", ".join(f"{key}={_describe(value, depth - 1)}" for key, value in arg.items())
    return f"<{type(arg).__name__}>"
