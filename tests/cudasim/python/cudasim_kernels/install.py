"""Registers a stand-in for each CUDA kernel with torch's dispatcher."""

import functools
import os
import warnings

import torch

from .kernel import Kernel
from .launch import launch
from .library import raise_fault
from .timed import watch_ops

# These launch nothing, so torch's own CUDA code runs.
_KEPT = {
    *("empty", "empty_strided", "_efficientzerotensor", "set_", "resize_", "_to_sparse"),
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("record_stream", "is_set_to", "is_pinned", "_local_scalar_dense", "_fused_sdp_choice"),
}
_SPARSE = {
    "add",
    "add_",
    "sub",
    "sub_",
    "mul",
    "mul_",
    "div",
    "div_",
    "_coalesce",
    "index_select",
    "sparse_mask",
}

# The stand-ins stay registered for as long as this lives.
_aten = torch.library.Library("aten", "IMPL")


def install():
    is_timed = os.environ.get("CUDASIM_TIMED", "0") != "0"
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(is_timed)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    if is_timed:
        watch_ops()
        # torch compiles the kernel of `exp2` at run time, which needs a real driver, so `pow` stands in.
        with warnings.catch_warnings(action="ignore"):
            _aten.impl("exp2", lambda exponent: torch.pow(2.0, exponent), "CUDA")
    elif os.environ.get("CUDASIM_SKIP_KERNELS", "0") == "0":
        with warnings.catch_warnings(action="ignore"):  # torch warns that its kernels are overridden
            _replace_kernels()
        _raise_faults_from_replay()


def _replace_kernels():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, op = qualified.partition("::")
        name, _, overload = op.partition(".")
        if namespace != "aten" or name in _KEPT:
            continue
        stand_in = functools.partial(launch, Kernel(name, overload))
        # copy_ is not registered for CUDA, and reaches its kernel without passing the dispatcher.
        if has_kernel(qualified, "CUDA") or op == "copy_":
            _aten.m.impl(op, "CUDA", stand_in, False)
        if name in _SPARSE and has_kernel(qualified, "SparseCUDA"):
            _aten.m.impl(op, "SparseCUDA", stand_in, False)


def _raise_faults_from_replay():
    """A fault is raised by the next kernel, but none need follow a replay."""
    replay = torch.cuda.CUDAGraph.replay

    @functools.wraps(replay)
    def checked_replay(graph):
        replay(graph)
        raise_fault()

    torch.cuda.CUDAGraph.replay = checked_replay
