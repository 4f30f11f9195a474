"""The hooks that run once a parameter's gradient has been accumulated: the user's first, then ours."""

from collections.abc import Callable
from typing import Protocol

import torch

from gradhooks._torch.autograd import post_accumulate_hooks
from gradhooks.bucket import Bucket, Slot
from gradhooks.errors import HookError
from gradhooks.handle import Handle
from gradhooks.transport.lane import Stamp

NEVER = 1 << 29
"""A count of awaited arrivals that holds a gradient back until backward ends."""


class Owner(Protocol):
    """What a `ReduceHook` reports to."""

    clock: Callable[[], Stamp] | None
    """Set while a synchronised backward is under way."""
    stale: bool
    """The model has changed, and its buckets wait for the ranks to agree on new ones."""

    def begin(self) -> bool:
        """Join the running backward. False if it is not to be synchronised."""

    def bucket_filled(self, bucket: Bucket, last: Slot) -> None: ...

    def hook_failed(self, message: str) -> None: ...

    def optimizer_stepped(self, optimizer: object) -> None: ...

    def cede(self, parameter: torch.Tensor) -> None:
        """A newer wrapper reduces this parameter from now on."""


class ReduceHook(Slot):
    """Counts a parameter's gradient into its bucket, and reports the bucket when it is full."""

    __slots__ = ("at", "expected", "handle", "owner", "unpredictable", "waiting")

    def __init__(self, name: str, parameter: torch.Tensor, owner: Owner) -> None:
        super().__init__(name, parameter)
        self.owner = owner
        # Recomputation can deliver a gradient in several parts. The last pass says how many to wait for.
        self.expected = self.waiting = 1
        self.at: Stamp = None
        self.unpredictable = False  # it has arrived after the engine said that it would not
        self.handle = _register(parameter, self)

    def __call__(self, parameter: torch.Tensor) -> None:
        owner = self.owner
        if owner.clock is None and not owner.begin():
            return
        self.at = owner.clock()  # type: ignore[misc]
        self.waiting -= 1
        if not self.waiting:
            batch = self.batch
            batch.pending -= 1
            if not batch.pending:
                bucket = self.bucket
                bucket.fill(batch)
                bucket.pending -= 1
                if not bucket.pending:
                    owner.bucket_filled(bucket, self)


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
        try:
            fn(parameter)
        except Exception as error:
            ours = find_reduce_hook(parameter)
            name = repr(ours.name) if ours else f"of shape {tuple(parameter.shape)}"
            hook = getattr(fn, "__qualname__", repr(fn))
            message = f"the reduce hook {hook} on the parameter {name} raised {type(error).__name__}: {error}"
            if ours:
                ours.owner.hook_failed(message)
            raise HookError(message) from error

    return _register(parameter, run)


def find_reduce_hook(parameter: torch.Tensor) -> ReduceHook | None:
    return next(
        (hook for hook in post_accumulate_hooks(parameter).values() if isinstance(hook, ReduceHook)), None
    )


def run_last(parameter: torch.Tensor) -> None:
    """Move our hook behind the others. It takes `.grad` away, and they expect to see it."""
    hooks = post_accumulate_hooks(parameter)
    for key in [key for key, hook in hooks.items() if isinstance(hook, ReduceHook)]:
        hooks[key] = hooks.pop(key)


def _register(parameter: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> Handle:
    handle = parameter.register_post_accumulate_grad_hook(hook)
    run_last(parameter)
    return Handle(handle.remove)
