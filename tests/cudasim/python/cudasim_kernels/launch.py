"""Runs an op's CPU kernel on the device's memory, checked for races."""

import torch

from . import library
from .aliases import alias, below_dispatch, lower, map_results
from .capture import capture


def launch(kernel, /, *args, **kwargs):
    """The dispatcher calls this in place of the CUDA kernel."""
    args = kernel.as_declared(args)
    device = kernel.device(args, kwargs)
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    with below_dispatch():
        if library.is_capturing(stream, device.index):
            result = capture(kernel, device, stream, args, kwargs)
        else:
            result = _Launch(kernel, device, stream).run(args, kwargs)
    if kernel.makes_host_wait(args):
        torch.cuda.current_stream(device).synchronize()
    library.raise_fault()
    return result


class _Launch:
    """One call of a kernel, on a stream that is not capturing."""

    def __init__(self, kernel, device, stream):
        self.kernel, self.device, self.stream = kernel, device, stream
        self.outputs = {}  # for the id of each written argument's CPU tensor: that tensor, and the argument

    def run(self, args, kwargs):
        library.check(library.begin_kernel(self.stream, self.device.index))
        cpu_args, cpu_kwargs = lower(self.kernel, args, kwargs, self._to_cpu)
        result = self.kernel.compute(*cpu_args, **cpu_kwargs)
        self._write_back()
        return args[0] if self.kernel.name == "copy_" else map_results(result, self._to_device)

    def _touch(self, region):
        library.touch(self.stream, self.device.index, region, self.kernel.label)

    def _to_cpu(self, tensor, writes):
        if not tensor.is_cuda:
            return tensor
        if tensor.is_sparse:
            result = _rebuild_sparse(tensor, lambda part: alias(part, False, self._touch).clone())
        else:
            result = alias(tensor, writes, self._touch)
        if writes:
            self.outputs[id(result)] = result, tensor
        return result

    def _to_device(self, tensor):
        if id(tensor) in self.outputs:
            return self.outputs[id(tensor)][1]
        if tensor.is_sparse:
            return _rebuild_sparse(tensor, self._to_device)
        result = torch.empty_like(tensor, device=self.device)
        alias(result, True, self._touch).copy_(tensor)
        return result

    def _write_back(self):
        """Outputs that the kernel resized, and sparse ones, are not over the device's memory."""
        for written, argument in self.outputs.values():
            if written.is_sparse:
                argument.copy_(self._to_device(written.clone()))
            elif written.shape != argument.shape:
                alias(argument.resize_(written.shape), True, self._touch).copy_(written)


def _rebuild_sparse(tensor, convert):
    indices, values = convert(tensor._indices()), convert(tensor._values())
    return torch.sparse_coo_tensor(
        indices, values, tensor.shape, is_coalesced=tensor.is_coalesced(), check_invariants=False
    )
