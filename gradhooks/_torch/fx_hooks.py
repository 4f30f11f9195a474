"""The lists of callbacks that an FX graph calls as it changes."""

from collections.abc import Callable

from torch.fx import GraphModule, Node

from gradhooks._torch.names import lacking

CREATE = "_create_node_hooks"
ERASE = "_erase_node_hooks"

# Each change makes a new list, because torch may be in a loop over the old one.


def add(graph_module: GraphModule, event: str, hook: Callable[[Node], object]) -> None:
    if not hasattr(graph_module, event):
        raise lacking(f"torch.fx:GraphModule.{event}")
    setattr(graph_module, event, [*getattr(graph_module, event), hook])


def remove(graph_module: GraphModule, event: str, hook: Callable[[Node], object]) -> None:
    setattr(graph_module, event, [other for other in getattr(graph_module, event) if other is not hook])
