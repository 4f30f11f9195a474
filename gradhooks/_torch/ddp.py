"""The private names through which Dynamo and `Join` deal with DistributedDataParallel."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from gradhooks._torch.names import lacking, needs, private

_ACTIVE = "torch.nn.parallel:DistributedDataParallel._active_ddp_module"
_to_kwargs = private("torch.distributed.utils:_to_kwargs")
_tree_map_only = private("torch.utils._pytree:tree_map_only")


@needs(_ACTIVE)
def active_ddp() -> Any:
    return DistributedDataParallel._active_ddp_module


@needs(_ACTIVE)
def set_active_ddp(module: Any) -> Any:
    """While one is set, Dynamo cuts graphs every `module.bucket_bytes_cap` bytes. Returns the last one."""
    previous, DistributedDataParallel._active_ddp_module = DistributedDataParallel._active_ddp_module, module
    return previous


def compiled_autograd_is_on() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    try:
        return module is not None and (module.compiled_autograd_enabled or module.in_compiled_autograd_region)
    except AttributeError as error:  # to look sooner would import Dynamo
        raise lacking(f"torch._dynamo.compiled_autograd:{error.name}") from None


def inputs_to_device(args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> tuple[Any, Any]:
    moved_args, moved_kwargs = _to_kwargs(args, kwargs, device, True)
    return (moved_args[0], moved_kwargs[0]) if moved_args else (args, kwargs)


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    return _tree_map_only(torch.Tensor, function, value)


def ignored_names(module: torch.nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


@needs(
    "torch.distributed.algorithms.join:_JoinConfig.enable",
    "torch.distributed.algorithms.join:_JoinConfig.throw_on_early_termination",
)
def join_settings(joinable: Any) -> tuple[bool, bool]:
    """Whether the last `Join` around `joinable` was enabled, and whether it throws on early termination."""
    return joinable._join_config.enable, joinable._join_config.throw_on_early_termination


class plain_torch:
    """Hide gradhooks' own tensor operations from autograd and from the user's torch function modes."""

    __slots__ = ("_functions", "_grad")

    @needs("torch._C:DisableTorchFunction", "torch._C:_set_grad_enabled")
    def __enter__(self) -> None:
        self._functions = torch._C.DisableTorchFunction()
        self._functions.__enter__()
        self._grad = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *exception: Any) -> None:
        torch._C._set_grad_enabled(self._grad)
        self._functions.__exit__(*exception)


def is_ignored(name: str, ignored: set[str]) -> bool:
    """DDP also takes ".weight" for a top-level name. torch.compile's prefix may be in the list or not."""
    return bool(ignored) and not ignored.isdisjoint((name, f".{name}", name.replace("_orig_mod.", "")))


@needs("torch.autograd:_unsafe_preserve_version_counter")
def preserving_versions(tensors: list[torch.Tensor]) -> Any:
    """A block in which these may be written without making a graph that saved them raise."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))


def take_over_optimizers_in_backward(parameters: Callable[[], Iterable[torch.Tensor]]) -> list[torch.Tensor]:
    """Those that `_apply_optimizer_in_backward` has just been given, with its hooks taken off them."""
    module = sys.modules.get("torch.distributed.optim.apply_optimizer_in_backward")
    handles: Any = module.param_to_optim_hook_handle_map if module else ()
    taken = [parameter for parameter in parameters() if parameter in handles] if len(handles) else []
    for parameter in taken:
        for handle in handles.pop(parameter):
            handle.remove()
    return taken


def step_in_backward(parameter: Any) -> None:
    for optimizer in parameter._in_backward_optimizers if parameter.grad is not None else ():
        optimizer.step()
    parameter.grad = None
