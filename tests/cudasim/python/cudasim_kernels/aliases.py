"""Turns a kernel's CUDA arguments into CPU tensors, and its CPU results into CUDA tensors."""

import contextlib

import torch

from .library import Region

CPU = torch.device("cpu")


@contextlib.contextmanager
def below_dispatch():
    """A kernel is hidden from autograd, autocast and the user's modes, and so is its stand-in."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


def span(tensor):
    """How many elements lie from the tensor's first to its last, gaps included."""
    if not tensor.numel():
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def lower(kernel, args, kwargs, convert):
    """The arguments for the CPU, with `convert(tensor, writes)` in place of each tensor."""
    writes = kernel.writes
    return (
        [_lower(value, written, convert) for value, written in zip(args, writes.values(), strict=False)],
        {name: _lower(value, writes[name], convert) for name, value in kwargs.items()},
    )


# As a closure this would refer to itself, and that cycle would keep tensors' memory from being reused.
def _lower(value, writes, convert):
    if isinstance(value, list | tuple):
        return [_lower(item, writes, convert) for item in value]
    if isinstance(value, torch.device):
        return CPU
    if isinstance(value, torch.Generator):
        return None
    return convert(value, writes) if isinstance(value, torch.Tensor) else value


def map_results(result, convert):
    if isinstance(result, list | tuple):
        return type(result)(map_results(item, convert) for item in result)
    return convert(result) if isinstance(result, torch.Tensor) else result


def alias(tensor, writes, touch):
    """A CPU tensor over the same memory, which it does not keep alive. `touch` is told of that memory."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    region = Region(tensor.data_ptr(), span(tensor) * tensor.element_size(), writes)
    touch(region)
    storage = torch._C._construct_storage_from_data_pointer(region.start, CPU, region.bytes)
    result = torch.empty(0, dtype=tensor.dtype, device=CPU).set_(storage, 0, tensor.shape, tensor.stride())
    torch._C._set_conj(result, tensor.is_conj())
    torch._C._set_neg(result, tensor.is_neg())
    return result
