"""`reduce_dtype`: float32 gradients for 16-bit parameters, through torch's own `grad_dtype`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gradhooks._torch import dtensor
from gradhooks._torch.autograd import foreach_mul

_widened = WeakIdKeyDictionary()  # the parameters whose `grad_dtype` we have set


def is_16_bit(dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16)


def set_gradient_dtypes(parameters: Iterable[torch.Tensor], widen: bool) -> None:
    """Give the 16-bit ones float32 gradients, or undo that."""
    for parameter in parameters if widen or len(_widened) else ():
        if widen and is_16_bit(parameter.dtype):
            _widened[parameter] = True
            _widen(parameter)
        elif _widened.pop(parameter, False):
            _retype(parameter, parameter.dtype)


def _widen(parameter: torch.Tensor) -> None:
    _retype(parameter, torch.float32)
    parameter.grad_dtype = torch.float32


def _retype(parameter: torch.Tensor, dtype: torch.dtype) -> None:
    """It leaves `grad_dtype` None, since torch cannot make that follow the parameter's dtype again."""
    parameter.grad_dtype = None
    if parameter.grad is not None and parameter.grad.dtype != dtype:
        parameter.grad = parameter.grad.to(dtype)


class NarrowGradients:
    """Inside, each `.grad` has its parameter's dtype, as an optimizer that keeps no master expects."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = [p for p in parameters if p in _widened] if len(_widened) else []
        self._wide: list[tuple[torch.Tensor, torch.Tensor | None]] = []

    def __enter__(self) -> "NarrowGradients":
        self._wide = [(p, p.grad) for p in self._parameters]
        for parameter, _ in self._wide:
            _retype(parameter, parameter.dtype)
        return self

    def __exit__(self, *exception: object) -> None:
        for parameter, grad in self._wide:
            if grad is not None and parameter.grad is not None:
                parameter.grad = grad
            _widen(parameter)

    def around(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The optimizer's closure runs backward, and so needs them wide."""

        def run() -> Any:
            self.__exit__()
            try:
                return closure()
            finally:
                self.__enter__()

        return run if self._parameters else closure


@torch.no_grad()
def scale_all(tensors: Iterable[torch.Tensor], factor: torch.Tensor) -> None:
    """Multiply in place by one number, which may be on a device, and is not rounded to 16 bits first."""
    kinds: dict[tuple[torch.dtype, torch.device, bool], list[torch.Tensor]] = {}
    for tensor in map(dtensor.local, tensors):
        kinds.setdefault((tensor.dtype, tensor.device, tensor.is_sparse), []).append(tensor)
    for (dtype, device, sparse), group in kinds.items():
        own = factor.to(device, torch.promote_types(dtype, torch.float32))
        if not sparse and not is_16_bit(dtype):
            foreach_mul(group, own)
            continue
        for tensor in group:
            # A factor with a dimension keeps its dtype in the product.
            tensor.mul_(own) if sparse else torch.atleast_1d(tensor).mul_(own.view(1))
