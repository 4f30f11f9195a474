"""The loss that `model.weighted` returns. `reducer/weighting.py` does the arithmetic."""

import math
from functools import partial
from itertools import chain
from numbers import Real
from typing import Any

import torch
from torch.overrides import get_default_nowrap_functions

from gradhooks._torch.autograd import is_accumulator, without_subclasses
from gradhooks._torch.capture import hidden_from_dynamo, never_compiled
from gradhooks._torch.ddp import map_tensors
from gradhooks.errors import UnsupportedError
from gradhooks.hooks.reduce_hooks import find_wrapper_hook
from gradhooks.parallel.state import WrapperState
from gradhooks.reducer import weighting
from gradhooks.reducer.backward_end import accumulates_below, walk
from gradhooks.reducer.replica import Replica
from gradhooks.reducer.weighting import Count

_BACKWARDS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


@never_compiled
def weighted(state: WrapperState, loss: torch.Tensor, count: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        raise ValueError("weighted() takes a loss of one value: the mean over this rank's `count` items")
    if isinstance(loss, WeightedLoss):
        raise ValueError("this loss is weighted already")
    count = _checked(count)
    if not torch.is_grad_enabled():
        return _value(loss, count)
    replica = state.replica()
    own = replica.weighting()
    if isinstance(count, torch.Tensor):
        count = count.to(own.device)
    if not own.has_common_unit:
        _prepare(state, replica, loss, count)
    if not loss.requires_grad:  # this rank has skipped its batch, and still takes part
        loss = loss.detach().requires_grad_()
    return _Weighted.apply(loss, replica, count).as_subclass(WeightedLoss)


def _checked(count: Any) -> Count:
    if isinstance(count, torch.Tensor) and count.numel() == 1 and not count.is_complex():
        if not count.is_cpu:
            return count.detach().to(torch.float64, copy=True).view(())
        count = count.item()
    if not isinstance(count, Real) or not 0 <= float(count) < math.inf:
        raise ValueError(f"weighted() takes one count of 0 or more, and was given {count!r}")
    return float(count)


def _prepare(state: WrapperState, replica: Replica, loss: torch.Tensor, count: Count) -> None:
    """In the first step only, since it walks the graph."""
    own = replica.weighting()
    nodes: Any = walk([loss.grad_fn] if loss.grad_fn else [])
    for leaf in chain((node.variable for node in nodes if is_accumulator(node)), replica.all_parameters()):
        if hook := find_wrapper_hook(leaf):
            own.is_alone &= hook.owner is replica
        elif isinstance(leaf, torch.nn.Parameter) and leaf.requires_grad:
            own.outside[leaf], own.is_alone = True, False
    synchronised = replica.sync_pending or state.require_backward_grad_sync
    if synchronised and state.group_reducer.join is None and not replica.comm.is_capturing():
        replica.comm.control.offer([replica.number, "weighting"], partial(own.agree_on_unit, count))


def _value(loss: torch.Tensor, count: Count) -> torch.Tensor:
    if isinstance(count, torch.Tensor):
        return loss.masked_fill(count.to(loss.device) == 0, 0)
    return loss.clone() if count else torch.zeros_like(loss)


class _Weighted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, replica: Replica, count: Count) -> torch.Tensor:
        ctx.replica, ctx.count = replica, count
        return _value(loss, count)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, None, None]:
        grad, replica, count = grads[0], ctx.replica, ctx.count
        if replica.deleted or not accumulates_below(ctx):  # `autograd.grad` gets the loss's own gradient
            return grad, None, None
        own = replica.weighting()
        if own not in weighting.running:
            replica.begin_weighted(count)
        scaled = (grad * own.add(count).to(grad.device)).to(grad.dtype)
        # With no gradient, most nodes compute nothing, so a NaN cannot reach another loss's part.
        return scaled if isinstance(count, torch.Tensor) or count else None, None, None


class WeightedLoss(weighting.WeightedTensor):
    """It refuses to be joined with an unweighted term, whose gradient would come out at the wrong size."""

    @classmethod
    @never_compiled
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_subclasses():
            if function in _BACKWARDS:
                roots = map_tensors(_unwrapped, args[0])
            else:
                if torch.is_grad_enabled():
                    map_tensors(_unwrapped, (args, kwargs))
                result = function(*args, **kwargs)
                return result if function in get_default_nowrap_functions() else map_tensors(_wrapped, result)
        return function(roots, *args[1:], **kwargs)

    def __format__(self, spec: str) -> str:
        return format(self.detach(), spec)


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, WeightedLoss):
        return tensor.as_subclass(torch.Tensor)
    if tensor.requires_grad:
        raise UnsupportedError(
            "a weighted loss cannot be combined with a term that is not weighted. Put the term inside: "
            "model.weighted(loss + term, count)."
        )
    return tensor


def _wrapped(tensor: torch.Tensor) -> torch.Tensor:
    return (
        tensor.as_subclass(WeightedLoss) if tensor.requires_grad and type(tensor) is torch.Tensor else tensor
    )
