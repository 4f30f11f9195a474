"""Callbacks on the nodes that an FX graph gains and loses."""

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule, Node

from gradhooks._torch import fx_hooks
from gradhooks.errors import HookError
from gradhooks.handle import Handle

NodeHook = Callable[[Node], object]


def observe(
    graph_module: GraphModule, on_create: NodeHook | None = None, on_erase: NodeHook | None = None
) -> Handle:
    """Call `on_create(node)` as each node is made, and `on_erase(node)` just before each is erased.

    Observers run in the order of registration. A copy of the module is not observed.
    """
    if not isinstance(graph_module, GraphModule):
        raise HookError(
            f"fx.observe takes a torch.fx.GraphModule, not {type(graph_module).__name__}. "
            "Make one with torch.fx.symbolic_trace, or use an exported program's graph_module."
        )
    given = {fx_hooks.CREATE: on_create, fx_hooks.ERASE: on_erase}
    observers = {event: _Observer(fn) for event, fn in given.items() if fn is not None}
    if not observers or not all(callable(observer.fn) for observer in observers.values()):
        raise HookError("fx.observe takes a function of one node as on_create, as on_erase, or as both")
    for event, observer in observers.items():
        fx_hooks.add(graph_module, event, observer)

    def undo() -> None:
        for event, observer in observers.items():
            observer.fn = None
            fx_hooks.remove(graph_module, event, observer)

    return Handle(undo)


class _Observer:
    def __init__(self, fn: NodeHook | None = None) -> None:
        self.fn = fn

    def __call__(self, node: Node) -> None:
        if self.fn is not None:
            self.fn(node)

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies and pickles of a module carry its hooks, where no handle could remove them: send an idle one.
        return (_Observer, ())
