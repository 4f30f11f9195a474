"""The loss that `model.weighted` returns. `reducer/weighting.py` does the arithmetic."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from numbers import Real
from typing import Any

import torch
from torch.overrides import get_default_nowrap_functions

from gradhooks._torch.autograd import is_accumulator, is_reentrant_checkpoint, without_subclasses
from gradhooks._torch.capture import hidden_from_dynamo, never_compiled
from gradhooks._torch.ddp import map_tensors, plain_torch
from gradhooks.errors import UnsupportedError
from gradhooks.hooks.reduce_hooks import find_wrapper_hook
from gradhooks.parallel.state import WrapperState
from gradhooks.reducer import weighting
from gradhooks.reducer.backward_end import accumulates_below, walk
from gradhooks.reducer.weighting import Count, Weighting
from gradhooks.replica.replica import Replica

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
    with plain_torch():
        leaves = _other_leaves(replica, loss)
    if not own.has_common_unit:
        _agree_on_unit(state, replica, count)
    if not loss.requires_grad:  # this rank has skipped its batch, and still takes part
        loss = loss.detach().requires_grad_()
    return _Weighted.apply(loss, replica, count, leaves).as_subclass(WeightedLoss)


def _checked(count: Any) -> Count:
    if isinstance(count, torch.Tensor) and count.numel() == 1 and not count.is_complex():
        if not count.is_cpu:
            return count.detach().to(torch.float64, copy=True).view(())
        count = count.item()
    if not isinstance(count, Real) or not 0 <= float(count) < math.inf:
        raise ValueError(f"weighted() takes one count of 0 or more, and was given {count!r}")
    return float(count)


def _other_leaves(replica: Replica, loss: torch.Tensor) -> list[torch.Tensor]:
    """Whatever else gets a gradient from this loss needs the same weights. Any step may bring in more."""
    own, reduced = replica.weighting(), set(map(id, replica.reducer.parameters))
    found = chain(_leaves([loss], partial(_recompute, own, reduced)), replica.ignored_parameters())
    leaves = [leaf for leaf in found if id(leaf) not in reduced and leaf.requires_grad]
    for parameter in (leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)):
        hook = find_wrapper_hook(parameter)
        own.is_alone &= hook is not None and hook.owner is replica
        if hook is None:  # DDP may reduce it, in a step in which only other ranks use it
            own.outside[parameter] = True
    return leaves


def _leaves(roots: Iterable[torch.Tensor], recompute: Callable[..., Any]) -> Iterator[torch.Tensor]:
    """A reentrant checkpoint hides its part of the graph until backward. It is made to call `recompute`."""
    node: Any
    for node in walk([root.grad_fn for root in roots if root.grad_fn]):
        if is_accumulator(node):
            yield node.variable
        elif is_reentrant_checkpoint(node):
            node.run_function = partial(recompute, node.run_function)


def _recompute(own: Weighting, reduced: set[int], function: Callable[..., Any], *args: Any) -> Any:
    result = function(*args)
    if own in weighting.running:
        parts = result if isinstance(result, tuple | list) else [result]
        outputs = [part for part in parts if isinstance(part, torch.Tensor)]
        inputs = set(map(id, args))  # the checkpoint passes their gradients on itself
        leaves = _leaves(outputs, partial(_recompute, own, reduced))
        own.cover([leaf for leaf in leaves if id(leaf) not in reduced and id(leaf) not in inputs])
    return result


def _agree_on_unit(state: WrapperState, replica: Replica, count: Count) -> None:
    synchronised = replica.sync_pending or state.require_backward_grad_sync
    if synchronised and state.group_reducer.join is None and not replica.comm.is_capturing():
        replica.comm.control.start_optional_round(
            [replica.number, "weighting"], partial(replica.weighting().agree_on_unit, count)
        )


def _value(loss: torch.Tensor, count: Count) -> torch.Tensor:
    if isinstance(count, torch.Tensor):
        return loss.masked_fill(count.to(loss.device) == 0, 0)
    return loss.clone() if count else torch.zeros_like(loss)


class _Weighted(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, loss: torch.Tensor, replica: Replica, count: Count, leaves: list[torch.Tensor]
    ) -> torch.Tensor:
        ctx.replica, ctx.count, ctx.leaves = replica, count, list(map(weakref.ref, leaves))
        return _value(loss, count)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, None, None, None]:
        grad, replica, count = grads[0], ctx.replica, ctx.count
        if replica.is_deleted or not accumulates_below(ctx):  # `autograd.grad` gets the loss's own gradient
            return grad, None, None, None
        own = replica.weighting()
        if own not in weighting.running:
            replica.begin_weighted(count)
        own.cover([leaf for reference in ctx.leaves if (leaf := reference()) is not None])
        scaled = (grad * own.add(count).to(grad.device)).to(grad.dtype)
        # With no gradient, most nodes compute nothing, so a NaN cannot reach another loss's part.
        return scaled if isinstance(count, torch.Tensor) or count else None, None, None, None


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
