"""In-place operations that act on each value alike, such as clipping. They are noted, and applied later.

A rank's published share must stay as it is, because a peer that has not made the edit may still read it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

Operand = float | torch.Tensor
"""A number, or a tensor with one value that no one else holds."""
SCALINGS = "mul", "div"
CLAMPS = "clamp_min", "clamp_max"


@dataclass(frozen=True, eq=False)
class Edits:
    """Tensors that were edited by one call share one object, and are then edited together."""

    steps: tuple[tuple[str, Operand], ...] = ()  # each has the name of an operation in torch
    starts_from_zero: bool = False  # the tensor was zeroed first, so its shares no longer matter

    def then(self, operation: str, operand: Operand) -> "Edits":
        return Edits((*self.steps, (operation, operand)), self.starts_from_zero)

    @cached_property
    def clamps(self) -> list[tuple[str, Operand]]:
        return [step for step in self.steps if step[0] in CLAMPS]

    @cached_property
    def factor(self) -> Operand:
        """What the scalings multiply a value by."""
        factor: Operand = 0.0 if self.starts_from_zero else 1.0
        for operation, operand in self.steps:
            if isinstance(operand, torch.Tensor):
                operand = operand.view(()).to(torch.promote_types(operand.dtype, torch.float32))
            if operation in SCALINGS:
                factor = factor * operand if operation == "mul" else factor / operand
        return factor

    def applied_to(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """The edited values. The tensors are left as they are, and are returned if there is no edit."""
        if self.starts_from_zero:
            tensors = list(map(torch.zeros_like, tensors))
        for operation, operand in self.steps:
            if isinstance(operand, torch.Tensor) and operand.dim():  # its dtype then counts in the arithmetic
                tensors = [getattr(torch, operation)(t, operand).to(t.dtype).view(t.shape) for t in tensors]
            else:
                overloads = getattr(torch.ops.aten, f"_foreach_{operation}")
                # Left to choose one, torch would print the operand for each that does not fit.
                overload = overloads.Tensor if isinstance(operand, torch.Tensor) else overloads.Scalar
                tensors = overload(tensors, operand)
        return tensors


UNEDITED, ZEROED = Edits(), Edits(starts_from_zero=True)
