"""Runs a job through Ray: places the nodes, runs attempts, and restarts after a failure."""

import threading
import uuid

import ray

from . import cluster, embedded
from .driver import Driver
from .events import Failure, Finished, Started
from .pool import Pool
from .ray_attempt import Attempt
from .spec import LaunchError

CONNECT_SECONDS = 90.0


def run(driver: Driver) -> Finished:
    launch = driver.launch
    silent = LaunchError(f"Ray did not answer at {launch.address or 'its start'}")
    timer = threading.Timer(CONNECT_SECONDS + 5 * len(launch.job.layout), driver.send, [silent])
    timer.start()
    try:
        cluster.connect(launch)
        timer.cancel()
        if launch.on_cluster:
            driver.launch = cluster.fitted(launch)
            driver.notify(driver.launch.headline())
        if launch.job.least_nodes:
            from .elastic_attempt import ElasticAttempt  # late, since it imports torch

            return _attempts(driver, Pool(driver.launch, driver.notify), ElasticAttempt)
        return _attempts(driver, cluster.Placement(driver.launch, driver.notify), Attempt)
    finally:
        ray.shutdown()
        if launch.address is None:
            embedded.stop()


def _attempts(driver: Driver, placement: cluster.Placement, attempt: type[Attempt]) -> Finished:
    run_id, most = str(uuid.uuid4()), driver.launch.job.max_restarts
    try:
        placement.fill()
        while True:
            attempt(driver, placement).run(run_id)
            outcome = driver.outcome()
            if outcome.failure is None or driver.interrupt() or driver.restarts == most:
                return outcome
            driver.send(Started(False))
            driver.notify(f"{outcome.failure.summary}; restart {driver.restarts + 1} of {most}")
            try:
                placement.fill(replacing=True)
            except LaunchError as error:
                failure = Failure(f"{outcome.failure.summary}\nThe job could not restart: {error}")
                return Finished(failure, driver.restarts)
            driver.restarts += 1
    finally:
        placement.close()
