"""Learn which parameters a forward reads only after setting off their guard, and in what order.

A C++ extension, TorchScript or a CUDA graph reads with no call that a guard could see. But each read that
leads to a gradient leaves a node in the autograd graph, and nodes are numbered as they are made.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch.autograd.graph import Node

from gradhooks._torch import op_nodes
from gradhooks._torch.autograd import is_accumulator, walk
from gradhooks._torch.ddp import active_ddp


class FirstReads:
    """Parameters go by their ids."""

    def __init__(self) -> None:
        self.order: dict[int, int] = {}  # of those whose first read is known to set off the guard
        self._judged: set[int] = set()
        self._noted: dict[int, int] = {}  # in the running forward, with the number that the next node had

    def note(self, parameter: torch.Tensor) -> None:
        """Its guard has been set off."""
        if id(parameter) not in self._judged and torch.is_grad_enabled() and active_ddp() is not None:
            self._noted.setdefault(id(parameter), op_nodes.next_number())

    def judge(self, roots: Collection[Node]) -> None:
        """With the graph of the forward that has just ended, if there is one."""
        noted, self._noted = self._noted, {}
        if not noted or not roots:
            return
        earliest: dict[int, int] = {}
        for node in walk(roots):
            children: Any = (child for child, _ in node.next_functions)
            for key in (id(child.variable) for child in children if is_accumulator(child)):
                number = op_nodes.number(node)
                earliest[key] = min(number, earliest.get(key, number))
        for key, number in noted.items():
            if earliest.get(key, -1) >= number:
                self.order[key] = len(self.order)
        self._judged.update(noted)
