"""Runs a job through torchrun's agent, which meets the agents of other machines and decides on restarts."""

import json
import signal
import socket
import time
import uuid
from contextlib import suppress
from typing import Any

from torch.distributed import DistError
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.agent.server import RunResult, SimpleElasticAgent, WorkerSpec, WorkerState
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler
from torch.distributed.elastic.utils.store import synchronize

from . import environment
from .driver import POLL_SECONDS, Driver
from .events import Failure, Finished, Started
from .node import Node
from .spec import LaunchError


class Agent(SimpleElasticAgent):
    """With an address, this machine is one node of the job. Without, it runs them all."""

    def __init__(self, driver: Driver, spec: WorkerSpec, layout: tuple[int, ...]) -> None:
        super().__init__(spec)
        self._driver, self._layout, self.starts = driver, layout, 0
        ip = None if driver.launch.address else environment.LOOPBACK
        envs = [environment.on_this_machine(driver.launch, node, ip) for node in range(len(layout))]
        self._nodes = [Node(driver.launch, socket.gethostname(), env) for env in envs]

    def _start_workers(self, worker_group: Any) -> dict[int, Any]:
        # An agent counts only the restarts that it asked for itself, so they agree on one count here.
        group, driver, ours = worker_group, self._driver, json.dumps([self.starts, self._layout]).encode()
        answers = synchronize(group.store, ours, group.group_rank, group.group_world_size, "gradhooks/")
        starts, layouts = zip(*map(json.loads, answers), strict=True)
        driver.restarts, self.starts = max(starts), max(starts) + 1
        self._remaining_restarts = driver.launch.job.max_restarts - driver.restarts
        if driver.restarts:
            failure = driver.outcome().failure
            cause = failure.summary if failure else "another node failed or joined"
            driver.notify(f"{cause}; restart {driver.restarts} of {driver.launch.job.max_restarts}")
        master, run_id = (group.master_addr, group.master_port), group.spec.rdzv_handler.get_run_id()
        shared = environment.attempt_variables(driver.launch, run_id, driver.restarts, *master)
        layout = [ranks for machine in layouts for ranks in machine]
        driver.begin_attempt()
        for index, node in enumerate(self._nodes, group.group_rank):
            node.start(environment.rank_variables(layout, index, shared))
        return {worker.local_rank: worker.global_rank for worker in group.workers}

    def _monitor_workers(self, worker_group: Any) -> RunResult:
        if order := self._driver.stop_order():
            self._finish(*order)
        elif not self._relay():
            return RunResult(WorkerState.HEALTHY)
        self._driver.send(Started(False))
        if self._driver.interrupt():
            self._remaining_restarts = 0
        if self._driver.stop_order():
            return RunResult(WorkerState.FAILED)
        return RunResult(WorkerState.SUCCEEDED, {worker.global_rank: None for worker in worker_group.workers})

    def _stop_workers(self, worker_group: Any, *_: Any, **__: Any) -> None:
        self._shutdown()

    def _shutdown(self, *_: Any, **__: Any) -> None:
        if self.starts:
            self._finish(signal.SIGTERM, 0.0)
            self._driver.send(Started(False))

    def _finish(self, number: int, after: float) -> None:
        for node in self._nodes:
            node.stop(number, after)
        while not self._relay():
            time.sleep(POLL_SECONDS / 10)
        for node in self._nodes:
            node.end_attempt()

    def _relay(self) -> bool:
        """Returns whether all ranks have ended."""
        updates = [node.poll() for node in self._nodes]
        for update in updates:
            self._driver.relay(update)
        return all(update.done for update in updates)


def run(driver: Driver) -> Finished:
    launch, layout = driver.launch, driver.launch.job.layout
    if launch.address is None:
        own = environment.loopback_name()
        meeting = rendezvous.RendezvousParameters("c10d", f"{own}:0", str(uuid.uuid4()), 1, 1, own)
    else:
        driver.notify(f"meeting the other nodes at {launch.address}")
        size, own, layout = len(layout), None, layout[:1]
        meeting = rendezvous.RendezvousParameters("c10d", launch.address, "gradhooks", size, size)
    agent = None
    try:
        handler = get_rendezvous_handler(meeting)
        spec = WorkerSpec("default", sum(layout), handler, entrypoint="python", local_addr=own)
        spec.monitor_interval = POLL_SECONDS / 5
        if (agent := Agent(driver, spec, layout)).run() is None:
            raise rendezvous.RendezvousClosedError("the job ended while this node waited to join it")
    except (rendezvous.RendezvousError, DistError) as error:
        if agent is None or not agent.starts:
            raise LaunchError(f"cannot meet the other nodes at {meeting.endpoint}: {error}") from error
        lost = Failure(f"torchrun lost the rendezvous at {meeting.endpoint}: {error}")
        return Finished(driver.outcome().failure or lost, driver.restarts)
    if not driver.interrupt():  # a preempted node's replacement must still be able to join
        with suppress(rendezvous.RendezvousError):
            handler.shutdown()
    return driver.outcome()
