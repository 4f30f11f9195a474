"""Data-parallel PyTorch training through per-parameter reduce hooks.

Names load on first use, so that the command line starts without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradhooks._torch.on_import import after_torch_is_imported

if TYPE_CHECKING:
    from gradhooks import data as data
    from gradhooks import elastic as elastic
    from gradhooks import fx as fx
    from gradhooks.comm.startup import init as init
    from gradhooks.config import Config as Config
    from gradhooks.errors import BackwardError as BackwardError
    from gradhooks.errors import ConfigError as ConfigError
    from gradhooks.errors import DriftError as DriftError
    from gradhooks.errors import GradhooksError as GradhooksError
    from gradhooks.errors import HookError as HookError
    from gradhooks.errors import MismatchError as MismatchError
    from gradhooks.errors import NonFiniteError as NonFiniteError
    from gradhooks.errors import RankLostError as RankLostError
    from gradhooks.errors import StallError as StallError
    from gradhooks.errors import UnevenInputsError as UnevenInputsError
    from gradhooks.errors import UnsupportedError as UnsupportedError
    from gradhooks.handle import Handle as Handle
    from gradhooks.hooks.grad_hooks import register_grad_hook as register_grad_hook
    from gradhooks.hooks.reduce_hooks import register_reduce_hook as register_reduce_hook
    from gradhooks.observe.loggers import stats as stats
    from gradhooks.observe.watch import watch as watch
    from gradhooks.op_hooks import ParamOpHook as ParamOpHook
    from gradhooks.op_hooks import use_hooks as use_hooks
    from gradhooks.parallel import DataParallel as DataParallel
    from gradhooks.plan import Plan as Plan
    from gradhooks.tracing import Tracer as Tracer
    from gradhooks.tracing import add_tracer as add_tracer
    from gradhooks.tracing import trace as trace

__version__ = "0.1.0"

_NAMES = {
    "config": ["Config"],
    "errors": [
        "BackwardError",
        "ConfigError",
        "DriftError",
        "GradhooksError",
        "HookError",
        "MismatchError",
        "NonFiniteError",
        "RankLostError",
        "StallError",
        "UnevenInputsError",
        "UnsupportedError",
    ],
    "hooks.grad_hooks": ["register_grad_hook"],
    "handle": ["Handle"],
    "observe.loggers": ["stats"],
    "observe.watch": ["watch"],
    "op_hooks": ["ParamOpHook", "use_hooks"],
    "parallel": ["DataParallel"],
    "plan": ["Plan"],
    "hooks.reduce_hooks": ["register_reduce_hook"],
    "comm.startup": ["init"],
    "tracing": ["Tracer", "add_tracer", "trace"],
}
_HOME = {name: module for module, names in _NAMES.items() for name in names}
__all__ = [*_HOME, "fx"]


def __getattr__(name: str) -> Any:
    if name in ("data", "elastic", "fx", "launch"):
        return import_module(f"gradhooks.{name}")
    if name not in _HOME:
        raise AttributeError(f"module 'gradhooks' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"gradhooks.{_HOME[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# A script may load its optimizer's checkpoint before it first names anything of ours.
after_torch_is_imported(lambda: import_module("gradhooks.optim.early_load"))
