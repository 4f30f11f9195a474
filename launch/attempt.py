"""One attempt at a job under Ray: start every rank, relay what they produce, and end them together."""

import signal
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError

from .blame import Exit, LostNode, first_failure
from .cluster import ANSWER_SECONDS, Placement, last_line
from .collector import Collector
from .environment import attempt_variables
from .events import Event, Failure
from .spec import STOP_SECONDS, Launch
from .worker import Update

POLL_SECONDS = 0.1
SETTLE_SECONDS = 3.0  # after a failure, for peers to notice it, flush their telemetry and exit by themselves


class Attempt:
    """Each node has one call in flight, so a silent node holds up no other."""

    def __init__(
        self, launch: Launch, placement: Placement, collector: Collector, send: Callable[[Event], None]
    ) -> None:
        self._launch, self._placement, self._collector, self._send = launch, placement, collector, send
        self._calls: dict[Any, int] = {}
        self._heard = dict.fromkeys(placement.nodes, time.time())
        self._exits: dict[int, Exit] = {}
        self._lost: list[LostNode] = []
        self._signals: list[tuple[float, int]] | None = None  # when to send which, once the attempt is over

    def run(self, run_id: str, number: int, interrupt: Callable[[], int | None]) -> Failure | None:
        """Returns when every rank has ended. `interrupt` gives the user's signal, once there is one."""
        self._start(run_id, number)
        while self._calls:
            if received := interrupt():
                self._wind_down(0, received)
            self._send_due_signals()
            if not self._poll():
                time.sleep(POLL_SECONDS)
        return first_failure(self._exits.values(), self._lost)

    def _start(self, run_id: str, number: int) -> None:
        nodes = self._placement.nodes
        try:
            port = ray.get(nodes[0].worker.free_port.remote(), timeout=ANSWER_SECONDS)
        except RayError as error:
            self._lose(0, last_line(error))
            return
        variables = attempt_variables(self._launch, run_id, number, nodes[0].info.ip, port)
        self._calls = {node.worker.start.remote(variables): index for index, node in nodes.items()}

    def _poll(self) -> bool:
        """Takes the answers that have come, and asks again. Returns whether more is waiting."""
        ready, silent = ray.wait(list(self._calls), num_returns=len(self._calls), timeout=POLL_SECONDS)
        for call in silent:
            if time.time() - self._heard[self._calls[call]] > ANSWER_SECONDS:
                self._lose(self._calls.pop(call), f"it has not answered for {ANSWER_SECONDS:g} s")
        updates = [update for call in ready if (update := self._answer(call))]
        self._exits |= {ended.rank: ended for update in updates for ended in update.exits}
        began = time.time()
        for update in updates:
            self._handle(update)
        # Time spent waiting for a slow terminal is no node's fault.
        self._heard = {index: heard + time.time() - began for index, heard in self._heard.items()}
        return not self._calls or any(len(lines.data) > 1 << 18 for u in updates for lines in u.lines)

    def _answer(self, call: Any) -> Update | None:
        index = self._calls.pop(call)
        try:
            update: Update | None = ray.get(call)
        except RayError as error:
            unreachable = isinstance(error, ActorUnavailableError)
            self._lose(index, "its connection broke" if unreachable else last_line(error))
            return None
        self._heard[index] = time.time()
        if update is None or not update.done:
            self._calls[self._placement.nodes[index].worker.poll.remote()] = index
        return update

    def _handle(self, update: Update) -> None:
        self._collector.add(update.telemetry)
        for lines in update.lines:
            self._send(lines)
        if any(ended.failed for ended in update.exits) or update.frozen_for > self._launch.abort_after:
            self._wind_down(SETTLE_SECONDS, signal.SIGTERM)

    def _lose(self, index: int, reason: str) -> None:
        layout = self._launch.job.layout
        first, last = sum(layout[:index]), sum(layout[: index + 1]) - 1
        ranks = f"rank {first}" if first == last else f"ranks {first} to {last}"
        host = self._placement.nodes[index].info.host
        self._lost.append(LostNode(f"{host} was lost, with {ranks}: {reason}", self._heard[index]))
        self._placement.drop(index)
        self._wind_down(SETTLE_SECONDS, signal.SIGTERM)

    def _wind_down(self, delay: float, number: int) -> None:
        if self._signals is None:
            when = time.monotonic() + delay
            self._signals = [(when, number), (when + STOP_SECONDS, signal.SIGKILL)]

    def _send_due_signals(self) -> None:
        if self._signals and self._signals[0][0] <= time.monotonic():
            number = self._signals.pop(0)[1]
            for node in self._placement.nodes.values():
                node.worker.stop.remote(int(number))
