"""The hooks that run once a parameter's gradient has been accumulated: the user's first, then ours."""

from collections.abc import Callable
from typing import ClassVar, Protocol

import torch

from gradhooks._torch.autograd import post_accumulate_hooks, reattach_post_accumulate_hooks, version
from gradhooks.errors import HookError
from gradhooks.handle import Handle

_MARK = "gradhooks_wrapper_hook"
_SAW_A_PART = (
    "it changed only a part of the gradient, which a reentrant checkpoint delivered after the rest had left. "
    "Repeat the step, which will wait for the whole, or pass use_reentrant=False."
)


class Owner(Protocol):
    """The wrapper that reduces a parameter, as others find it through the parameter's hook."""

    def hook_failed(self, message: str) -> None:
        """A user's hook raised, so this step fails on every rank."""

    def optimizer_stepped(self, optimizer: torch.optim.Optimizer) -> None: ...

    def release(self, parameter: torch.Tensor) -> None:
        """Another wrapper reduces this parameter from now on."""

    @property
    def is_trained(self) -> bool:
        """Whether it has run a training forward."""


class WrapperHook:
    """Marks the one hook that hands a parameter's gradient to a wrapper. A new one replaces any other."""

    __slots__ = ("handle", "has_left", "name", "owner")
    owner: Owner
    made: ClassVar[int] = 0  # in this process, so that a cached owner can be known to be out of date

    def __init__(
        self,
        hook: Callable[[torch.Tensor], None],
        name: str,
        parameter: torch.Tensor,
        owner: Owner,
        has_left: Callable[[], bool],
    ) -> None:
        """`has_left` says whether a part of the running backward's gradient is in its bucket already."""
        if earlier := find_wrapper_hook(parameter):
            earlier.handle.remove()
            earlier.owner.release(parameter)
        WrapperHook.made += 1
        setattr(hook, _MARK, self)
        self.name, self.owner, self.has_left = name, owner, has_left
        self.handle: Handle = _register(parameter, hook)


def register_reduce_hook(parameter: torch.Tensor, fn: Callable[[torch.Tensor], object]) -> Handle:
    """Call `fn(parameter)` after its gradient is accumulated, and before that enters its bucket.

    Hooks run in the order of registration, before or after wrapping. What they leave in `parameter.grad` is
    what gets reduced. If one raises, the step fails on every rank.
    """
    if not isinstance(parameter, torch.Tensor) or not parameter.is_leaf or not parameter.requires_grad:
        raise HookError(
            "a reduce hook needs a leaf tensor that requires a gradient, such as a trainable parameter. "
            "For an intermediate tensor, use register_grad_hook."
        )
    if not callable(fn):
        raise HookError(f"a reduce hook must be callable, and {fn!r} is not")

    def run(parameter: torch.Tensor) -> None:
        if parameter.grad is None:
            return
        ours, grad = find_wrapper_hook(parameter), parameter.grad
        is_extra_part, before = ours is not None and ours.has_left(), version(grad)
        try:
            fn(parameter)
            if is_extra_part and (parameter.grad is not grad or version(grad) != before):
                raise RuntimeError(_SAW_A_PART)
        except Exception as error:
            name = repr(ours.name) if ours else f"of shape {tuple(parameter.shape)}"
            hook = getattr(fn, "__qualname__", repr(fn))
            message = f"the reduce hook {hook} on the parameter {name} raised {type(error).__name__}: {error}"
            if ours:
                ours.owner.hook_failed(message)
            raise HookError(message) from error

    return _register(parameter, run)


def find_wrapper_hook(parameter: torch.Tensor) -> WrapperHook | None:
    marks = (getattr(hook, _MARK, None) for hook in post_accumulate_hooks(parameter).values())
    return next((mark for mark in marks if isinstance(mark, WrapperHook)), None)


def run_last(parameter: torch.Tensor) -> bool:
    """Move our hook behind the others, which expect to see `.grad`. False if it was there already."""
    hooks = post_accumulate_hooks(parameter)
    ahead = [key for key in list(hooks)[:-1] if isinstance(getattr(hooks[key], _MARK, None), WrapperHook)]
    for key in ahead:
        hooks[key] = hooks.pop(key)
    return bool(ahead)


def _register(parameter: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> Handle:
    trainable = parameter.requires_grad  # torch hooks no frozen tensor, and a wrapper may have a slot for one
    handle = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(trainable)
    reattach_post_accumulate_hooks(parameter)
    run_last(parameter)
    return Handle(handle.remove)
