"""What a module holds, and a cheap test of whether that has changed."""

from collections.abc import Iterator
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch

from gradhooks._torch.autograd import module_tables
from gradhooks._torch.ddp import ignored_names
from gradhooks.bucket import gradient_dtype, gradient_strides, interned
from gradhooks.embedding_hook import is_large_table
from gradhooks.errors import UnsupportedError

_requires_grad = attrgetter("requires_grad")


def plain_name(name: str) -> str:
    """A parameter's name as it would be without torch.compile."""
    return name.replace("_orig_mod.", "")


class Inventory:
    """A snapshot of a module's parameters. DDP's `_ddp_params_and_buffers_to_ignore` are left out."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._ignored = ignored_names(module)
        named = {plain_name(name): p for name, p in module.named_parameters() if name not in self._ignored}
        for name, parameter in named.items():
            _check(name, parameter)
        self.parameters: dict[str, torch.Tensor] = dict(named)
        self.trainable = [name for name, parameter in named.items() if parameter.requires_grad]
        self.layouts = self._layouts()
        modules = dict(module.named_modules())
        self.sparse = {id(m.weight) for m in modules.values() if _is_sparse_table(m)}
        self.large_tables = {id(m.weight) for m in modules.values() if is_large_table(m)}
        tables = {prefix: module_tables(part) for prefix, part in modules.items()}
        self._buffers = [(f"{prefix}." if prefix else "", own[1]) for prefix, own in tables.items()]
        self._tables = [
            table for own in tables.values() for table in (own[0], own[2]) if isinstance(table, dict)
        ]
        self._members = list(self._walk())
        self._last_glance = self._glance()

    def is_current(self) -> bool:
        if not self._has_same_members():
            return False
        glance = self._glance()
        # Casting, moving or reshaping a parameter gives it new memory. So do some optimizers, hence the rest.
        if glance == self._last_glance and 0 not in glance[1]:
            return True
        if glance[0] != self._last_glance[0] or self._layouts() != self.layouts:
            return False
        self._last_glance = glance
        return True

    def has_same_parameters(self, other: "Inventory") -> bool:
        return self.layouts == other.layouts and all(
            p is other.parameters[n] for n, p in self.parameters.items()
        )

    def buffers(self) -> dict[str, torch.Tensor]:
        """As they are now: modules replace their buffers freely."""
        found = (
            (prefix + key, value) for prefix, table in self._buffers if table for key, value in table.items()
        )
        return {name: value for name, value in found if value is not None and name not in self._ignored}

    def describe(self, earlier: "Inventory | None") -> list[list[str]]:
        """Each parameter's name and form, in words that differ just when ranks could not train together."""
        known = {id(parameter) for parameter in earlier.parameters.values()} if earlier else None
        described = []
        for name, p in self.parameters.items():
            facts = [describe_tensor(p), "trainable" if p.requires_grad else "frozen"]
            if gradient_dtype(p) != p.dtype:
                facts.append(f"with {gradient_dtype(p)} gradients")
            if not p.is_contiguous():
                facts.append(f"strides {gradient_strides(p)}")
            if id(p) in self.sparse:
                facts.append("sparse")
            if known is not None and id(p) not in known:
                facts.append("newly assigned")
            described.append([name, ", ".join(facts)])
        return described

    def _walk(self) -> Iterator[Any]:
        return chain.from_iterable(map(dict.values, filter(None, self._tables)))

    def _has_same_members(self) -> bool:
        members = list(self._walk())
        return len(members) == len(self._members) and all(map(is_, members, self._members))

    def _glance(self) -> tuple[list[bool], list[int]]:
        parameters = self.parameters.values()
        return list(map(_requires_grad, parameters)), list(map(torch.Tensor.data_ptr, parameters))

    def _layouts(self) -> dict[str, tuple[Any, ...]]:
        layouts = interned((p.dtype, p.device, p.shape, p.stride()) for p in self.parameters.values())
        return dict(zip(self.parameters, layouts, strict=True))


def describe_tensor(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)} on {tensor.device.type}"


def _is_sparse_table(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse


def _check(name: str, parameter: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(parameter):
        raise UnsupportedError(f"the parameter {name!r} is uninitialized. Run one forward before wrapping.")
    if parameter.layout != torch.strided or hasattr(parameter, "device_mesh"):
        raise UnsupportedError(
            f"the parameter {name!r} is sparse or sharded, and only dense replicas are reduced"
        )
