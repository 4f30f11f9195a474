"""Tensor subclasses that have no memory of their own, so that no use of one can read a wrong value."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch

from gradhooks._torch.names import find, needs, private
from gradhooks._torch.patches import Patch, patch

_Tensor = TypeVar("_Tensor", bound=torch.Tensor)
_make_wrapper = private("torch:Tensor._make_wrapper_subclass")
no_torch_function = private("torch._C:_disabled_torch_function_impl")
without_dispatch = private("torch._C:_DisableTorchDispatch")
swap_contents = private("torch._C:_swap_tensor_impl")
"""Exchange everything between two tensors but their Python objects. It raises if C++ has a weak reference."""
set_data: Callable[[torch.Tensor, torch.Tensor], None] = torch.Tensor.data.__set__  # type: ignore[attr-defined]


class Memoryless(torch.Tensor):
    """Every operator reaches a subclass's `__torch_dispatch__`. Code that takes its address gets an error."""

    def take_real_memory(self) -> None:
        """Another tensor is about to share this one's memory, by `other.data = self`."""
        raise NotImplementedError

    def has_alias(self) -> bool:
        """Whether a write to this tensor would show in another."""
        return True


def make_memoryless(
    kind: type[_Tensor],
    shape: Sequence[int],
    strides: Sequence[int] | None,
    dtype: torch.dtype,
    device: torch.device | str,
    message: str,
) -> _Tensor:
    """`message` is that of the error which C++ code gets if it takes the tensor's address."""
    tensor = _make_wrapper(kind, shape, strides, dtype=dtype, device=device)
    _forbid_address(tensor, message)
    return tensor


_set_address_error = find("torch._C:_set_storage_data_ptr_access_error_msg")


@needs("torch._C:_set_throw_on_mutable_data_ptr", "torch._C:_storage_address")
def _forbid_address(tensor: torch.Tensor, message: str) -> None:
    """Only a build of torch with CUDA can be given a message. Any other uses its own."""
    if _set_address_error is None:
        torch._C._set_throw_on_mutable_data_ptr(tensor)
    else:
        _set_address_error(torch._C._storage_address(tensor), message)  # type: ignore[attr-defined]


@patch("assignments to .data")
@needs("torch:_has_compatible_shallow_copy_type", "torch._C:DisableTorchFunction")
def assignments_to_data(changes: Patch) -> None:
    """Assigning to `.data` is the one use of a tensor that neither of a subclass's hooks sees.

    It does ask an operator whether the two tensors are compatible. The kernel that is registered here runs
    only where one of them is a subclass. Whatever keeps a `Memoryless` tensor must hold this patch.
    """

    def are_compatible(tensor: torch.Tensor, new_data: torch.Tensor) -> bool:
        if isinstance(new_data, Memoryless):
            new_data.take_real_memory()
        with without_dispatch(), torch._C.DisableTorchFunction():
            return torch._has_compatible_shallow_copy_type(tensor, new_data)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_has_compatible_shallow_copy_type", are_compatible, "PythonTLSSnapshot")
    changes.on_removal(library._destroy)


@needs("torch.utils._foreach_utils:_foreach_supported_types", otherwise=lambda changes, kind: None)
def allow_foreach(changes: Patch, kind: type[torch.Tensor]) -> None:
    """Have `clip_grad_norm_` and its kin pass a list of these to one operator, as they do with DTensors."""
    from torch.utils._foreach_utils import _foreach_supported_types

    _foreach_supported_types.append(kind)
    changes.on_removal(lambda: _foreach_supported_types.remove(kind))


@cache
@needs("torch.ops:aten.add.Tensor._schema")
def arguments_of(operator: Any) -> list[tuple[str, bool, bool]]:
    """For each argument: its name, whether it is written, and whether the result may share its memory."""
    found = ((each.name, each.alias_info) for each in operator._schema.arguments)
    return [
        (name, bool(alias and alias.is_write), bool(alias and not alias.is_write)) for name, alias in found
    ]
