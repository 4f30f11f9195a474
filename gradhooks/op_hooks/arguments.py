"""Which torch calls are ops, and which parameters they take."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from gradhooks._torch.op_nodes import base_of

_VIEW_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag"})

# These read or set what a tensor is, and never its values.
_NOT_OPS = frozenset(
    """
    __set__ __delete__ __len__ __hash__ __dir__ size dim ndimension dim_order numel nelement stride
    storage storage_offset storage_type untyped_storage data_ptr const_data_ptr element_size get_device
    has_names result_type dense_dim sparse_dim is_contiguous is_floating_point is_complex is_conj is_neg
    is_signed is_inference is_pinned is_shared is_same_size is_set_to is_coalesced is_distributed _is_view
    _is_zerotensor _has_compatible_shallow_copy_type requires_grad_ retain_grad register_hook record_stream
    register_post_accumulate_grad_hook backward grad empty_like zeros_like ones_like full_like rand_like
    randn_like randint_like new new_empty new_empty_strided new_zeros new_ones new_full new_tensor
    """.split()  # noqa: SIM905
)


def op_name(func: Callable[..., Any]) -> str | None:
    """The op's name, or None if the call only touches metadata."""
    name = getattr(func, "__name__", "op")
    if name == "__get__":
        name = getattr(getattr(func, "__self__", None), "__name__", "")
        return name if name in _VIEW_PROPERTIES else None
    return None if name in _NOT_OPS else name


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among `values`, and inside their lists, tuples and dicts."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
        elif isinstance(value, dict):
            found += tensors_in(value.values())
    return found


def parameters_among(tensors: list[Tensor]) -> list[Parameter]:
    """Each parameter once. A view such as `weight.T` stands for its parameter, whose memory the op reads."""
    found = {}
    for tensor in tensors:
        owner = tensor if isinstance(tensor, Parameter) else base_of(tensor)
        if isinstance(owner, Parameter):
            found[id(owner)] = owner
    return list(found.values())
