"""Whether torch is recording a graph, and ways to keep our own code out of one."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from gradhooks._torch.names import needs, private

F = TypeVar("F", bound=Callable[..., Any])

_disable_dynamo = private("torch:_disable_dynamo", torch.compiler.disable)
_is_fx_tracing = private("torch.fx._symbolic_trace:is_fx_symbolic_tracing")

_STRATEGIES = [
    f"torch._C:_dynamo.eval_frame.{name}"
    for name in ("_FrameAction", "_FrameExecStrategy", "set_code_exec_strategy")
]
# Before torch 2.13, Dynamo may take is_exporting() to be true under a plain torch.compile too.
_READS_FLAG = torch.__version__ < "2.13"


def recorder() -> str | None:
    """The name of the tool that is recording a graph which will later run without Python's hooks."""
    if torch.compiler._is_exporting_flag if _READS_FLAG else torch.compiler.is_exporting():
        return "torch.export"
    if torch.compiler.is_dynamo_compiling():
        return None
    if torch.jit.is_tracing():
        return "torch.jit.trace"
    return "torch.fx.symbolic_trace" if _is_fx_tracing() else None


def never_compiled(function: F) -> F:
    """`torch.compiler.disable`, which imports Dynamo at the first call and not before."""
    return cast(F, _disable_dynamo(function))


def compiles_callees_only(function: F) -> F:
    """Like `never_compiled`, but Dynamo may still compile what `function` calls."""
    return cast(F, _disable_dynamo(function, recursive=False))


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that was given to `torch.compile`, or `module` itself."""
    return dict(module.named_children()).get("_orig_mod", module)


@needs(*_STRATEGIES, otherwise=never_compiled)
def hidden_from_dynamo(function: F) -> F:
    """Like `never_compiled`, at no cost for each call. For hooks, since backward may run in compiled code."""
    return _skip_frames(function, callees="SKIP")


@needs(*_STRATEGIES, otherwise=compiles_callees_only)
def skipped_by_dynamo(function: F) -> F:
    """Like `compiles_callees_only`, at no cost for each call."""
    return _skip_frames(function, callees="DEFAULT")


def _skip_frames(function: F, callees: str) -> F:
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, getattr(frames._FrameAction, callees))
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function
