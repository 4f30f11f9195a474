"""What a module holds, and a cheap test of whether that has changed."""

import weakref
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import is_
from typing import Any

import torch

from gradhooks._torch import dtensor
from gradhooks._torch.autograd import identity, module_tables
from gradhooks._torch.ddp import ignored_names, is_ignored
from gradhooks._torch.optim import swapped_out
from gradhooks.buckets.layout import gradient_form
from gradhooks.buckets.shards import describe_shard
from gradhooks.errors import UnsupportedError
from gradhooks.reducer.fast_paths import is_large_table

# torch's `_pre_dp_module_transform` takes a DTensor's plain stand-in off its module at the first forward,
# though that goes on being trained. So these modules' parameters are remembered.
_localised: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, torch.Tensor]] = weakref.WeakKeyDictionary()


def plain_name(name: str) -> str:
    """A parameter's name as it would be without torch.compile."""
    return name.replace("_orig_mod.", "")


def own_parameters(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """All but those in DDP's `_ddp_params_and_buffers_to_ignore`."""
    ignored = ignored_names(module)
    named: Iterable[tuple[str, torch.Tensor]] = module.named_parameters()
    found = {plain_name(name): p for name, p in named if not is_ignored(name, ignored)}
    if module in _localised:
        known = _localised[module]
        found = {n: p for n, p in known.items() if n in found or dtensor.was_localised(p)} | found
    elif any(map(dtensor.was_localised, found.values())):
        _localised[module] = found
    return found


class Inventory:
    """A snapshot of a module's own parameters."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self._ignored, self.parameters = module, ignored_names(module), own_parameters(module)
        for name, parameter in self.parameters.items():
            _check(name, parameter)
        self.layouts = self._layouts()
        modules = dict(module.named_modules())
        self.module_ids = set(map(id, modules.values()))
        self.parameter_ids = set(map(id, self.parameters.values()))
        self.sparse = {id(m.weight) for m in modules.values() if _is_sparse_table(m)}
        self.large_tables = {id(m.weight) for m in modules.values() if is_large_table(m)} - self.sparse
        tables = {prefix: module_tables(part) for prefix, part in modules.items()}
        self._buffers = [(f"{prefix}." if prefix else "", own[1]) for prefix, own in tables.items()]
        self._tables = [
            table for own in tables.values() for table in (own[0], own[2]) if isinstance(table, dict)
        ]
        self._members = list(self._walk())
        self._addresses = self._addresses_now()
        self._identities = list(map(identity, self.parameters.values()))

    def is_current(self) -> bool:
        """Whether the module has the same parameters, in the same forms. Freezing one is no change."""
        if not self._has_same_members():
            return False
        addresses = self._addresses_now()
        # Casting, moving or reshaping a parameter gives it new memory. So do some optimizers, hence the rest.
        if addresses == self._addresses and all(addresses):
            return True
        if (
            self._layouts() != self.layouts
            or list(map(identity, self.parameters.values())) != self._identities
        ):
            return False
        self._addresses = addresses
        return True

    def all_parameters(self) -> Iterable[torch.Tensor]:
        """With those in the ignore list."""
        return chain(self.parameters.values(), self.ignored_parameters())

    def ignored_parameters(self) -> Iterable[torch.Tensor]:
        return (
            (p for p in self.module.parameters() if id(p) not in self.parameter_ids) if self._ignored else ()
        )

    def trainable(self) -> Iterator[str]:
        """As they are now."""
        return (name for name, parameter in self.parameters.items() if parameter.requires_grad)

    def has_same_parameters(self, other: "Inventory") -> bool:
        return (self.layouts, self._identities) == (other.layouts, other._identities) and all(
            p is other.parameters[n] for n, p in self.parameters.items()
        )

    def buffers(self) -> dict[str, torch.Tensor]:
        """As they are now: modules replace their buffers freely."""
        found = (
            (prefix + key, value) for prefix, table in self._buffers if table for key, value in table.items()
        )
        buffers = {name: value for name, value in found if value is not None}
        return (
            {n: v for n, v in buffers.items() if not is_ignored(n, self._ignored)}
            if self._ignored
            else buffers
        )

    def unnamed_buffers(self) -> list[torch.Tensor]:
        """The values of `buffers`. Making their names would take most of the time."""
        if self._ignored:
            return list(self.buffers().values())
        return [value for _, table in self._buffers if table for value in table.values() if value is not None]

    def describe(self, earlier: "Inventory | None") -> list[list[str]]:
        """Each parameter's name and form, in words that differ just when ranks could not train together."""
        known = {id(parameter) for parameter in earlier.parameters.values()} if earlier else None
        described = []
        for name, p in self.parameters.items():
            facts = [describe_tensor(p), "trainable" if p.requires_grad else "frozen"]
            (dtype, _), _, strides = gradient_form(p)
            if dtype != p.dtype:
                facts.append(f"with {dtype} gradients")
            if not p.is_contiguous():
                facts.append(f"strides {strides}")
            if dtensor.is_dtensor(p):
                facts.append(describe_shard(p))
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

    def _addresses_now(self) -> list[int]:
        parameters: Iterable[torch.Tensor] = self.parameters.values()
        if swapped_out:
            parameters = map(swapped_out.get, map(id, parameters), parameters)
        return list(map(torch.Tensor.data_ptr, parameters))

    def _layouts(self) -> dict[str, tuple[Any, ...]]:
        seen: dict[tuple[Any, ...], tuple[Any, ...]] = {}  # equal ones are one object, to save memory
        layouts = {name: (p.dtype, p.device, p.shape, p.stride()) for name, p in self.parameters.items()}
        return {name: seen.setdefault(layout, layout) for name, layout in layouts.items()}


def describe_tensor(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)} on {tensor.device.type}"


def _is_sparse_table(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse


def _check(name: str, parameter: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(parameter):
        raise UnsupportedError(f"the parameter {name!r} is uninitialized. Run one forward before wrapping.")
    if parameter.layout != torch.strided:
        raise UnsupportedError(f"the parameter {name!r} is sparse, and only dense ones are reduced")
