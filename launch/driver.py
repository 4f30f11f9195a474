"""The Ray driver: places the nodes, runs attempts, and restarts after a failure.

It is a process of its own, started by `ray_launcher`. Ray reads its settings on import, takes over signals
and exits the process when it loses its cluster; none of that may happen to the caller.
"""

import os
import threading
import uuid
from multiprocessing.connection import Connection

import ray

from . import cluster, embedded
from .attempt import Attempt
from .collector import Collector
from .events import Failure, Finished, Notice, Started
from .spec import Launch, LaunchError

CONNECT_SECONDS = 90.0


class Driver:
    def __init__(self, launch: Launch, caller: Connection) -> None:
        self._launch, self._caller = launch, caller
        self._signal: int | None = None

    def run(self) -> Finished:
        self._connect()
        placement = cluster.Placement(self._launch, self._notify)
        try:
            placement.fill()
            return self._attempts(placement)
        finally:
            placement.close()

    def _connect(self) -> None:
        timer = threading.Timer(CONNECT_SECONDS + 5 * len(self._launch.job.layout), self._give_up)
        timer.daemon = True
        timer.start()
        try:
            cluster.connect(self._launch)
        finally:
            timer.cancel()

    def _give_up(self) -> None:
        self._caller.send(LaunchError(f"Ray did not answer at {self._launch.address or 'its start'}"))

    def _attempts(self, placement: cluster.Placement) -> Finished:
        launch, run_id, restarts = self._launch, str(uuid.uuid4()), 0
        collector = Collector(launch.folder, self._notify)
        while True:
            self._caller.send(Started(True))
            attempt = Attempt(launch, placement, collector, self._caller.send)
            failure = attempt.run(run_id, restarts, self._interrupt)
            if failure is None or self._interrupt() or restarts == launch.job.max_restarts:
                return Finished(failure, restarts)
            self._caller.send(Started(False))
            self._notify(f"{failure.summary}; restart {restarts + 1} of {launch.job.max_restarts}")
            try:
                placement.fill()
            except LaunchError as error:
                return Finished(Failure(f"{failure.summary}\nThe job could not restart: {error}"), restarts)
            restarts += 1

    def _interrupt(self) -> int | None:
        if self._signal is None and self._caller.poll():
            self._signal = self._caller.recv()
        return self._signal

    def _notify(self, text: str) -> None:
        self._caller.send(Notice(text))


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    caller = Connection(descriptor)
    launch = caller.recv()
    outcome: Finished | LaunchError
    try:
        outcome = Driver(launch, caller).run()
    except LaunchError as error:
        outcome = error
    ray.shutdown()
    if launch.address is None:
        embedded.stop()
    caller.send(outcome)
    threading.Event().wait()  # the caller now kills this process
