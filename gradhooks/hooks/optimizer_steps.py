"""Tell each wrapper when one of the script's optimizers has stepped any of its parameters."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter, itemgetter

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradhooks._torch.ddp import plain_torch
from gradhooks._torch.patches import Patch
from gradhooks.hooks.reduce_hooks import Owner, WrapperHook, find_wrapper_hook


@dataclass
class _Survey:
    """Of all of an optimizer's parameters. It is made again when they change, or a wrapper hooks any."""

    key: tuple[int, list[int]]
    owners: list[weakref.ref[Owner]]
    idle: list[torch.Tensor]  # those that no wrapper reduces, and that have not yet had a gradient


_surveys: weakref.WeakKeyDictionary[Optimizer, _Survey] = weakref.WeakKeyDictionary()


def watch_optimizers(changes: Patch, check_unreduced: Callable[[list[torch.Tensor]], None]) -> None:
    """`check_unreduced` is given the parameters that are stepped on a gradient that no wrapper reduces."""

    def after_step(optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        rates = [group.get("lr") for group in optimizer.param_groups]
        if all(isinstance(rate, int | float) and rate == 0 for rate in rates):  # as `get_state_dict` steps
            return
        with plain_torch():  # or this would count as a read of weights that are still being gathered
            survey = _survey(optimizer)
            for reference in survey.owners:
                if (owner := reference()) is not None:
                    owner.optimizer_stepped(optimizer)
            if set(map(type, map(attrgetter("grad"), survey.idle))) - {type(None)}:
                check_unreduced([parameter for parameter in survey.idle if parameter.grad is not None])
                survey.idle = [parameter for parameter in survey.idle if parameter.grad is None]

    changes.on_removal(register_optimizer_step_post_hook(after_step).remove)


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return list(chain.from_iterable(map(itemgetter("params"), optimizer.param_groups)))


def _survey(optimizer: Optimizer) -> _Survey:
    parameters = parameters_of(optimizer)
    key = WrapperHook.made, list(map(id, parameters))
    if optimizer not in _surveys or _surveys[optimizer].key != key:
        hooks = list(map(find_wrapper_hook, parameters))
        owners = list(map(weakref.ref, dict.fromkeys(hook.owner for hook in hooks if hook)))
        idle = [parameter for parameter, hook in zip(parameters, hooks, strict=True) if hook is None]
        _surveys[optimizer] = _Survey(key, owners, idle)
    return _surveys[optimizer]
