"""A record of what each named pass added to an FX graph, and removed from it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from torch.fx import GraphModule, Node

from gradhooks.fx import picture
from gradhooks.fx.nodes import NodeInfo as NodeInfo
from gradhooks.fx.nodes import compare, describe
from gradhooks.fx.observers import observe
from gradhooks.tracing import trace

_LISTED = 6  # names in one cell of the table


@dataclass
class PassRecord:
    """What one pass did."""

    name: str
    nodes: list[NodeInfo] = field(default_factory=list)
    """The nodes from before and after the pass, merged in graph order."""
    temporary: int = 0
    """How many nodes the pass both made and erased."""
    duration_ms: float = 0.0

    @property
    def added(self) -> list[NodeInfo]:
        return [node for node in self.nodes if node.change == "added"]

    @property
    def removed(self) -> list[NodeInfo]:
        return [node for node in self.nodes if node.change == "removed"]


class PassLog:
    """The passes that ran, in order. `str(log)` is a table. Each pass is also a "gradhooks.pass" span."""

    def __init__(self) -> None:
        self.passes: list[PassRecord] = []

    @contextmanager
    def record(self, name: str, graph_module: GraphModule) -> Iterator[PassRecord]:
        """Record a block that changes `graph_module` in place. A pass that raises is recorded too."""
        with self._recording(name, graph_module, [graph_module]) as record:
            yield record

    def run(
        self, name: str, transform: Callable[[GraphModule], object], graph_module: GraphModule
    ) -> GraphModule:
        """Record `transform(graph_module)`, and return the module that it returned or changed."""
        outcome = [graph_module]
        with self._recording(name, graph_module, outcome):
            result = transform(graph_module)
            result = getattr(result, "graph_module", result)  # torch's PassResult
            if isinstance(result, GraphModule):
                outcome[0] = result
        return outcome[0]

    @contextmanager
    def _recording(
        self, name: str, graph_module: GraphModule, outcome: list[GraphModule]
    ) -> Iterator[PassRecord]:
        created: set[Node] = set()
        erased: set[Node] = set()
        with observe(graph_module, created.add, erased.add):
            graph = graph_module.graph
            before = {node: describe(node) for node in graph.nodes}
            record = PassRecord(name)
            self.passes.append(record)
            start = time.perf_counter()
            try:
                with trace("gradhooks.pass", name):
                    yield record
            finally:
                record.duration_ms = (time.perf_counter() - start) * 1e3
                record.temporary = len(created & erased)
                after = {node: describe(node) for node in outcome[0].graph.nodes}
                record.nodes = compare(before, after, in_place=outcome[0].graph is graph)

    def __str__(self) -> str:
        rows = [("pass", "ms", "added", "removed")]
        rows += [(p.name, f"{p.duration_ms:.1f}", _cell(p.added), _cell(p.removed)) for p in self.passes]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def svg(self) -> str:
        """A picture with one column for each pass: the changed nodes, their neighbours and the edges."""
        return picture.draw([(record.name, record.nodes) for record in self.passes])

    def save_svg(self, path: str | PathLike[str]) -> None:
        Path(path).write_text(self.svg(), encoding="utf-8")

    _repr_svg_ = svg  # what notebooks show


def _cell(nodes: list[NodeInfo]) -> str:
    names = ", ".join(node.name for node in nodes[:_LISTED]) + (", ..." if len(nodes) > _LISTED else "")
    return f"{len(nodes)}: {names}" if nodes else "0"
