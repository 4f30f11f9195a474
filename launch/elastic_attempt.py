"""One attempt at an elastic job: starts and ends processes as the roster decides."""

import json
import math
import re
import signal
import time
from contextlib import closing
from dataclasses import replace

import ray

from gradhooks.elastic.coordinator import Coordinator, Replacements
from gradhooks.elastic.protocol import Order, Stage, Verdict
from gradhooks.elastic.roster import Roster, Seat
from gradhooks.telemetry.folder import MEMBERSHIP
from gradhooks.telemetry.records import ChangeRecord

from . import environment
from .blame import Exit, LostNode
from .cluster import BOOT_SECONDS
from .driver import POLL_SECONDS, Driver
from .node import Update
from .pool import Pool
from .ray_attempt import Attempt
from .spec import LaunchError

_STEP_RECORD = re.compile(rb'"kind": ?"step"')


class ElasticAttempt(Attempt):
    """Until all first ranks have reached `elastic.run`, a failure ends it as it ends any attempt."""

    def __init__(self, driver: Driver, placement: Pool) -> None:
        super().__init__(driver, placement)
        job, ip = driver.launch.job, ray.util.get_node_ip_address()
        self._pool, self._ranks, self._replacements = placement, job.layout[0], Replacements()
        least, wait = (job.least_nodes or 1) * self._ranks, job.wait or BOOT_SECONDS
        self._roster = Roster(least, driver.launch.abort_after, wait, driver.notify, self._record)
        self._coordinator = Coordinator(self._roster, ip, environment.reachable_name(ip))
        self._running: dict[int, tuple[int, int]] = {}  # by member: its node and its local rank
        self._places: list[dict[str, str]] = []  # the variables of each local rank that joins
        self._ended: set[int] = set()  # members that have been sent a signal
        self._spare_places = (len(job.layout) - (job.least_nodes or 1)) * self._ranks
        self._can_grow, self._has_quit, self._over_at = True, False, 0.0
        self._has_said_not_elastic = False
        self._first_exit: Exit | None = None
        self._late_loss: LostNode | None = None  # after training, where the script may not need that rank

    def run(self, run_id: str) -> None:
        with closing(self._coordinator):
            super().run(run_id)
        self._note_failure()
        # A script that has raised an error may have been on its way to `elastic.run`.
        if self._first_exit and self._first_exit.code <= 0 and self._driver.interrupt() is None:
            self._say_if_not_elastic("the script has ended without calling elastic.run")

    def _say_if_not_elastic(self, evidence: str) -> None:
        roster = self._roster
        if self._has_said_not_elastic or roster.has_begun:
            return
        if all(seat.status.stage is Stage.STARTING for seat in roster.seats.values()):
            self._has_said_not_elastic = True
            self._driver.notify(
                f"warning: this job is not elastic, although --nnodes is a range: {evidence}. Outside "
                "elastic.run, a lost rank ends the job and no node can join. Pass the training loop to "
                "gradhooks.elastic.run, or give --nnodes one number."
            )

    def _rest(self, is_busy: bool) -> None:
        self._coordinator.serve(0 if is_busy else POLL_SECONDS)

    def _start(self, run_id: str) -> None:
        nodes = sorted(self._pool.nodes)
        if shared := self._shared_variables(run_id, nodes[0]):
            layout = [self._ranks] * len(nodes)
            own = [[*environment.rank_variables(layout, n, shared).values()] for n in range(len(nodes))]
            self._places = [each | {"MASTER_ADDR": environment.loopback_name()} for each in own[0]]
            for index, places in zip(nodes, own, strict=True):
                self._start_node(index, places)

    def _start_node(self, index: int, places: list[dict[str, str]]) -> None:
        ranks = dict(self._admit(index, variables) for variables in places)
        self._calls[self._pool.nodes[index].worker.start.remote(ranks)] = index
        self._heard[index] = time.time()

    def _admit(self, index: int, variables: dict[str, str]) -> tuple[int, dict[str, str]]:
        seat, more = self._coordinator.admit(self._pool.nodes[index].host)
        self._running[seat.number] = index, int(variables["LOCAL_RANK"])
        return seat.number, variables | more

    def _seats_on(self, index: int) -> list[Seat]:
        return [self._roster.seats[number] for number, (node, _) in self._running.items() if node == index]

    def _steer(self) -> tuple[int, float] | None:
        """Acts on the roster's verdicts, and on nodes that come and go. Returns any order to stop."""
        roster, grace = self._roster, self._driver.launch.job.shutdown_timeout
        if not roster.has_begun:
            return super()._steer()
        for number, (index, _) in self._running.items():
            verdict, is_idle = (
                roster.seats[number].verdict,
                roster.is_over and number not in roster.view.members,
            )
            if number not in self._ended and (verdict is not Verdict.STAY or is_idle):
                self._ended.add(number)
                self._pool.nodes[index].worker.stop.remote(
                    signal.SIGKILL, grace * (verdict is Verdict.LEAVE), number
                )
        if roster.is_over:  # after a failure the ranks raise by themselves, and need time to say why
            self._over_at = self._over_at or time.time()
            if roster.view.order is Order.FINISH or time.time() > self._over_at + grace:
                self._note_failure()
            return None
        draining = self._pool.draining()
        for index, node in list(self._pool.nodes.items()):
            if index not in self._calls.values():
                self._pool.release(index, for_good=node.id not in self._pool.deadlines)
            elif node in draining:
                roster.drain(self._seats_on(index), time.time())
                deadline = self._pool.deadlines[node.id] / 1000
                if roster.depends_on_draining_nodes and 0 < deadline < time.time() + grace + 5:
                    return self._drain_order(draining)  # so that the script can write a checkpoint
        self._grow()
        return None

    def _grow(self) -> None:
        try:
            for index in self._pool.grow() if self._can_grow else ():
                self._driver.notify(f"{self._pool.nodes[index].host} is starting up, to join the job")
                self._start_node(index, self._places)
        except LaunchError as error:
            self._can_grow = False
            self._driver.notify(f"no more nodes will join: {error}")

    def _note_failure(self) -> None:
        """A rank's own traceback goes before this, if there is one."""
        view, late, lost = self._roster.view, self._late_loss, self._driver.lost
        if view.order is Order.FAIL and not self._has_quit and not lost:
            lost.append(LostNode(view.reason, math.inf))
        elif late and self._calls and time.time() > late.time + self._driver.launch.abort_after and not lost:
            lost.append(late)

    def _has_ended(self, index: int, update: Update) -> bool:
        return update.done and not self._seats_on(index)

    def _relay(self, index: int, update: Update) -> None:
        roster, abort_after = self._roster, self._driver.launch.abort_after
        self._driver.collector.add(update.telemetry, node=index)
        if not roster.has_begun and any(map(_STEP_RECORD.search, update.telemetry.values())):
            self._coordinator.serve(0)  # a rank may have reached `elastic.run` since the last look
            self._say_if_not_elastic("the script is training, and has not called elastic.run")
        self._first_exit = self._first_exit or min(update.exits, key=lambda each: each.time, default=None)
        why, since = f"was frozen for {abort_after:g} s", time.time() - abort_after
        frozen = [number for number in update.frozen if not self._absorbs(roster.seats[number], why, since)]
        exits = [replace(each, rank=self._rank_of(each.rank)) for each in update.exits if self._counts(each)]
        lines = [replace(each, rank=self._rank_of(each.rank)) for each in update.lines]
        self._driver.relay(Update(lines, {}, exits, frozen, update.done))

    def _rank_of(self, number: int) -> int:
        rank = self._roster.seats[number].rank
        return number if rank is None else rank

    def _absorbs(self, seat: Seat, why: str, since: float) -> bool:
        """Takes a process out of the job. False if that is the end of the attempt."""
        roster = self._roster
        if not roster.has_begun:
            return False
        if seat not in roster.members and roster.is_over:
            return True
        if roster.is_over and (seat.rank == 0 or roster.view.order is Order.FAIL):
            return False
        if roster.is_over:
            self._late_loss = self._late_loss or LostNode(
                f"rank {seat.rank} on {seat.host} {why}", time.time()
            )
        roster.put_out(seat, why, since)
        return True

    def _counts(self, ended: Exit) -> bool:
        """Notes an exit, and says whether it is part of the attempt's outcome."""
        roster, (index, place) = self._roster, self._running.pop(ended.rank)
        seat, is_stopping = roster.seats[ended.rank], self._driver.stop_order() is not None
        by_itself = (ended.code >= 0 or is_stopping) and (seat in roster.members or not roster.has_begun)
        if by_itself or not self._absorbs(seat, ended.how, time.time()):
            self._has_quit |= not roster.is_over
            roster.fail(f"rank {self._rank_of(seat.number)} {ended.how}")
            return True
        node = self._pool.nodes[index]
        if roster.is_over or is_stopping or node.id in self._pool.deadlines:
            return False
        if refusal := self._replacements.refusal((node.id, place), seat.status.has_stepped, time.time()):
            self._driver.notify(f"local rank {place} on {node.host} is not replaced again: {refusal}")
            self._spare_places -= 1
            if self._spare_places < 0 and self._driver.launch.address is None:  # no other node can come
                roster.fail(f"too few ranks are left, since on {node.host} {refusal}")
        else:
            node.worker.add.remote(dict([self._admit(index, self._places[place])]))
        return False

    def _lose(self, index: int, reason: str) -> None:
        seats, since = self._seats_on(index), self._heard[index]
        for seat in seats:
            del self._running[seat.number]
        absorbed = [self._absorbs(seat, f"was lost with its node: {reason}", since) for seat in seats]
        if not (self._roster.has_begun and all(absorbed)):
            self._driver.lost.append(LostNode(f"{self._pool.nodes[index].host} was lost: {reason}", since))
        self._pool.drop(index)

    def _record(self, change: ChangeRecord) -> None:
        self._driver.collector.add({MEMBERSHIP: json.dumps(change).encode() + b"\n"})
