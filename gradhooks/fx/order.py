"""Predicts from a model's graph the order in which its gradients will be ready."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch.distributed as dist
from torch import fx, nn

from gradhooks._torch.capture import uncompiled
from gradhooks.fx.isolate import in_a_copy


def predict_order(module: nn.Module, seconds: float = 2.0) -> list[str] | None:
    """The names of the trainable parameters, in the expected order of their gradients.

    None if the model cannot be traced within `seconds`, so ranks may get different answers. Tracing runs
    the model's forward in a forked process, which leaves this one as it was.
    """
    names = {id(parameter): name for name, parameter in module.named_parameters() if parameter.requires_grad}
    if len(names) < 2:
        return list(names.values())
    order: list[str] | None = in_a_copy(lambda: _order(uncompiled(module), names), seconds)
    return order


def _order(root: nn.Module, names: dict[int, str]) -> list[str] | None:
    _forbid_collectives()
    graph = root.graph if isinstance(root, fx.GraphModule) else _trace(root)
    parameters = dict(root.named_parameters(remove_duplicate=False))
    used: list[nn.Parameter] = []
    for node in _reaching_output(graph):
        if node.op == "call_module":
            used += root.get_submodule(str(node.target)).parameters()
        # Not at the `get_attr` node itself: an exported graph has all of those at its top.
        sources = [source.target for source in node.all_input_nodes if source.op == "get_attr"]
        used += [parameters[name] for name in sources if name in parameters]
    # Backward runs the ops in reverse, and a gradient is complete once its first use has run.
    first_uses = dict.fromkeys(names[id(parameter)] for parameter in used if id(parameter) in names)
    unused = [name for name in names.values() if name not in first_uses]
    return [*reversed(first_uses), *reversed(unused)] if first_uses else None


def _reaching_output(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that the result depends on, with those that change a tensor in place."""
    needed = set()
    for node in reversed(graph.nodes):
        in_place = node.op == "call_method" and str(node.target).endswith("_")
        if node in needed or in_place or node.op == "output":
            needed.update([node, *node.all_input_nodes])
    return [node for node in graph.nodes if node in needed]


def _trace(root: nn.Module) -> fx.Graph:
    """Trace the call that leaves optional arguments out, or else the one that passes them all."""
    arguments = inspect.signature(root.forward).parameters.values()
    defaults = {a.name: a.default for a in arguments if a.default is not inspect.Parameter.empty}
    try:
        return _Tracer().trace(root, concrete_args=defaults)
    except Exception:
        if not defaults:
            raise
        return _Tracer().trace(root)


class _Tracer(fx.Tracer):
    """Takes a submodule that it cannot trace as one op, and goes on."""

    proxy_buffer_attributes = True  # buffers may be on a GPU, or in memory shared with the parent

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            return super().call_module(m, forward, args, kwargs)
        except Exception:
            return self.create_proxy("call_module", self.path_of_module(m), args, kwargs)


def _forbid_collectives() -> None:
    """In the forked process a collective has no threads or peers: fail at once, not at the deadline."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError("a collective in forward")

    starts = ("all", "barrier", "broadcast", "gather", "monitored", "recv", "reduce", "scatter", "send")
    for name in dir(dist.ProcessGroup):
        if name.startswith(starts):
            setattr(dist.ProcessGroup, name, refuse)
