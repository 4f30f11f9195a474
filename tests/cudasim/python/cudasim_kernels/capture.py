"""Adds an op to a graph. Nothing on the device is read or written until a replay."""

import torch

from . import library
from .aliases import CPU, alias, below_dispatch, lower, map_results, span
from .kernel import tensors_in

# The library holds only their addresses. They keep no device memory alive, and are never freed.
_callbacks = []


def capture(kernel, device, stream, args, kwargs):
    """Allocate the op's results, and leave a node that fills them at each replay."""
    _refuse_what_cannot_be_captured(kernel, device, args, kwargs)
    result, allocated = _allocate_results(kernel, device, args, kwargs)
    regions = []

    def bind(tensor, writes):
        if tensor.is_cuda:
            return alias(tensor, writes, regions.append)
        # A copy uses the host's memory at each replay. Any other op was given the value as a constant.
        return tensor.detach() if kernel.name == "copy_" else tensor.clone()

    cpu_args, cpu_kwargs = lower(kernel, args, kwargs, bind)
    targets = [None if tensor is None else bind(tensor, True) for tensor in allocated]
    callback = library.Callback(_replayer(kernel, cpu_args, cpu_kwargs, targets))
    _callbacks.append(callback)
    array = (library.Region * len(regions))(*regions)
    library.check(library.capture_kernel(stream, device.index, array, len(array), kernel.label, callback))
    return result


def _replayer(kernel, args, kwargs, targets):
    def replay():
        try:
            with below_dispatch():
                values = tensors_in([kernel.compute(*args, **kwargs)])
                for target, value in zip(targets, values, strict=True):
                    if target is None:
                        continue
                    if target.shape != value.shape:
                        raise RuntimeError("the shape of its result depends on the data")
                    target.copy_(value)
        except Exception as error:  # an exception cannot pass through the library
            library.fault(f"{kernel.name} failed in a replay: {error}".encode())

    return replay


def _refuse_what_cannot_be_captured(kernel, device, args, kwargs):
    host = kernel.host_side(args)
    if host is not None and not host.is_pinned():
        raise RuntimeError(
            "Cannot copy between CPU and CUDA tensors during CUDA graph capture "
            "unless the CPU tensor is pinned"
        )
    if kernel.makes_host_wait(args):
        torch.cuda.current_stream(device).synchronize()  # this raises, and invalidates the capture
    if any(tensor.is_sparse for tensor in tensors_in([*args, *kwargs.values()])):
        raise NotImplementedError(f"cudasim: {kernel.name} of a sparse tensor cannot be captured")


def _allocate_results(kernel, device, args, kwargs):
    """The op's result, and for each tensor in it: that tensor if it is new, or None if it is an argument."""
    # A CPU kernel checks its values. Zero is a valid index, and one is a valid divisor or weight.
    try:
        sample, outputs = _rehearse(kernel, args, kwargs, fill=0)
    except RuntimeError:
        sample, outputs = _rehearse(kernel, args, kwargs, fill=1)
    for written, argument in outputs.values():
        if written.shape != argument.shape:
            argument.resize_(written.shape)
    allocated = []

    def allocate(tensor):
        if id(tensor) in outputs:
            allocated.append(None)
            return outputs[id(tensor)][1]
        allocated.append(torch.empty_like(tensor, device=device))
        return allocated[-1]

    return map_results(sample, allocate), allocated


def _rehearse(kernel, args, kwargs, fill):
    """Run the op on made-up values. Its results then have just the layout that an eager call gives."""
    outputs = {}

    def make_up(tensor, writes):
        if tensor.is_cuda or writes:
            values = torch.full((span(tensor),), fill, dtype=tensor.dtype, device=CPU)
            made = values.as_strided(tensor.shape, tensor.stride())
            if writes:
                outputs[id(made)] = made, tensor
            return made
        return tensor

    cpu_args, cpu_kwargs = lower(kernel, args, kwargs, make_up)
    random_state = torch.get_rng_state()
    try:
        return kernel.compute(*cpu_args, **cpu_kwargs), outputs
    finally:
        torch.set_rng_state(random_state)
