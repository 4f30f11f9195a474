"""CUDA's streams and events, below torch's public names."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from gradhooks._torch.names import needs, private

StreamKey = tuple[int, int, int]
_RELAXED = 2  # cudaStreamCaptureModeRelaxed


def _stream_key(device: int) -> StreamKey:
    stream = torch.cuda.current_stream(device)
    return stream.stream_id, stream.device_index, stream.device_type


def stream_key_reader() -> Callable[[int], StreamKey]:
    """Names a device's current stream, in a twentieth of the time of `torch.cuda.current_stream`."""
    return private("torch._C:_cuda_getCurrentStream", _stream_key)


def stream_handle_reader() -> Callable[[int], int]:
    """Gives the address of a device's current stream, which is cheaper still to get and to compare."""
    return private(
        "torch._C:_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
    )


@needs("torch.cuda:_sleep")
def spin(cycles: int) -> None:
    """Queue a kernel on the current stream that does nothing for this many of the GPU's clock cycles."""
    torch.cuda._sleep(cycles)


@cache
def _exchange_capture_mode() -> Any:
    """torch has no binding for this call, but it loads the runtime's symbols for the whole process."""
    runtime = ctypes.PyDLL(None)
    name = "hip" if torch.version.hip else "cuda"
    return getattr(runtime, f"{name}ThreadExchangeStreamCaptureMode", None)


def can_relax_capture() -> bool:
    """False for a build of torch that links the CUDA runtime statically."""
    return _exchange_capture_mode() is not None


class relaxed_capture:
    """Inside this block, querying an event does not break a graph capture, on this thread or any other.

    The block also makes `device` the thread's current one. A thread starts on GPU 0, and its first CUDA call
    would make a context there, which takes half a gigabyte of another rank's memory.
    """

    __slots__ = ("_device", "_mode")

    def __init__(self, device: int) -> None:
        self._device = torch.cuda.device(device)

    def __enter__(self) -> None:
        self._device.__enter__()
        self._mode = ctypes.c_int(_RELAXED)
        self._exchange_mode()

    def __exit__(self, *exception: object) -> None:
        self._exchange_mode()
        self._device.__exit__(None, None, None)

    def _exchange_mode(self) -> None:
        if exchange := _exchange_capture_mode():
            exchange(ctypes.byref(self._mode))
