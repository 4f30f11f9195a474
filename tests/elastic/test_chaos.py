"""Faults at random moments, on real Ray nodes. `CHAOS_SEEDS=0:20` runs those seeds in place of CI's few.

A seed fixes the job's size, the faults and the delays between them. It cannot fix what a rank is doing then.
"""

import json
import random
import signal
import threading
import time
from contextlib import suppress

import psutil
import pytest

from tests.elastic.jobs import SEEDS, TRAIN
from tests.launch.jobs import GRADHOOKS, until

pytestmark = [pytest.mark.slow, pytest.mark.ray, pytest.mark.timeout(600)]
ABORT_AFTER, PATIENCE, FAULTS = 6, 120, 3
MOST_FALSE_STARTS = 2  # one more, and the driver would give up on that place


class Chaos:
    """Harms the processes of a job on this machine, but never the last that holds its state."""

    ACTIONS = ("kill", "kill", "kill", "freeze", "stall")

    def __init__(self, seed, logs):
        self.random, self.logs = random.Random(seed), logs
        self.most = self.random.randint(2, 4)
        self.least = self.random.randint(1, self.most - 1)
        self.ranks = self.random.choice([1, 2]) if self.most == 2 else 1
        self._harmed, self._false_starts, self._timers, self._thaws = set(), 0, [], {}

    def words(self):
        size = [f"--nnodes={self.least}:{self.most}", f"--nproc-per-node={self.ranks}", "--out=run"]
        timing = ["--set=watchdog.warn_after=3", f"--set=watchdog.abort_after={ABORT_AFTER}"]
        loop = [f"--accumulation={self.random.randint(1, 2)}", f"--workers={self.random.choice([0, 0, 1])}"]
        pace = f"--pace={self.random.choice([0.002, 0.01, 0.03])}"
        print(*size, *loop, pace)
        return [*size, *timing, TRAIN, self.logs.folder, *loop, pace, "--validate"]

    def play(self, job, work):
        self.job = job
        self._await(self._known_to_step)
        for moment in self.random.sample(["in validation", "while saving"], 2):
            self._kill_at_end_of_epoch(moment)
        for _ in range(FAULTS):
            moment = self.random.choice(["in a recovery", "in a recovery", "in a join", "in training"])
            action, delay, pick = self.random.choice(self.ACTIONS), self.random.random(), self.random.random()
            self._await_moment(moment)
            time.sleep(0.6 * delay)
            victims = self._await(lambda action=action: self._victims(action))
            victim = victims[int(pick * len(victims))]
            print(f"{time.time():.3f} {moment}: {action} {victim['name']} on {victim['host']}")
            getattr(self, action)(victim)
        for timer in self._timers:
            timer.join()
        since, full = time.time(), self._nodes() * self.ranks
        self._await(
            lambda: any(each["time"] > since and each["world"] >= full for each in self.logs("steps"))
        )
        self.logs.release()

        job.finish()
        print(job.stderr)
        self.logs.assert_validated_as_undisturbed()
        survivors = {each["name"] for each in self._living()} & self._names("enters")
        assert survivors and survivors <= self._names("ends")
        assert "restart" not in job.stderr
        changes = list(map(json.loads, (work / "run" / "membership.jsonl").read_text().splitlines()))
        assert changes[-1]["ranks"] == len(self._names("ends")) and "Membership" in job.stdout

    def _kill_at_end_of_epoch(self, moment):
        """The file keeps each rank that reaches this moment there, until one of them has been killed."""
        self._await(lambda: len({each["name"] for each in self._living()} & self._known_to_step()) > 1)
        since = time.time()
        (self.logs.folder / moment).touch()

        def victims():
            there = {each["name"] for each in self.logs(moment) if each["time"] > since}
            return [each for each in self._victims("kill") if each["name"] in there]

        victim = self._await(victims)[0]
        print(f"{time.time():.3f} {moment}: kill {victim['name']} on {victim['host']}")
        self.kill(victim)
        (self.logs.folder / moment).unlink()

    def kill(self, victim):
        self._harm(victim)
        self._send(victim, signal.SIGKILL)

    def freeze(self, victim):
        for thaw in self._thaws.pop(victim["name"], []):  # or the end of a stall would wake it
            thaw.cancel()
            thaw.join()
        self._harm(victim)
        self._send(victim, signal.SIGSTOP)

    def stall(self, victim):
        """Too short a freeze to be put out for."""
        self._send(victim, signal.SIGSTOP)
        thaw = self._later(1, lambda: self._send(victim, signal.SIGCONT))
        self._thaws.setdefault(victim["name"], []).append(thaw)

    def _nodes(self):
        """That the job must grow to, once it is left alone."""
        return self.most

    def _send(self, victim, number):
        with suppress(psutil.NoSuchProcess):
            if (process := psutil.Process(victim["pid"])).environ().get("TEST_MARK") == self.job.mark:
                process.send_signal(number)

    def _later(self, seconds, function):
        self._timers.append(threading.Timer(seconds, function))
        self._timers[-1].start()
        return self._timers[-1]

    def _harm(self, *victims):
        self._false_starts += not {each["name"] for each in victims} <= self._known_to_step()
        self._harmed |= {each["name"] for each in victims}

    def _names(self, event):
        return {each["name"] for each in self.logs(event)}

    def _known_to_step(self):
        """The driver hears of a rank's first step a moment after it, so that one alone does not count."""
        first, steps = {}, self.logs("steps")
        return {e["name"] for e in steps if e["time"] > first.setdefault(e["name"], e["time"]) + 0.5}

    def _living(self):
        return [each for each in self.logs("starts") if each["name"] not in self._harmed]

    def _victims(self, action):
        living = self._living()
        holders, stepped = self._names("enters") - self._harmed, self._known_to_step()
        return [
            each
            for each in living
            if holders - {other["name"] for other in self._struck_with(each, action)}
            and (each["name"] in stepped or self._false_starts < MOST_FALSE_STARTS)
        ]

    def _struck_with(self, victim, action):
        return [victim]

    def _await_moment(self, moment):
        since = time.time()
        if moment == "in training":
            self._await(lambda: self.logs("steps")[-1]["time"] > since)
        elif moment == "in a join":
            self._await(lambda: self.logs("is ready")[-1]["time"] > since or time.time() > since + 8)

    def _await(self, condition):
        self._deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            assert self.job.process.poll() is None and time.monotonic() < self._deadline, self._said()
            time.sleep(0.05)
        return result

    def _said(self):
        return self.job.stderr[-8000:]


class ClusterChaos(Chaos):
    """Also adds, drains, cuts off and powers off whole nodes."""

    ACTIONS = ("kill", "freeze", "stall", "add", "power_off", "power_off", "drain", "cut_off")

    def __init__(self, seed, logs, cluster, start):
        super().__init__(seed, logs)
        self._cluster, self._start, self._gone = cluster, start, set()
        for _ in range(self.random.randint(max(2, self.least), self.most)):
            self.add()
        until(lambda: self._replace_nodes_that_did_not_boot() or self._are_up())

    def _are_up(self):
        names = set(self._cluster.workers) - self._gone
        return all("Ray runtime started" in (self._cluster.folder / f"{n}.log").read_text() for n in names)

    def add(self, victim=None):
        if len(self._cluster.workers) - len(self._gone) < 4:
            self._cluster.add_worker()

    def power_off(self, victim):
        self._give_up(victim["host"])
        self._cluster.workers[victim["host"]].power_off()

    def drain(self, victim):
        self._give_up(victim["host"])
        self._start(*self._cluster.drain(victim["host"]), env=self._cluster.environment()).finish()

    def cut_off(self, victim):
        """Its ranks live on and hear nothing, and are back for a moment when the job has gone on."""
        self._give_up(victim["host"])
        link, host = f"ip link set {victim['host']}", self._cluster.workers[victim["host"]]
        self._cluster.head.shell(f"{link} down")

        def come_back_and_go():
            self._cluster.head.shell(f"{link} up")
            time.sleep(3)
            host.power_off()

        self._later(2 * ABORT_AFTER, come_back_and_go)

    def _give_up(self, host):
        self._harm(*(each for each in self._living() if each["host"] == host))
        self._gone.add(host)
        if self._nodes() < max(2, self.least):
            self.add()

    def _nodes(self):
        return min(len(self._cluster.workers) - len(self._gone), self.most)

    def _await(self, condition):
        return super()._await(lambda: self._replace_nodes_that_did_not_boot() or condition())

    def _replace_nodes_that_did_not_boot(self):
        """On a busy machine, `ray start` may give up waiting for its own processes."""
        for name in set(self._cluster.workers) - self._gone:
            if "timed out during startup" in (self._cluster.folder / f"{name}.log").read_text():
                self._gone.add(name)
                self.add()
                self._deadline = time.monotonic() + PATIENCE

    def _said(self):
        logs = [
            f"{path.name}: {path.read_text()[-300:]}" for path in self._cluster.folder.glob("worker*.log")
        ]
        return "\n".join([super()._said(), *logs])

    def _living(self):
        self._harmed |= {each["name"] for each in self.logs("starts") if each["host"] in self._gone}
        return super()._living()

    def _struck_with(self, victim, action):
        whole_node = action in ("power_off", "drain", "cut_off")
        return [each for each in self._living() if each["host"] == victim["host"]] if whole_node else [victim]

    def _send(self, victim, number):
        if (host := self._cluster.workers[victim["host"]]).on:
            host.shell(f"kill -{number:d} {victim['pid']} || true")


@pytest.mark.parametrize("seed", SEEDS)
def test_on_the_embedded_cluster(seed, device, logs, start, work):
    chaos = Chaos(f"{seed} {device}", logs)
    logs.hold()
    env = {"CUDA_VISIBLE_DEVICES": None} if device == "cuda" else {}
    chaos.play(start(*GRADHOOKS, "run", f"--device={device}", *chaos.words(), env=env), work)
    assert {each["device"] for each in logs("enters")} == {device}


@pytest.mark.parametrize("seed", SEEDS)
def test_on_separate_hosts(seed, cluster, logs, start, work):
    chaos = ClusterChaos(seed, logs, cluster, start)
    logs.hold()
    words = [*GRADHOOKS, "run", f"--address={cluster.address}", *chaos.words()]
    chaos.play(start(*cluster.head.enter(work), *words, env=cluster.token), work)
