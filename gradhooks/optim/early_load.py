"""Keep the float32 values of a checkpoint with master weights that is loaded before the model is wrapped.

torch's `load_state_dict` rounds an optimizer's state to each parameter's dtype. Before wrapping, nothing says
whether there will be masters. So the load goes as it always does, and the checkpoint's own tensors are kept
beside the optimizer until its first step. `import gradhooks` imports this file as soon as torch is there.

Like every patch, this one is removed with the last wrapper. But once a wrapper has had master weights it
stays, because the script may go on to load their checkpoint for another model.
"""

import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.optim import Optimizer

from gradhooks._torch.patches import Holder, Patch, patch, since_import
from gradhooks.errors import UnsupportedError

MASTER = "master_weight"
"""The key of the float32 copy in a parameter's state, between steps and in checkpoints."""
STEPPER = "_gradhooks_stepper"
"""The attribute of an optimizer that is sharded or has masters. A framework's proxy forwards it."""
# For each optimizer that has not stepped since a load: the entries that had masters, by the parameter's id.
_loaded: weakref.WeakKeyDictionary[Optimizer, dict[int, dict[Any, Any]]] = weakref.WeakKeyDictionary()
_for_good = Holder()


def keep_noting_loads() -> None:
    _for_good.hold(loads_before_wrapping)


def was_loaded(optimizer: Optimizer) -> bool:
    return optimizer in _loaded


def forget(optimizer: Optimizer, *_: object) -> None:
    _loaded.pop(optimizer, None)


def restore_float32(optimizer: Optimizer, name: str, parameter: torch.Tensor, entry: dict[Any, Any]) -> None:
    """Undo the rounding of this entry. A value that the script has changed since the load stays as it is."""
    if MASTER in entry and entry[MASTER].dtype != torch.float32 and not was_loaded(optimizer):
        raise UnsupportedError(
            f"torch has rounded the master weights of {name!r} to {entry[MASTER].dtype}, because the "
            "optimizer's checkpoint was loaded before the model was wrapped. Load it after wrapping."
        )
    for key, exact in _loaded.get(optimizer, {}).pop(id(parameter), {}).items():
        rounded = entry.get(key)
        if (
            isinstance(rounded, torch.Tensor)
            and rounded.shape == exact.shape
            and rounded.dtype != exact.dtype
        ):
            exact = exact.to(rounded.device)
            entry[key] = torch.where(exact.to(rounded.dtype) == rounded, exact, rounded)


def _noting(load: Callable[[Optimizer, Any], None]) -> Callable[[Optimizer, Any], None]:
    @wraps(load)
    def load_state_dict(optimizer: Optimizer, state_dict: Any) -> None:
        load(optimizer, state_dict)
        if type(optimizer).__hash__ is None or hasattr(optimizer, STEPPER):
            return
        numbers = (number for group in state_dict.get("param_groups", ()) for number in group["params"])
        saved = map(state_dict.get("state", {}).get, numbers)
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        _loaded[optimizer] = kept = {
            id(parameter): {key: item for key, item in entry.items() if _is_float32(item)}
            for parameter, entry in zip(parameters, saved, strict=False)
            if isinstance(entry, dict) and MASTER in entry
        }
        if kept:
            optimizer.register_step_post_hook(forget)

    return load_state_dict


def _is_float32(item: object) -> bool:
    return isinstance(item, torch.Tensor) and item.dtype == torch.float32


@patch("checkpoints loaded before wrapping")
def loads_before_wrapping(changes: Patch) -> None:
    changes.wrap(Optimizer, "load_state_dict", _noting)


since_import.hold(loads_before_wrapping)
