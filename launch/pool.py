"""The nodes of an elastic job. Each missing one is a pending actor, which an autoscaler sees as demand."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError

from .cluster import Placement, last_line
from .spec import Launch, LaunchError
from .worker import Placed

_GATHER_SECONDS = 15.0  # that the start waits, beyond MIN, for nodes that seem to have room


class Pool(Placement):
    def __init__(self, launch: Launch, notify: Callable[[str], None]) -> None:
        super().__init__(launch, notify)
        self._pending: dict[Any, tuple[int, Any]] = {}  # by the answer to `describe`
        self._shunned: set[str] = set()
        self._most, self._least = len(self._bundles), launch.job.least_nodes or 1
        self._bundles = self._bundles[: self._least]

    def fill(self, replacing: bool = False) -> None:
        self._next_look, wait = 0.0, self._patience(replacing)
        self._shunned.clear()  # a restart starts afresh, and --max-restarts bounds those
        while self._pending:
            ray.kill(self._pending.popitem()[1][1])
        for node in self.draining():
            self.release(next(index for index, each in self.nodes.items() if each is node))
        began, told, enough_at = time.monotonic(), -28.0, None
        while len(self.nodes) < self._least or len(self.nodes) < min(self._roomy(), self._most):
            self.grow()
            waited = time.monotonic() - began
            if len(self.nodes) >= self._least:
                if waited > (enough_at := enough_at or waited) + _GATHER_SECONDS:
                    return
            elif waited > wait + _GATHER_SECONDS * (self._roomy() >= self._least):
                raise LaunchError(f"no room after {wait:g} s (see --wait): {self._shortage()}")
            elif waited > told + 30 and self._roomy() < self._least:
                self._notify(f"waiting for room, {waited:.0f} of {wait:g} s so far: {self._shortage()}")
                told = waited
            time.sleep(0.1)

    def grow(self) -> list[int]:
        """Takes in the nodes that have come, and asks for those that are missing. Returns the new ones."""
        ready = ray.wait(list(self._pending), num_returns=len(self._pending) or 1, timeout=0)[0]
        new = [index for answer in ready if (index := self._take(answer)) is not None]
        taken = {*self.nodes, *(index for index, _ in self._pending.values())}
        leaving = sum(node.id in self.deadlines for node in self.nodes.values())
        missing = self._most + leaving - len(taken) if len(self._shunned) <= self._most else 0
        others = ",".join(self._shunned | {node.id for node in self.nodes.values()})
        where = {"label_selector": {"ray.io/node-id": f"!in({others})"}} if others else {}
        for index in itertools.islice((n for n in itertools.count() if n not in taken), max(missing, 0)):
            worker = self._worker(index, self._bundles[0], scheduling_strategy="SPREAD", **where)
            self._pending[worker.describe.remote()] = index, worker
        return new

    def release(self, index: int, for_good: bool = False) -> None:
        node = self.nodes.pop(index)
        self._close([node])
        ray.kill(node.worker)
        if for_good:
            self._shunned.add(node.id)

    def _take(self, answer: Any) -> int | None:
        index, worker = self._pending.pop(answer)
        try:
            node = Placed(worker, *ray.get(answer))
            if node.id not in self._shunned | {each.id for each in self.nodes.values()}:
                self._ship([node] if self._launch.address else [])
                self.nodes[index] = node
                return index
        except RayError as error:
            if getattr(error, "actor_init_failed", False):
                raise LaunchError(f"cannot start on a node: {last_line(error)}") from error
        ray.kill(worker)  # its node has died, or has a worker already
        return None

    def _roomy(self) -> int:
        """How many nodes are large enough, busy or not."""
        usable = (
            n for n in ray.nodes() if n["Alive"] and n["NodeID"] not in {*self.deadlines, *self._shunned}
        )
        return sum(all(n["Resources"].get(k, 0) >= v for k, v in self._bundles[0].items()) for n in usable)
