"""The calls of src/python_api.cpp, and their errors as exceptions."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint64, c_void_p

import torch


class Region(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("bytes", c_size_t), ("writes", c_bool))


class Called(ctypes.Structure):
    _fields_ = (
        ("call", c_char_p),
        ("bytes", c_size_t),
        ("type", c_int),
        ("op", c_int),
        ("communicator", c_int),
        ("captured", c_bool),
    )


Callback = ctypes.CFUNCTYPE(None)
_library = ctypes.CDLL("libcuda.so.1")


def _declare(name, result, *arguments):
    function = getattr(_library, name)
    function.restype, function.argtypes = result, arguments
    return function


begin_kernel = _declare("simBeginKernel", c_int, c_void_p, c_int)
touch = _declare("simTouch", None, c_void_p, c_int, POINTER(Region), c_char_p)
is_capturing = _declare("simIsCapturing", c_bool, c_void_p, c_int)
capture_kernel = _declare(
    "simCaptureKernel", c_int, c_void_p, c_int, POINTER(Region), c_size_t, c_char_p, Callback
)
fault = _declare("simFault", None, c_char_p)
take_fault = _declare("simTakeFault", c_char_p)
break_device = _declare("simBreakDevice", None)
counter = _declare("simCounter", c_uint64, c_int)
history_capacity = _declare("simHistoryCapacity", c_size_t)
read_history = _declare("simReadHistory", c_size_t, POINTER(Called))
clear_history = _declare("simClearHistory", None)
read_communicator = _declare("simReadCommunicator", c_bool, c_size_t, POINTER(c_int))


def check(code):
    """Raise a CUDA error code as torch would."""
    if code:
        runtime = torch.cuda.cudart()
        error = torch.AcceleratorError(f"CUDA error: {runtime.cudaGetErrorString(runtime.cudaError(code))}")
        error.error_code = code
        raise error


def raise_fault():
    """Raise the race or other fault that no kernel has raised yet, if there is one."""
    if message := take_fault():
        raise RuntimeError(f"cudasim: {message.decode()}")
