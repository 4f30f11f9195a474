"""Joins a Ray cluster, and keeps one worker on each of the job's nodes."""

import logging
import socket
import time
from collections.abc import Callable
from contextlib import chdir, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import ray
from ray._private.state import state  # drain notices and node types have no public call
from ray.exceptions import ActorUnschedulableError, AuthenticationError, RayActorError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from . import embedded, shipping
from .spec import Launch, LaunchError, count
from .worker import Placed, Worker

ANSWER_SECONDS = 60.0  # a node that takes longer over any call is lost
BOOT_SECONDS = 600.0  # for a cloud to start a node


def connect(launch: Launch) -> None:
    address = launch.address
    if address is None:
        address = embedded.start(len(launch.job.layout))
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
        elif reason == "ConnectionError":  # all that Ray 2.52 says of a missing or wrong token
            reason = "it refused. If it wants its token, set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN"
        raise LaunchError(f"cannot join the Ray cluster at {address}: {reason}") from error


def _check_reachable(address: str) -> None:
    """Ray retries a dead address for minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    try:
        socket.create_connection((parts.hostname, parts.port or 0), timeout=10).close()
    except OSError as error:
        raise LaunchError(f"no Ray cluster answers at {address}: {error.strerror or error}") from error


def fitted(launch: Launch) -> Launch:
    """With the device and the ranks of a node chosen by the nodes that the cluster has, or can start."""
    job, size = launch.job, len(launch.job.layout)
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]] + _startable(size)

    def each_has(resource: str) -> float:
        amounts = sorted((node[resource] for node in nodes if node.get(resource)), reverse=True)
        return float(amounts[:size][-1]) if amounts else 0.0

    with chdir(launch.cwd):  # a Job checks its files
        job = job.fitted(each_has("GPU"), each_has("CPU"))
        job = replace(job, device="cuda") if job.device == "auto" and each_has("GPU") else job
    return replace(launch, job=job)


def _startable(most: int) -> list[dict[str, float]]:
    """The resources of the nodes that the autoscaler may start, up to `most` of each type."""
    types = getattr(state.get_cluster_config(), "node_group_configs", [])
    return [dict(kind.resources) for kind in types for n in range(most) if not 0 <= kind.max_count <= n]


def last_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1].strip()


class Placement:
    """One bundle of a placement group for each node. A node keeps its number for the whole job."""

    def __init__(self, launch: Launch, notify: Callable[[str], None]) -> None:
        self._launch, self._notify = launch, notify
        self._bundles = _bundles(launch)
        self._group: Any = None
        self._next_look = 0.0
        self.nodes: dict[int, Placed] = {}
        self.deadlines: dict[str, int] = {}  # of each draining node: Unix time in ms, or 0

    def fill(self, replacing: bool = False) -> None:
        """Starts a worker wherever there is none: on all nodes at first, later on those that were lost."""
        self._next_look = 0.0
        if self.draining():  # Ray would keep the node's bundle there until the node is gone
            self.close()
        self._group = self._group or ray.util.placement_group(self._bundles, strategy="STRICT_SPREAD")
        self._wait = self._patience(replacing)
        missing = [index for index in range(len(self._bundles)) if index not in self.nodes]
        deadline = time.monotonic() + self._wait + ANSWER_SECONDS
        try:
            while len(self.nodes) < len(self._bundles):
                self._start_missing(deadline)
            if self._launch.address is not None:
                self._ship([self.nodes[index] for index in missing])
        except RayError as error:
            reason = last_line(error)
            raise LaunchError(f"cannot start on a node (each needs this gradhooks): {reason}") from error

    def _patience(self, replacing: bool) -> float:
        booting = replacing or len(_startable(2)) > 1  # the head is one of them
        return self._launch.job.wait or (BOOT_SECONDS if booting else 30.0)

    def draining(self) -> list[Placed]:
        """The nodes that Ray is about to take away. It is asked once a second at most."""
        if not self._launch.on_cluster or time.monotonic() < self._next_look:
            return []
        self._next_look, self.deadlines = time.monotonic() + 1, state.get_draining_nodes()
        return [node for node in self.nodes.values() if node.id in self.deadlines]

    def _start_missing(self, deadline: float) -> None:
        workers = {i: self._start_worker(i) for i in range(len(self._bundles)) if i not in self.nodes}
        answers = [worker.describe.remote() for worker in workers.values()]
        self._wait_for(answers)
        for (index, worker), answer in zip(workers.items(), answers, strict=True):
            try:
                self.nodes[index] = Placed(worker, *ray.get(answer))
            except (RayActorError, ActorUnschedulableError) as error:
                # Ray hands work to a dead node until it notices, and only then moves the bundle.
                if getattr(error, "actor_init_failed", False) or time.monotonic() > deadline:
                    raise
                ray.kill(worker)
                time.sleep(0.5)

    def drop(self, index: int) -> None:
        ray.kill(self.nodes.pop(index).worker)

    def close(self) -> None:
        self._close(list(self.nodes.values()))
        if self._group is not None:
            ray.util.remove_placement_group(self._group)
        self._group, self.nodes = None, {}

    def _close(self, nodes: list[Placed]) -> None:
        for answer in [node.worker.close.remote() for node in nodes]:
            with suppress(RayError):
                if place := ray.get(answer, timeout=15):
                    self._notify(f"the job wrote files in its working directory; they are in {place}")

    def _start_worker(self, index: int) -> Any:
        strategy = PlacementGroupSchedulingStrategy(self._group, placement_group_bundle_index=index)
        return self._worker(index, self._bundles[index], scheduling_strategy=strategy)

    def _worker(self, index: int, bundle: dict[str, float], **where: Any) -> Any:
        actor: Any = ray.remote(Worker)
        options = actor.options(num_cpus=bundle["CPU"], num_gpus=bundle.get("GPU", 0), **where)
        return options.remote(self._launch, index, int(bundle["CPU"]))

    def _wait_for(self, answers: list[Any]) -> None:
        """Waits `--wait` for room, and then a while longer for workers that have room to start."""
        wait, began, told, is_local = self._wait, time.monotonic(), -28.0, self._launch.address is None
        while ray.wait(answers, num_returns=len(answers), timeout=0.5)[1]:
            waited = time.monotonic() - began
            placed = is_local or ray.util.placement_group_table(self._group)["state"] == "CREATED"
            if placed and waited > wait + ANSWER_SECONDS:
                raise LaunchError(f"Ray found room, but had not started the workers after {waited:.0f} s")
            if not placed and waited > wait:
                raise LaunchError(f"no room after {wait:g} s (see --wait): {self._shortage()}")
            if not placed and waited > told + 30:
                self._notify(f"waiting for room, {waited:.0f} of {wait:g} s so far: {self._shortage()}")
                told = waited

    def _shortage(self) -> str:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        free = _amounts(ray.available_resources())
        return f"the job needs {_shapes(self._bundles)}; the cluster has {_shapes(nodes)}, and {free} free"

    def _ship(self, nodes: list[Placed]) -> None:
        ours = shipping.fingerprint(self._launch) if nodes else None
        apart = [node for node in nodes if ours is None or node.fingerprint != ours]
        ray.get([node.worker.receive.remote(self._parcel) for node in apart], timeout=10 * ANSWER_SECONDS)

    @cached_property
    def _parcel(self) -> Any:
        return ray.put(shipping.pack(self._launch))


def _bundles(launch: Launch) -> list[dict[str, float]]:
    """On this machine, ranks may outnumber cores, and the nodes split the GPUs with no help from Ray."""
    job = launch.job
    if launch.address is None:
        return [{"CPU": 1} for _ in job.layout]
    each = {"CPU": job.cpus_per_rank} | ({"GPU": 1} if job.device == "cuda" else {})
    return [{name: ranks * amount for name, amount in each.items()} for ranks in job.layout]


def _amounts(resources: dict[str, float]) -> str:
    gpus = f" and {count(resources['GPU'], 'GPU')}" if resources.get("GPU") else ""
    return count(resources.get("CPU", 0), "CPU") + gpus


def _shapes(nodes: list[dict[str, float]]) -> str:
    shapes = [_amounts(node) for node in nodes]
    return ", ".join(f"{count(shapes.count(shape), 'node')} with {shape}" for shape in dict.fromkeys(shapes))
