"""The tensor that a script finds in `.grad` and in `optimizer.state` when those are sharded.

It has the whole tensor's shape and no memory. A few operators are answered from this rank's share. Every
other one first fetches the peers' shares, so a use that nobody foresaw is slow, and still right.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from gradhooks._torch import subclasses
from gradhooks._torch.autograd import has_alias
from gradhooks._torch.capture import hidden_from_dynamo
from gradhooks._torch.ddp import map_tensors, plain_torch
from gradhooks._torch.patches import Patch, patch
from gradhooks.sharded.shortcuts import SHORTCUTS
from gradhooks.sharded.split import owned_by
from gradhooks.sharded.value import ShardedValue, fetch_to_host

_NO_ADDRESS = (
    "With optimizer.shard, a gradient or a tensor of the optimizer's state has no memory that a C++ "
    "extension could read. Pass it a clone, or for gradients set optimizer.reduce_scatter = false."
)
aten = torch.ops.aten
# These return a view although their schemas do not say so, or they keep their argument.
_UNDECLARED_ALIASES = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes, aten.set_}


def _on_whole(name: str, hands_out_memory: bool) -> Callable[..., Any]:
    """A method that reaches a tensor's memory with no operator."""

    @hidden_from_dynamo
    def method(self: "ShardedTensor", *args: Any, **kwargs: Any) -> Any:
        whole = self.value.to_alias() if hands_out_memory else self.value.to_read()
        result = getattr(whole.detach(), name)(*args, **kwargs)
        return self if name.endswith("_") and not name.endswith("__") else result

    return method


class ShardedTensor(subclasses.Memoryless):
    value: ShardedValue  # shared with what `detach()` and `.data` give
    __torch_function__ = subclasses.no_torch_function

    @staticmethod
    def of(value: ShardedValue) -> "ShardedTensor":
        split, whole = value.split, value.whole
        shape, strides = (split.shape, split.strides) if whole is None else (whole.shape, whole.stride())
        tensor = subclasses.make_memoryless(
            ShardedTensor, shape, strides, value.dtype, value.device, _NO_ADDRESS
        )
        tensor.value = value
        return tensor

    @classmethod
    @hidden_from_dynamo
    def __torch_dispatch__(cls, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if operator in (aten.detach.default, aten.alias.default):
            return ShardedTensor.of(args[0].value)
        with plain_torch():
            if shortcut := SHORTCUTS.get(operator.overloadpacket):
                result = shortcut(operator, _values_in(args[0]), *args, **kwargs)
                if result is not NotImplemented:
                    return result
            return _run_on_wholes(operator, args, kwargs)

    def take_real_memory(self) -> None:
        subclasses.set_data(self, self.value.to_alias())

    def give_up_memory(self) -> None:
        """Undo `take_real_memory`, or an assignment to `.data`, once the values are sharded again."""
        with subclasses.without_dispatch():
            subclasses.set_data(self, ShardedTensor.of(self.value))

    def has_alias(self) -> bool:
        is_shared = sys.getrefcount(self.value) > 2  # this tensor's reference, and the argument
        return is_shared or (self.value.whole is not None and has_alias(self.value.whole))

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, tensor: torch.Tensor) -> None:
        subclasses.set_data(self, tensor)
        if self.value.publication is not None:
            self.value.publication.is_touched = True
        if isinstance(tensor, ShardedTensor):
            self.value = tensor.value
        else:
            whole, split = tensor.detach(), self.value.split
            if whole.shape != split.shape:
                split = owned_by(0, whole.shape, whole.stride())
            self.value = ShardedValue(None, self.value.name, split, whole)
            self.value.whole = whole
            self.value.to_write()

    @property
    def __cuda_array_interface__(self) -> Any:
        return self.value.to_alias().__cuda_array_interface__

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.clone()

    @hidden_from_dynamo
    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.value.to_read().__reduce_ex__(protocol)


_ADDRESSES = "data_ptr", "const_data_ptr", "untyped_storage", "storage", "numpy", "__dlpack__", "as_subclass"
for _name in (*_ADDRESSES, "share_memory_", "is_shared", "apply_", "map_", "map2_"):
    setattr(ShardedTensor, _name, _on_whole(_name, hands_out_memory=True))
for _name in ("__repr__", "__format__", "tolist"):
    setattr(ShardedTensor, _name, _on_whole(_name, hands_out_memory=False))


@patch("clipping of sharded gradients")
def foreach_operators(changes: Patch) -> None:
    subclasses.allow_foreach(changes, ShardedTensor)


def value_of(tensor: object) -> ShardedValue | None:
    """The value behind a `ShardedTensor` that still follows from the ranks' shares."""
    return tensor.value if type(tensor) is ShardedTensor and not tensor.value.is_overwritten() else None


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in an ordinary tensor, which the caller must not write."""
    return tensor.value.to_read() if type(tensor) is ShardedTensor else tensor


def copies_on_host(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Whole copies of any tensors. The sharded ones are fetched together."""
    fetched = iter(fetch_to_host([each.value for each in tensors if type(each) is ShardedTensor]))
    return [next(fetched) if type(t) is ShardedTensor else t.detach().to("cpu", copy=True) for t in tensors]


def _values_in(argument: Any) -> list[ShardedValue | None]:
    return list(map(value_of, argument if isinstance(argument, list | tuple) else [argument]))


def _run_on_wholes(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    written: list[tuple[ShardedTensor, torch.Tensor]] = []
    # A collective, or a library's own operator, may write an argument without declaring that.
    is_trusted = operator.namespace == "aten" and operator.overloadpacket not in _UNDECLARED_ALIASES

    def unwrapped(argument: Any, is_written: bool, is_aliased: bool) -> Any:
        def whole(tensor: torch.Tensor) -> torch.Tensor:
            if type(tensor) is not ShardedTensor:
                return tensor
            if is_written or operator.namespace == "c10d":
                written.append((tensor, tensor.value.to_write().detach()))
                return written[-1][1]
            return (
                tensor.value.to_read() if is_trusted and not is_aliased else tensor.value.to_alias().detach()
            )

        return map_tensors(whole, argument)

    declared = subclasses.arguments_of(operator)
    result = operator(
        *(unwrapped(argument, *use) for argument, (_, *use) in zip(args, declared, strict=False)),
        **{name: unwrapped(kwargs[name], *use) for name, *use in declared if name in kwargs},
    )
    for tensor, whole in written:
        if not whole.is_set_to(tensor.value.to_write()):  # as after `t_` or `resize_`
            tensor.data = whole
    wrappers = {id(whole): tensor for tensor, whole in written}
    return map_tensors(lambda tensor: wrappers.get(id(tensor), tensor), result) if wrappers else result
