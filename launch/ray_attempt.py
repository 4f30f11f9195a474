"""One attempt at a job under Ray: start every rank, relay what they produce, and end them together."""

import signal
import time
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError

from .blame import LostNode
from .cluster import ANSWER_SECONDS, Placement, last_line
from .driver import POLL_SECONDS, Driver
from .environment import attempt_variables, rank_variables
from .node import Update
from .worker import Placed


class Attempt:
    """Each node has one call in flight, so a silent node holds up no other."""

    def __init__(self, driver: Driver, placement: Placement) -> None:
        self._driver, self._placement = driver, placement
        self._calls: dict[Any, int] = {}
        self._heard = dict.fromkeys(placement.nodes, time.time())

    def run(self, run_id: str) -> None:
        """Returns when every rank has ended."""
        self._driver.begin_attempt()
        self._start(run_id)
        order = None
        while self._calls:
            if order is None and (order := self._driver.stop_order() or self._steer()):
                for node in self._placement.nodes.values():
                    node.worker.stop.remote(*order)
            self._rest(is_busy=self._poll())

    def _rest(self, is_busy: bool) -> None:
        time.sleep(0 if is_busy else POLL_SECONDS)

    def _start(self, run_id: str) -> None:
        layout = self._driver.launch.job.layout
        if shared := self._shared_variables(run_id, 0):
            for index, node in self._placement.nodes.items():
                self._calls[node.worker.start.remote(rank_variables(layout, index, shared))] = index

    def _shared_variables(self, run_id: str, first: int) -> dict[str, str] | None:
        node = self._placement.nodes[first]
        try:
            port = ray.get(node.worker.free_port.remote(), timeout=ANSWER_SECONDS)
        except RayError as error:
            self._lose(first, last_line(error))
            return None
        return attempt_variables(self._driver.launch, run_id, self._driver.restarts, node.ip, port)

    def _steer(self) -> tuple[int, float] | None:
        return self._drain_order(self._placement.draining())

    def _drain_order(self, draining: list[Placed]) -> tuple[int, float] | None:
        for node in draining:
            self._driver.notify(f"Ray is draining {node.host}, so the ranks get SIGTERM")
            self._driver.lost.append(LostNode(f"{node.host} was drained", time.time()))
        return (int(signal.SIGTERM), 0.0) if self._driver.lost else None

    def _poll(self) -> bool:
        """Takes the answers that have come, and asks again. Returns whether more is waiting."""
        ready, silent = ray.wait(list(self._calls), num_returns=len(self._calls), timeout=POLL_SECONDS)
        for call in silent:
            if time.time() - self._heard[self._calls[call]] > ANSWER_SECONDS:
                self._lose(self._calls.pop(call), f"it has not answered for {ANSWER_SECONDS:g} s")
        answers = [(self._calls[call], self._answer(call)) for call in ready]
        updates, began = {index: update for index, update in answers if update}, time.time()
        for index, update in updates.items():
            self._relay(index, update)
        # Time spent waiting for a slow terminal is no node's fault.
        self._heard = {index: heard + time.time() - began for index, heard in self._heard.items()}
        return not self._calls or any(
            len(lines.data) > 1 << 18 for u in updates.values() for lines in u.lines
        )

    def _relay(self, index: int, update: Update) -> None:
        self._driver.relay(update)

    def _has_ended(self, index: int, update: Update) -> bool:
        return update.done

    def _answer(self, call: Any) -> Update | None:
        index = self._calls.pop(call)
        try:
            update: Update | None = ray.get(call)
        except RayError as error:
            unreachable = isinstance(error, ActorUnavailableError)
            self._lose(index, "its connection broke" if unreachable else last_line(error))
            return None
        self._heard[index] = time.time()
        if update is None or not self._has_ended(index, update):
            self._calls[self._placement.nodes[index].worker.poll.remote()] = index
        return update

    def _lose(self, index: int, reason: str) -> None:
        layout = self._driver.launch.job.layout
        first, last = sum(layout[:index]), sum(layout[: index + 1]) - 1
        ranks = f"rank {first}" if first == last else f"ranks {first} to {last}"
        host = self._placement.nodes[index].host
        self._driver.lost.append(LostNode(f"{host} was lost, with {ranks}: {reason}", self._heard[index]))
        self._placement.drop(index)
