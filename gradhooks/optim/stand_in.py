"""Take a parameter's memory away from it while its new values are being gathered.

The parameter's Python object trades contents with a stand-in that has no memory, until something needs the
values. So no read can be stale, whichever way it takes:

- A torch function waits for the gather, and gives the parameter its contents back.
- An operator that is called with no torch function, as by `torch.tensor(p)`, TorchScript or C++ code, waits
  and then runs on the real contents. Autograd leads from the stand-in to those, so no gradient is lost.
- C++ code that takes the parameter's address gets an error.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.nn import Parameter

from gradhooks._torch import subclasses
from gradhooks._torch.capture import hidden_from_dynamo
from gradhooks._torch.ddp import map_tensors, plain_torch
from gradhooks._torch.optim import swapped_out

_NO_ADDRESS = (
    "With optimizer.overlap, this parameter's new values are still being gathered, so a C++ extension cannot "
    "read its memory yet. Pass it `parameter.data`, which waits for them, or turn optimizer.overlap off."
)
waits: dict[int, Callable[[], None]] = {}
"""By a guarded parameter's id: what puts the caller's next work after its gather."""


every: "weakref.WeakSet[StandIns]" = weakref.WeakSet()


class StandIn(subclasses.Memoryless, Parameter):
    """The class of whichever of the two Python objects has the contents without memory."""

    parameter: torch.Tensor  # on the object that is not the script's
    __torch_function__ = subclasses.no_torch_function

    @classmethod
    @hidden_from_dynamo
    def __torch_dispatch__(cls, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with plain_torch():
            args, kwargs = map_tensors(_with_memory, (args, kwargs or {}))
            return operator(*args, **kwargs)

    def take_real_memory(self) -> None:
        with plain_torch():
            subclasses.set_data(self, _with_memory(self).detach())
        vars(swapped_out.get(id(self), self))["is_spent"] = True


def _with_memory(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, StandIn):
        return tensor
    parameter = tensor if id(tensor) in swapped_out else tensor.parameter
    if wait := waits.get(id(parameter)):
        wait()
    return swapped_out.get(id(parameter), parameter)


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        form = parameter.shape, parameter.stride(), parameter.dtype, parameter.device
        return subclasses.make_memoryless(StandIn, *form, _NO_ADDRESS)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> torch.Tensor:
        return grads[0]


class StandIns:
    """One for each parameter of an optimizer. They are kept from step to step."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[object, Any]] = {}  # by the parameter's id, with what it was made for
        every.add(self)

    def swap_in(self, parameter: torch.Tensor, kind: type, stream: Hashable) -> bool:
        """The parameter becomes a `kind`. False if torch refuses, as while autocast caches a cast of it."""
        form = parameter.shape, parameter.stride(), parameter.dtype, parameter.device, parameter.requires_grad
        made_for, twin = self._kept.get(id(parameter), (None, None))
        if made_for != (form, stream) or "is_spent" in vars(twin):
            with torch.enable_grad():
                twin = _Link.apply(parameter)
            twin.parameter = parameter
            self._kept[id(parameter)] = (form, stream), twin
        try:
            subclasses.swap_contents(parameter, twin)
        except RuntimeError:
            return False
        swapped_out[id(parameter)] = twin
        parameter.__class__, twin.__class__ = kind, Parameter
        return True

    def clear(self) -> None:
        """Each keeps its parameter's AccumulateGrad node alive, and that belongs to one stream."""
        self._kept = {}


def swap_back(parameter: torch.Tensor) -> None:
    """Give it its contents, if a stand-in has taken their place. The caller sets its class."""
    if (twin := swapped_out.pop(id(parameter), None)) is not None:
        subclasses.swap_contents(parameter, twin)
        twin.__class__ = StandIn
