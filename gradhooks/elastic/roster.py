"""The driver's side of an elastic job: who is in it, and what they are to do next. It does no I/O."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from gradhooks.elastic.protocol import NO_STATE, Cause, Order, Stage, Status, Verdict, View, connect_seconds
from gradhooks.errors import name_ranks
from gradhooks.telemetry.records import ChangeRecord, Mover

_BLAMED_SECONDS = 2.0  # for a rank that its peers have given up on to answer after all
_SIBLING_SECONDS = 10.0  # that a new rank waits for the others of its node, so that all join at one pause
_MOST_RETRIES = 3  # with no rank lost and no step made
_REMINDER_SECONDS = 30.0


@dataclass(eq=False)
class Seat:
    """What the driver knows of one member."""

    number: int
    host: str
    status: Status = field(default_factory=Status)
    verdict: Verdict = Verdict.STAY
    rank: int | None = None  # its latest
    is_draining: bool = False
    ready_since: float | None = None


class Roster:
    def __init__(
        self,
        least: int,
        abort_after: float,
        wait: float,
        notify: Callable[[str], None],
        record: Callable[[ChangeRecord], None],
    ) -> None:
        """With fewer than `least` ranks the job waits, for `wait` seconds at most. Times are Unix times."""
        self.view = View()
        self.seats: dict[int, Seat] = {}  # of every member there has been
        self._least, self._abort_after, self._wait = least, abort_after, wait
        self._notify, self._record = notify, record
        self._ordered_at = 0.0
        self._broken_at: float | None = None  # when training last stopped, until it goes on
        self._left: list[Mover] = []
        self._joined: list[Seat] = []
        self._short_since: float | None = None
        self._reminded_at = 0.0
        self._retries, self._steps = 0, 0

    @property
    def has_begun(self) -> bool:
        return self.view.generation > 0

    @property
    def is_over(self) -> bool:
        return self.view.order in (Order.FINISH, Order.FAIL)

    @property
    def present(self) -> list[Seat]:
        return [seat for seat in self.seats.values() if seat.verdict is Verdict.STAY]

    @property
    def members(self) -> list[Seat]:
        """Those of the latest generation that are still there."""
        return [
            seat for seat in map(self.seats.__getitem__, self.view.members) if seat.verdict is Verdict.STAY
        ]

    @property
    def depends_on_draining_nodes(self) -> bool:
        return all(seat.is_draining for seat in self.present if seat.status.steps != NO_STATE)

    def admit(self, host: str) -> Seat:
        seat = self.seats[len(self.seats)] = Seat(len(self.seats), host)
        return seat

    def put_out(self, seat: Seat, why: str, since: float) -> None:
        """It is gone, or has to go. `why` follows its name, as in "was killed by SIGKILL"."""
        if seat.verdict is not Verdict.STAY:
            return
        seat.verdict = Verdict.OUT
        if seat.rank is None:
            self._notify(f"a rank that was about to join on {seat.host} {why}")
            return
        self._notify(f"rank {seat.rank} on {seat.host} {why}")
        self._left.append({"rank": seat.rank, "host": seat.host, "why": why})
        self._note_break(since)

    def drain(self, seats: Iterable[Seat], now: float) -> None:
        for seat in seats:
            seat.is_draining = True
            if seat not in self.members:
                self.put_out(seat, "was ended, since Ray is draining its node", now)

    def fail(self, reason: str) -> None:
        if not self.is_over:
            self.view = self.view._replace(order=Order.FAIL, reason=reason)
            self._steps = max([self._steps, *(seat.status.steps for seat in self.members)])
            self._write_change(None)

    def update(self, statuses: Mapping[int, Status], now: float) -> None:
        for number, status in statuses.items():
            seat = self.seats[number]
            seat.status = status
            if status.stage is not Stage.STARTING:
                seat.ready_since = seat.ready_since or now
        before = None
        while before != (before := self.view) and not self.is_over:
            self._decide(now)

    def _decide(self, now: float) -> None:
        order = self.view.order
        if not self.has_begun:
            if all(seat.status.stage is Stage.WAITING for seat in self.present):
                self._form(self.present, now)
        elif order in (Order.TRAIN, Order.PAUSE):
            self._watch_training(now)
        elif order is Order.STOP:
            if self._call_roll((Stage.STOPPED, Stage.WAITING), self._abort_after, now):
                self._give(Order.ABORT, now)
        else:
            patience = max(self._abort_after, connect_seconds(len(self.view.members)) + 5)
            if self._call_roll((Stage.WAITING,), patience, now):
                self._regroup(now)

    def _note_break(self, since: float) -> None:
        self._broken_at = min(self._broken_at or since, since)

    def _give(self, order: Order, now: float) -> None:
        self.view, self._ordered_at = self.view._replace(order=order), now

    def _statuses(self) -> list[Status]:
        """What the members have said in this generation."""
        return [seat.status for seat in self.members if seat.status.generation == self.view.generation]

    def _all_at(self, *stages: Stage) -> bool:
        return sum(status.stage in stages for status in self._statuses()) == len(self.view.members)

    def _watch_training(self, now: float) -> None:
        statuses = self._statuses()
        if len(self.members) < len(self.view.members) or any(status.error for status in statuses):
            stalled = any(status.error.startswith("StallError") for status in statuses)
            self._note_break(now - self._abort_after if stalled else now)
            self._give(Order.STOP, now)
        elif self._all_at(Stage.TRAINING, Stage.FINISHED) and self._broken_at is not None:
            self._write_change(now)
        if self.view.order is Order.STOP:
            return
        if self._all_at(Stage.FINISHED):
            self._give(Order.FINISH, now)
        elif any(status.stage is Stage.STOPPED for status in statuses):
            self._broken_at = self._broken_at or now
            if self._all_at(Stage.STOPPED) or now > self._broken_at + self._abort_after:
                self._give(Order.STOP, now)
        elif self._all_at(Stage.TRAINING) and self._next_members(now) != self.members:
            self._give(Order.PAUSE, now)

    def _call_roll(self, stages: tuple[Stage, ...], patience: float, now: float) -> bool:
        """True once every member is at one of these stages. Those that take too long are put out."""
        blamed = {rank for status in self._statuses() for rank in status.blames}
        missing = [
            seat
            for seat in self.members
            if seat.status.generation != self.view.generation or seat.status.stage not in stages
        ]
        for seat in missing:
            if seat.rank in blamed and now > self._ordered_at + _BLAMED_SECONDS:
                self.put_out(seat, "was put out, since its peers had given up waiting for it", now)
            elif now > self._ordered_at + patience:
                self.put_out(
                    seat, f"was put out, since it had not answered for {patience:g} s", self._ordered_at
                )
        return all(seat.verdict is not Verdict.STAY for seat in missing)

    def _next_members(self, now: float) -> list[Seat]:
        """The oldest come first, so rank 0 stays rank 0 for as long as it lives."""
        starting = {seat.host for seat in self.present if seat.ready_since is None}
        ready = [
            seat
            for seat in self.present
            if seat.ready_since is not None
            and seat.number not in self.view.members
            and not seat.is_draining
            and (seat.host not in starting or now > seat.ready_since + _SIBLING_SECONDS)
        ]
        stays = self.depends_on_draining_nodes  # they have to hand the state on first
        return [seat for seat in self.members if stays or not seat.is_draining] + ready

    def _regroup(self, now: float) -> None:
        if reason := self._reason_to_fail():
            self.fail(reason)
            return
        members = self._next_members(now)
        for seat in [seat for seat in self.members if seat not in members]:
            if any(_progress(other) >= _progress(seat) for other in members):
                self.put_out(seat, "left between two steps, since Ray is draining its node", now)
                seat.verdict = Verdict.LEAVE
            else:
                members.append(seat)
        if len(members) >= self._least:
            self._form(members, now)
            return
        self._short_since = self._short_since or now
        waited, short = (
            now - self._short_since,
            f"{len(members)} of the {self._least} ranks that the job needs",
        )
        if waited > self._wait:
            self.fail(f"after {self._wait:g} s (see --wait) there were still only {short}")
        elif now > self._reminded_at + _REMINDER_SECONDS or not waited:
            self._reminded_at = now
            self._notify(
                f"waiting for more nodes, {waited:.0f} of {self._wait:g} s so far: there are {short}"
            )

    def _reason_to_fail(self) -> str | None:
        if all(seat.status.steps == NO_STATE for seat in self.members):
            return "every rank that held the job's state is gone"
        is_whole = len(self.members) == len(self.view.members)
        failed = [s for s in self.members if s.status.error and s.status.generation == self.view.generation]
        for cause in (Cause.OWN, Cause.UNCLEAR) if is_whole else (Cause.OWN,):
            for seat in failed:
                if seat.status.cause is cause:
                    return f"rank {seat.rank} raised {seat.status.error}"
        steps = max(seat.status.steps for seat in self.members)
        self._retries = self._retries + 1 if is_whole and failed and steps == self._steps else 0
        if self._retries >= _MOST_RETRIES:
            return f"no rank is lost, yet {_MOST_RETRIES} tries made no step: {failed[0].status.error}"
        return None

    def _form(self, members: list[Seat], now: float) -> None:
        source = max(members, key=_progress)
        # Ranks that stopped inside the loop's body may have stopped at different lines of it.
        level = _progress(source) if source.status.settled else None
        behind = [
            rank for rank, seat in enumerate(members) if seat is not source and _progress(seat) != level
        ]
        self._joined += [seat for seat in members if seat.rank is None and self.has_begun]
        for rank, seat in enumerate(members):
            seat.rank = rank
        numbers = [seat.number for seat in members]
        self.view = View(self.view.generation + 1, Order.TRAIN, numbers, members.index(source), behind)
        self._ordered_at, self._short_since, self._steps = now, None, source.status.steps

    def _write_change(self, now: float | None) -> None:
        """Training goes on `now`, or never."""
        began, self._broken_at = self._broken_at, None
        left, joined = self._left, [seat for seat in self._joined if seat.verdict is Verdict.STAY]
        self._left, self._joined = [], []
        if began is None or (now is None and not left):
            return
        ranks, seconds = len(self.members), now and round(now - began, 3)
        movers: list[Mover] = [{"rank": s.rank or 0, "host": s.host, "why": ""} for s in joined]
        self._record(
            ChangeRecord(
                kind="change",
                time=began,
                seconds=seconds,
                step=self._steps,
                ranks=ranks,
                left=left,
                joined=movers,
            )
        )
        if now is not None:
            came = "".join(
                f"{name_ranks(some)} joined on {host}; " for host, some in _by_host(joined).items()
            )
            size = f"{ranks} rank{'s' * (ranks != 1)}"
            self._notify(f"{came}training goes on at step {self._steps} with {size}, {seconds:.1f} s later")


def _progress(seat: Seat) -> tuple[int, int, bool]:
    return seat.status.steps, seat.status.sampled, seat.status.settled


def _by_host(seats: Iterable[Seat]) -> dict[str, list[int]]:
    ranks: dict[str, list[int]] = {}
    for seat in seats:
        ranks.setdefault(seat.host, []).append(seat.rank or 0)
    return ranks
