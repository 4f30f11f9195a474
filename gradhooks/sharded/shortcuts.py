"""The operators that a `ShardedTensor` answers without its peers: norms, scaling, clamping and zeroing.

Each function gets the operator, the values behind its first argument, and the operator's own arguments. A
value is None for a tensor that is ordinary or overwritten. It returns NotImplemented if it does not apply.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from gradhooks.sharded.edits import CLAMPS, SCALINGS, UNEDITED, ZEROED, Edits, Operand
from gradhooks.sharded.norms import Norms
from gradhooks.sharded.value import ShardedValue, fetch_to_host

Values = Sequence[ShardedValue | None]
_MOST_EDITS = 16  # beyond this many, replaying them costs more than fetching the tensor
aten = torch.ops.aten


def _zero(operator: Any, values: Values, tensors: Any) -> Any:
    for tensor, value in zip(_listed(tensors), values, strict=True):
        if value is not None:
            value.edit(ZEROED, ZEROED)
        else:
            _whole(tensor).zero_()
    return _returned(tensors)


def _edit(operation: str, operator: Any, values: Values, tensors: Any, operand: Any, **options: Any) -> Any:
    """`operand` is one for all tensors, or a list with one for each."""
    listed = _listed(tensors)
    operands = operand if isinstance(operand, list | tuple) else [operand]
    if options or not any(values) or not all(_is_simple(operation, each) for each in operands):
        return NotImplemented
    if len(operands) == 1:
        _note(operation, values, listed, operands[0])
    else:
        for value, tensor, each in zip(values, listed, operands, strict=True):
            _note(operation, [value], [tensor], each)
    return _returned(tensors)


def _clamp(operator: Any, values: Values, tensor: torch.Tensor, min: Any = None, max: Any = None) -> Any:
    bounds = [(name, bound) for name, bound in zip(CLAMPS, (min, max), strict=True) if bound is not None]
    if not any(values) or not bounds or not all(_is_simple(*each) for each in bounds):
        return NotImplemented
    for operation, bound in bounds:
        _note(operation, values, [tensor], bound)
    return tensor


def _is_simple(operation: str, operand: Any) -> bool:
    if type(operand) is torch.Tensor:
        is_number = operand.numel() == 1 and operand.dim() <= 1 and operand.is_floating_point()
        return is_number and operation in SCALINGS
    return isinstance(operand, int | float) and (operation != "div" or operand != 0)


def _note(operation: str, values: Values, tensors: Sequence[torch.Tensor], operand: Operand) -> None:
    """Note the edit where that is possible, and make it at once on the other tensors."""
    latest = UNEDITED.then(operation, operand.clone() if isinstance(operand, torch.Tensor) else operand)
    extended: dict[Edits, Edits] = {}
    for value, tensor in zip(values, tensors, strict=True):
        if value is None or len(value.edits.steps) >= _MOST_EDITS:
            getattr(_whole(tensor), f"{operation}_")(operand)
            continue
        if value.edits not in extended:
            extended[value.edits] = value.edits.then(*latest.steps[0])
        value.edit(extended[value.edits], latest)


def _known_norms(values: Values, order: float, dtype: torch.dtype | None) -> list[torch.Tensor | None]:
    """Each tensor's norm, or None where the values have to be read for it."""
    norms: list[torch.Tensor | None] = [None] * len(values)
    groups: dict[tuple[Norms, Edits], list[tuple[int, ShardedValue]]] = defaultdict(list)
    for place, value in enumerate(values):
        if value is not None and value.norms is not None:
            groups[value.norms, value.edits].append((place, value))
    for (table, edits), members in groups.items():
        if table.knows(order, edits):
            known = table.of(order, edits).to((dtype or members[0][1].dtype).to_real())
            each = known.unbind() if len(members) > 1 else known
            for place, value in members:
                norms[place] = each[value.index]
    return norms


def _foreach_norm(operator: Any, values: Values, tensors: Any, ord: float = 2, dtype: Any = None) -> Any:
    if operator is not aten._foreach_norm.Scalar:
        return NotImplemented
    norms = _known_norms(values, ord, dtype)
    if places := [place for place, norm in enumerate(norms) if norm is None]:
        rest = operator([_readable(tensors[place]) for place in places], ord, dtype)
        for place, norm in zip(places, rest, strict=True):
            norms[place] = norm
    return norms


def _vector_norm(
    operator: Any,
    values: Values,
    tensor: Any,
    ord: float = 2,
    dim: Any = None,
    keepdim: bool = False,
    **rest: Any,
) -> Any:
    is_of_all = not dim or len(dim) == tensor.dim()
    if operator is not aten.linalg_vector_norm.default or keepdim or not is_of_all:
        return NotImplemented
    [norm] = _known_norms(values, ord, rest.get("dtype"))
    return NotImplemented if norm is None else norm


def _unscale(operator: Any, values: Values, tensors: Any, found_inf: Any, inverse_scale: Any) -> Any:
    """GradScaler's check for overflow, after which it divides the gradients by its scale."""
    largest = _known_norms(values, math.inf, None)
    if known := [place for place, norm in enumerate(largest) if norm is not None]:
        norms: Any = [largest[place] for place in known]
        found_inf.masked_fill_(~torch.stack(norms).isfinite().all(), 1)
        is_narrow = tensors[0].element_size() < 4  # the scale must not be rounded to 16 bits
        factor = inverse_scale.view((1,) if is_narrow else ())
        _note("mul", [values[place] for place in known], [tensors[place] for place in known], factor)
    if rest := [_whole(tensor) for tensor, norm in zip(tensors, largest, strict=True) if norm is None]:
        operator(rest, found_inf, inverse_scale)
    return None


def _copy_to_host(operator: Any, values: Values, tensor: Any, **options: Any) -> Any:
    """`.cpu()` needs no room for the whole tensor on the device."""
    if values[0] is None or options.get("device") != torch.device("cpu") or tensor.is_cpu:
        return NotImplemented
    return operator(fetch_to_host([values[0]])[0], **options)


def _same_form(operator: Any, values: Values, tensor: Any, *args: Any, **options: Any) -> Any:
    """`zeros_like` and its kin read no value."""
    if values[0] is None or "out" in options:
        return NotImplemented
    outline = values[0].split.empty(tensor.dtype, "meta")
    return operator(outline, *args, **options | {"device": options.get("device") or tensor.device})


def _listed(tensors: Any) -> Sequence[torch.Tensor]:
    return tensors if isinstance(tensors, list | tuple) else [tensors]


def _returned(tensors: Any) -> Any:
    """What an in-place operator returns: its tensor, or nothing if it was given a list."""
    return None if isinstance(tensors, list | tuple) else tensors


def _whole(tensor: Any) -> torch.Tensor:
    value = getattr(tensor, "value", None)
    return value.to_write() if isinstance(value, ShardedValue) else tensor


def _readable(tensor: Any) -> torch.Tensor:
    value = getattr(tensor, "value", None)
    return value.to_read() if isinstance(value, ShardedValue) else tensor


SHORTCUTS: dict[object, Callable[..., Any]] = {
    aten.zero_: _zero,
    aten._foreach_zero_: _zero,
    aten.clamp_: _clamp,
    aten.linalg_vector_norm: _vector_norm,
    aten._foreach_norm: _foreach_norm,
    aten._amp_foreach_non_finite_check_and_unscale_: _unscale,
    aten._to_copy: _copy_to_host,
    **{getattr(aten, f"{name}_"): partial(_edit, name) for name in (*SCALINGS, *CLAMPS)},
    **{getattr(aten, f"_foreach_{name}_"): partial(_edit, name) for name in (*SCALINGS, *CLAMPS)},
    **{
        getattr(aten, f"{name}_like"): _same_form
        for name in ("empty", "zeros", "ones", "full", "rand", "randn")
    },
    **{getattr(aten, f"new_{name}"): _same_form for name in ("empty", "zeros", "ones", "full")},
}
