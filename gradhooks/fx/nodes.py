"""Plain descriptions of FX nodes, and the difference between two graphs."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Literal

from torch.fx import Node


@dataclass(frozen=True)
class NodeInfo:
    """A node as it was, which outlives the graph."""

    name: str
    op: str
    target: str
    inputs: tuple[str, ...]
    change: Literal["kept", "added", "removed"] = "kept"


def describe(node: Node) -> NodeInfo:
    target = getattr(node.target, "__name__", None) or str(node.target)
    return NodeInfo(node.name, node.op, target, tuple(source.name for source in node.all_input_nodes))


def compare(before: dict[Node, NodeInfo], after: dict[Node, NodeInfo], in_place: bool) -> list[NodeInfo]:
    """Both graphs' nodes in one list. A node whose target changed counts as removed and added.

    Nodes of one graph match by identity, and those of a rebuilt graph by name.
    """

    def keyed(nodes: dict[Node, NodeInfo]) -> dict[Hashable, NodeInfo]:
        return {(node if in_place else info.name, info.op, info.target): info for node, info in nodes.items()}

    old, new = keyed(before), keyed(after)
    removed_after: dict[Hashable, list[NodeInfo]] = defaultdict(list)
    last_kept: Hashable = None
    for key, info in old.items():
        if key in new:
            last_kept = key
        else:
            removed_after[last_kept].append(replace(info, change="removed"))
    merged = removed_after[None]
    for key, info in new.items():
        merged += [info, *removed_after[key]] if key in old else [replace(info, change="added")]
    return merged
