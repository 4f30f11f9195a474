"""The driver's decisions, at moments that real processes seldom hit."""

import pytest

from gradhooks.elastic.coordinator import Replacements
from gradhooks.elastic.protocol import NO_STATE, Cause, Order, Stage, Status, Verdict
from gradhooks.elastic.roster import Roster


class Job:
    def __init__(self, ranks, least=1):
        self.notes, self.changes, self.now = [], [], 1000.0
        self.roster = Roster(least, 60, 100, self.notes.append, self.changes.append)
        self.seats = [self.roster.admit(f"host{number}") for number in range(ranks)]
        self.say(Stage.WAITING, steps=0)
        self.say(Stage.TRAINING)

    @property
    def view(self):
        return self.roster.view

    def say(self, stage, seats=None, **fields):
        fields |= {"stage": stage, "generation": self.view.generation}
        seats = seats or self.roster.members or self.seats
        self.roster.update({seat.number: seat.status._replace(**fields) for seat in seats}, self.now)

    def wait(self, seconds):
        self.now += seconds
        self.roster.update({}, self.now)

    def lose(self, number):
        self.roster.put_out(self.seats[number], "was killed", self.now)
        self.wait(0)

    def add(self, host="new"):
        self.seats.append(self.roster.admit(host))
        self.roster.update({self.seats[-1].number: Status(0, Stage.WAITING, NO_STATE)}, self.now)

    def regroup(self, *progress):
        self.say(Stage.STOPPED)
        for seat, (steps, settled) in zip(self.roster.members, progress, strict=True):
            self.say(Stage.WAITING, [seat], steps=steps, settled=settled)


def test_no_rank_aborts_until_all_have_stopped():
    job = Job(3)
    job.lose(0)
    job.say(Stage.STOPPED, [job.seats[1]])
    assert job.view.order is Order.STOP
    job.say(Stage.STOPPED, [job.seats[2]])
    assert job.view.order is Order.ABORT


@pytest.mark.parametrize(
    ("progress", "source", "behind"),
    [
        ([(7, True), (8, False), (7, True)], 1, [0, 2]),
        ([(8, False), (8, True), (8, True)], 1, [0]),
        ([(8, False), (8, False), (8, False)], 0, [1, 2]),
        ([(8, True), (8, True), (8, True)], 0, []),
    ],
)
def test_the_state_comes_from_a_survivor_that_is_furthest_on(progress, source, behind):
    job = Job(4)
    job.lose(0)
    job.regroup(*progress)
    assert (job.view.members, job.view.source, job.view.behind) == ([1, 2, 3], source, behind)


def test_a_rank_with_no_state_never_trains_on_alone():
    job = Job(1)
    job.add()
    job.lose(0)
    assert job.view.order is Order.FAIL and "held the job's state is gone" in job.view.reason


def test_a_draining_node_hands_the_state_on_before_it_leaves():
    job = Job(1)
    job.roster.drain(job.seats, job.now)
    job.wait(5)
    assert job.view.order is Order.TRAIN
    job.add()
    job.regroup((9, True))
    assert (job.view.members, job.view.behind) == ([0, 1], [1])
    job.say(Stage.TRAINING, steps=9)
    job.regroup((10, True), (10, True))
    assert job.view.members == [1] and job.seats[0].verdict is Verdict.LEAVE


def test_below_the_least_it_waits_says_so_and_then_fails():
    job = Job(2, least=2)
    job.lose(1)
    job.regroup((5, True))
    job.wait(99)
    assert job.view.order is Order.ABORT and "99 of 100 s so far: there are 1 of the 2" in job.notes[-1]
    job.wait(2)
    assert job.view.order is Order.FAIL and job.changes[0]["seconds"] is None


def test_a_runtime_error_is_the_scripts_only_if_no_rank_was_lost():
    for is_lost, order in [(True, Order.TRAIN), (False, Order.FAIL)]:
        job = Job(2)
        job.say(Stage.STOPPED, [job.seats[0]], error="RuntimeError: closed", cause=Cause.UNCLEAR)
        if is_lost:
            job.lose(1)
        job.regroup(*[(5, True)] * (2 - is_lost))
        assert job.view.order is order


def test_connections_that_keep_failing_end_the_job():
    job = Job(2)
    for _ in range(3):
        assert job.view.order is Order.TRAIN
        job.say(Stage.STOPPED, error="RankLostError: no route")
        job.regroup((0, True), (0, True))
    assert "3 tries made no step: RankLostError: no route" in job.view.reason


def test_a_place_is_given_up_after_false_starts_or_many_failures():
    limits = Replacements()
    assert [bool(limits.refusal("a", stepped, 0)) for stepped in (0, 0, 1, 0, 0, 0)] == [False] * 5 + [True]
    assert [bool(limits.refusal("b", True, 60 * n)) for n in range(12)] == [False] * 11 + [True]
    assert not any(limits.refusal("c", True, 600 * n) for n in range(100))


@pytest.mark.parametrize("blamed", [[], [0], [0, 1, 2]])
def test_a_stall_costs_the_time_since_the_wait_began_however_many_ranks_it_is_blamed_on(blamed):
    job = Job(4)
    began, waiting = job.now, job.seats[len(blamed) :]
    job.wait(60)
    job.say(Stage.STOPPED, waiting, error="StallError: no answer", cause=Cause.PEER, blames=blamed)
    job.wait(3)
    job.regroup(*[(5, True)] * len(waiting))
    job.say(Stage.TRAINING, error="")
    (change,) = job.changes
    assert (change["time"], change["seconds"], len(change["left"])) == (began, 63, len(blamed))
