"""Joins a Ray cluster, and keeps one worker on each of the job's nodes."""

import logging
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import ActorUnschedulableError, AuthenticationError, RayActorError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from . import embedded, environment, shipping
from .spec import Launch, LaunchError, count
from .worker import NodeInfo, Worker

ANSWER_SECONDS = 60.0  # a node that takes longer over any call is lost


@dataclass
class Node:
    worker: Any
    info: NodeInfo


def connect(launch: Launch) -> None:
    address = launch.address
    if address is None:
        address = embedded.start(environment.share_gpus(launch) or [() for _ in launch.job.layout])
    elif address != "auto":
        _check_reachable(address)
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except AuthenticationError as error:
        raise LaunchError(
            f"the Ray cluster at {address} wants its token: set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN or "
            f"RAY_AUTH_TOKEN_PATH. Ray says: {last_line(error)}"
        ) from error
    except Exception as error:
        reason = last_line(error.__cause__ or error)
        if "No node info found" in reason:
            reason = "this machine is not one of its nodes. Run the command on one, or use `ray job submit`"
        raise LaunchError(f"cannot join the Ray cluster at {address}: {reason}") from error


def _check_reachable(address: str) -> None:
    """Ray retries a dead address for minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    try:
        socket.create_connection((parts.hostname, parts.port or 0), timeout=10).close()
    except OSError as error:
        raise LaunchError(f"no Ray cluster answers at {address}: {error.strerror or error}") from error


def last_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1].strip()


class Placement:
    """One bundle of a placement group for each node. A node keeps its number for the whole job."""

    def __init__(self, launch: Launch, notify: Callable[[str], None]) -> None:
        self._launch, self._notify = launch, notify
        self._bundles = _bundles(launch)
        self._group = ray.util.placement_group(self._bundles, strategy="STRICT_SPREAD")
        self.nodes: dict[int, Node] = {}

    def fill(self) -> None:
        """Starts a worker wherever there is none: on all nodes at first, later on those that were lost."""
        missing = [index for index in range(len(self._bundles)) if index not in self.nodes]
        deadline = time.monotonic() + self._launch.job.wait + ANSWER_SECONDS
        try:
            while len(self.nodes) < len(self._bundles):
                self._start_missing(deadline)
            if self._launch.address is not None:
                self._ship([self.nodes[index] for index in missing])
        except RayError as error:
            raise LaunchError(
                f"cannot start on a node (each needs this version of gradhooks): {last_line(error)}"
            ) from error

    def _start_missing(self, deadline: float) -> None:
        workers = {i: self._start_worker(i) for i in range(len(self._bundles)) if i not in self.nodes}
        answers = [worker.describe.remote() for worker in workers.values()]
        self._wait_for(answers)
        for (index, worker), answer in zip(workers.items(), answers, strict=True):
            try:
                self.nodes[index] = Node(worker, ray.get(answer))
            except (RayActorError, ActorUnschedulableError) as error:
                # Ray hands work to a dead node until it notices, and only then moves the bundle.
                if getattr(error, "actor_init_failed", False) or time.monotonic() > deadline:
                    raise
                ray.kill(worker)
                time.sleep(0.5)

    def drop(self, index: int) -> None:
        ray.kill(self.nodes.pop(index).worker)

    def close(self) -> None:
        for answer in [node.worker.close.remote() for node in self.nodes.values()]:
            with suppress(RayError):
                if place := ray.get(answer, timeout=15):
                    self._notify(f"the job wrote files in its working directory; they are in {place}")
        ray.util.remove_placement_group(self._group)

    def _start_worker(self, index: int) -> Any:
        cpus, gpus = int(self._bundles[index]["CPU"]), self._bundles[index].get("GPU", 0)
        strategy = PlacementGroupSchedulingStrategy(self._group, placement_group_bundle_index=index)
        actor: Any = ray.remote(Worker)
        options = actor.options(num_cpus=cpus, num_gpus=gpus, scheduling_strategy=strategy)
        return options.remote(self._launch, index, cpus)

    def _wait_for(self, answers: list[Any]) -> None:
        """Waits `--wait` for room, and then a while longer for workers that have room to start."""
        wait, began, told = self._launch.job.wait, time.monotonic(), False
        while ray.wait(answers, num_returns=len(answers), timeout=0.5)[1]:
            waited = time.monotonic() - began
            state = ray.util.placement_group_table(self._group)["state"]
            placed = state == "CREATED" or self._launch.address is None
            if waited > wait + ANSWER_SECONDS and placed:
                raise LaunchError(f"Ray found room, but had not started the workers after {waited:.0f} s")
            if placed:
                continue
            if waited > wait:
                raise LaunchError(f"no room after {wait:g} s (see --wait): {self._shortage()}")
            if waited > 2 and not told:
                self._notify(f"waiting up to {wait:g} s for room: {self._shortage()}")
                told = True

    def _shortage(self) -> str:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        free = _amounts(ray.available_resources())
        return f"the job needs {_shapes(self._bundles)}; the cluster has {_shapes(nodes)}, and {free} free"

    def _ship(self, nodes: list[Node]) -> None:
        ours = shipping.fingerprint(self._launch)
        apart = [node for node in nodes if ours is None or node.info.fingerprint != ours]
        ray.get([node.worker.receive.remote(self._parcel) for node in apart], timeout=10 * ANSWER_SECONDS)

    @cached_property
    def _parcel(self) -> Any:
        return ray.put(shipping.pack(self._launch))


def _bundles(launch: Launch) -> list[dict[str, float]]:
    """A CPU for each rank, and a GPU if any are to be had. On this machine, ranks may outnumber cores."""
    job = launch.job
    insist = job.device == "cuda" and launch.address is not None  # a cluster may yet add GPU nodes
    gpus = insist or (job.device != "cpu" and ray.cluster_resources().get("GPU", 0) > 0)
    cpus = [1 if launch.address is None else ranks for ranks in job.layout]
    return [{"CPU": cpu, **({"GPU": n} if gpus else {})} for cpu, n in zip(cpus, job.layout, strict=True)]


def _amounts(resources: dict[str, float]) -> str:
    gpus = f" and {count(resources['GPU'], 'GPU')}" if resources.get("GPU") else ""
    return count(resources.get("CPU", 0), "CPU") + gpus


def _shapes(nodes: list[dict[str, float]]) -> str:
    shapes = [_amounts(node) for node in nodes]
    return ", ".join(f"{count(shapes.count(shape), 'node')} with {shape}" for shape in dict.fromkeys(shapes))
