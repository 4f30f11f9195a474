"""Notice parameters that enter a wrapped module, even if the script then bypasses the wrapper.

A forward of the wrapper finds them by itself. But a direct call of the module, whose backward reaches only
new parameters, would run none of our hooks. So each gets a hook as it arrives, which does no more than begin
the pass. The ranks then agree on the changed module at the end of that backward.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Protocol

import torch
from torch.nn.modules import module as modules
from torch.utils.hooks import RemovableHandle

from gradhooks._torch.autograd import reattach_post_accumulate_hooks
from gradhooks._torch.capture import hidden_from_dynamo
from gradhooks._torch.patches import Patch, patch
from gradhooks.errors import UnsupportedError
from gradhooks.hooks.optimizer_steps import watch_optimizers
from gradhooks.replica.inventory import Inventory, own_parameters


class Host(Protocol):
    """The side of a replica that its new parameters need."""

    inventory: Inventory | None

    def is_synchronising(self) -> bool: ...

    def newcomer_has_gradient(self, parameter: torch.Tensor) -> None: ...


_watched: "weakref.WeakSet[Newcomers]" = weakref.WeakSet()


class Newcomers:
    def __init__(self, host: Host) -> None:
        self._host = weakref.ref(host)
        self._handles: list[RemovableHandle] = []
        self._added: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # since the host's inventory
        self._has_news = False
        _watched.add(self)

    @property
    def inventory(self) -> Inventory | None:
        host = self._host()
        return None if host is None else host.inventory

    def is_reducing(self) -> bool:
        host = self._host()
        return host is not None and host.is_synchronising()

    def is_inside(self, module: torch.nn.Module) -> bool:
        inventory = self.inventory
        return inventory is not None and (id(module) in inventory.module_ids or module in self._added)

    def add_module(self, module: torch.nn.Module) -> None:
        self._added.update(module.modules())
        known = self.inventory.parameter_ids if self.inventory else set()
        self.add(parameter for parameter in module.parameters() if id(parameter) not in known)

    def take_news(self) -> bool:
        """Whether any has come since the last call."""
        has_news, self._has_news = self._has_news, False
        return has_news

    def add(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if not torch.nn.parameter.is_lazy(parameter) and parameter.requires_grad and parameter.is_leaf:
                self._handles.append(parameter.register_post_accumulate_grad_hook(self._has_gradient))
                self._has_news = True
                reattach_post_accumulate_hooks(parameter)  # a swapped tensor has the table, but not the hook

    def clear(self) -> None:
        """The wrapper's own hooks take over, or the wrapper is gone."""
        while self._handles:
            self._handles.pop().remove()
        self._added.clear()

    @hidden_from_dynamo
    def _has_gradient(self, parameter: torch.Tensor) -> None:
        if (host := self._host()) is not None:
            host.newcomer_has_gradient(parameter)


@patch("new parameters", runs_hooks=True)
def new_parameters(changes: Patch) -> None:
    changes.on_removal(modules.register_module_parameter_registration_hook(_parameter_assigned).remove)
    changes.on_removal(modules.register_module_module_registration_hook(_module_assigned).remove)
    changes.wrap(torch.utils, "swap_tensors", _noticing_swaps)
    watch_optimizers(changes, _refuse_unreduced)


def _noticing_swaps(original: Callable[[torch.Tensor, torch.Tensor], None]) -> Callable[..., None]:
    @wraps(original)
    def swap_tensors(t1: torch.Tensor, t2: torch.Tensor) -> None:
        original(t1, t2)
        for newcomers in list(_watched):
            if (inventory := newcomers.inventory) is not None:
                newcomers.add(each for each in (t1, t2) if id(each) in inventory.parameter_ids)

    return swap_tensors


def _around(module: torch.nn.Module) -> list[Newcomers]:
    return [] if torch.compiler.is_compiling() else [each for each in _watched if each.is_inside(module)]


def _parameter_assigned(module: torch.nn.Module, name: str, parameter: torch.Tensor | None) -> None:
    for newcomers in _around(module):
        inventory = newcomers.inventory
        if parameter is not None and inventory is not None and id(parameter) not in inventory.parameter_ids:
            newcomers.add([parameter])


def _module_assigned(module: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    for newcomers in _around(module):
        if child is not None and not newcomers.is_inside(child):
            newcomers.add_module(child)


def _refuse_unreduced(stepped: list[torch.Tensor]) -> None:
    """The last guard, for changes that torch announces to no one, such as unfreezing."""
    ids = set(map(id, stepped))
    for newcomers in list(_watched):
        inventory = newcomers.inventory
        for name, parameter in own_parameters(inventory.module).items() if inventory else ():
            if id(parameter) in ids and parameter.requires_grad and newcomers.is_reducing():
                raise UnsupportedError(
                    f"the optimizer has stepped on a gradient of {name!r} that was never reduced. That "
                    "parameter was replaced or unfrozen after the wrapper's last forward, and backward "
                    "reached no other. After such a change, run one forward through the wrapper."
                )
