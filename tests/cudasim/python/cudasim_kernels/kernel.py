"""What the simulator knows of one op: how to compute it, what it writes, and whether the host waits."""

from functools import cached_property

import torch

from .batch_norm import STAND_INS

# On a GPU these make the host wait, since the result's shape or value is needed there.
_SYNCING = {
    *("nonzero", "masked_select", "equal", "bincount", "repeat_interleave", "_coalesce"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
_INDEXING = {"index", "_index_put_impl_"}


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


class Kernel:
    """One overload of an aten op. Thousands are made at import, so each looks its op up at first use."""

    def __init__(self, name, overload):
        self.name, self.overload, self.label = name, overload or "default", name.encode()

    @cached_property
    def op(self):
        return getattr(getattr(torch.ops.aten, self.name), self.overload)

    @cached_property
    def compute(self):
        """The op, over CPU tensors."""
        return STAND_INS.get(self.name, self.op)

    @cached_property
    def writes(self):
        """Whether the op writes each argument, by name and in order."""
        writes = {
            argument.name: bool(argument.alias_info and argument.alias_info.is_write)
            for argument in self.op._schema.arguments
        }
        if self.name == "batch_norm_gather_stats_with_counts":  # its schema does not say so
            writes.update(running_mean=True, running_var=True)
        return writes

    def as_declared(self, args):
        """The dispatcher hands over a wrapped number bare, and only some ops take one back so."""
        if torch._C._should_allow_numbers_as_tensors(self.name):
            return args
        return [_wrap_number(*pair) for pair in zip(args, self.op._schema.arguments, strict=False)]

    def device(self, args, kwargs):
        """The device that the call runs on."""
        tensors = list(tensors_in([*args, *kwargs.values()]))
        devices = {tensor.device for tensor in tensors if tensor.is_cuda or tensor.dim()}
        may_mix = self.name == "copy_" or self.name in _INDEXING or self.name.startswith("_foreach")
        if len(devices) > 1 and not may_mix:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, and {self.name} got {devices}"
            )
        for tensor in tensors:
            if tensor.is_cuda:
                return tensor.device
        return torch.device("cuda", torch.cuda._utils._get_device_index(kwargs.get("device"), optional=True))

    def host_side(self, args):
        """The CPU tensor of a copy between the host and a device, or None for any other call."""
        if self.name != "copy_":
            return None
        return next((tensor for tensor in args[:2] if not tensor.is_cuda), None)

    def makes_host_wait(self, args):
        if (host := self.host_side(args)) is not None:
            non_blocking = len(args) > 2 and args[2]
            return not non_blocking or (host is args[0] and not host.is_pinned())
        if self.name in _INDEXING:
            indices = [index for index in args[1] if index is not None]
            return any(index.dtype == torch.bool or not index.is_cuda for index in indices)
        return self.name in _SYNCING


def _wrap_number(value, declared):
    if isinstance(value, int | float | complex) and isinstance(declared.type, torch.TensorType):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
    return value
