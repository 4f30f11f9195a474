"""Calls `pre_backward` and `post_backward` around the autograd nodes that one op made.

Hooks on the op's own nodes leave the graph as it was, so gradients are the same bit for bit, and in-place
changes to the op's result do no harm.
"""

from functools import partial

from torch import Tensor
from torch.autograd.graph import Node

from gradhooks._torch import op_nodes
from gradhooks.op_hooks.hook import Op


def watch_backward(op: Op, outputs: list[Tensor], first_number: int, inputs: list[Node | None]) -> None:
    """Hook the nodes from `outputs` down to `inputs` that were made since node `first_number`."""
    stack = [output.grad_fn for output in outputs]
    made = range(first_number, op_nodes.next_number())
    # Each thread numbers its own nodes, so an input from another thread may have a number in the range.
    older = {id(node) for node in inputs}
    nodes: dict[int, Node] = {}
    while stack:
        node = stack.pop()
        if node is None or id(node) in older:
            continue
        number = op_nodes.number(node)
        if number in made and number not in nodes:
            nodes[number] = node
            stack += [child for child, _ in node.next_functions]
    watcher = _Watcher(op, frozenset(nodes))
    for node in nodes.values():
        node.register_prehook(watcher.before_node)
        node.register_hook(watcher.after_node)


class _Watcher:
    """Knows its nodes by number alone: a reference to them would be a cycle that keeps the graph alive."""

    def __init__(self, op: Op, numbers: frozenset[int]) -> None:
        self.op = op
        self.numbers = numbers
        self.awaited: dict[int, set[int]] = {}  # for each backward pass inside the op, the nodes still to run

    def before_node(self, grad_outputs: object) -> None:
        backward = op_nodes.running_backward()
        if backward not in self.awaited:
            self.awaited[backward] = set()
            self.op.call("pre_backward")
            if len(self.numbers) > 1:  # `autograd.grad` may stop at one of the nodes without running it
                op_nodes.after_backward(partial(self.finish, backward))

    def after_node(self, grad_inputs: object, grad_outputs: object) -> None:
        backward, node = op_nodes.running_backward(), op_nodes.running_node()
        awaited = self.awaited[backward]
        awaited.discard(op_nodes.number(node))
        for child, _ in node.next_functions:
            if child is not None and op_nodes.number(child) in self.numbers and op_nodes.will_run(child):
                awaited.add(op_nodes.number(child))
        if not awaited:
            self.finish(backward)

    def finish(self, backward: int) -> None:
        if self.awaited.pop(backward, None) is not None:
            self.op.call("post_backward")
