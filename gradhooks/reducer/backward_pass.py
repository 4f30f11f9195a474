"""One synchronised backward, over every wrapper that it touches.

All ranks share one queue of buckets, and each launches some prefix of it while backward runs. At the end a
control round says how far each got and what each holds. Everything after that is decided from those reports
alone, so every rank makes the same calls, whatever its own backward did, and even if it raised.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from gradhooks._torch.ddp import plain_torch
from gradhooks.bucket import Bucket
from gradhooks.errors import BackwardError, GradhooksError, MismatchError, name_ranks
from gradhooks.reducer.agreement import contrast
from gradhooks.reducer.replica import Replica
from gradhooks.reducer.turn import Turn
from gradhooks.session import Session
from gradhooks.tracing import trace

Reports = Sequence[Mapping[str, Any]]


class BackwardPass:
    def __init__(
        self, session: Session, replicas: dict[int, Replica], expected: Sequence[int], joining: bool
    ) -> None:
        """`expected` are the numbers of the wrappers whose buckets may leave early, in that order."""
        self._session, self._replicas, self._joining = session, replicas, joining
        overlapping = [replicas[number] for number in expected if replicas[number].outlet.overlaps]
        self._queue = [(replica, bucket) for replica in overlapping for bucket in replica.gradients.queue]
        self._launched = 0
        self._turns: dict[Replica, Turn] = {}
        self.failure: str | None = None
        self.standing_in = False  # this rank has joined, and contributes zeros
        self.divide_by_active = False
        self.delivers = True  # False: leave `.grad` unset, since the user may already have cleared it
        self.order: list[int] = []  # once over: the wrappers that took part, as all ranks agree

    def enter(self, replica: Replica, in_backward: bool = True) -> None:
        if replica in self._turns:
            return
        if self.standing_in:
            for hook in replica.gradients.hooks:
                hook.parameter.grad = None
        self._turns[replica] = Turn(replica, in_backward, self._joining)

    def advance(self, only_full: bool = True) -> None:
        """Launch from the head of the queue, up to the first bucket that is not ready."""
        while self._launched < len(self._queue):
            replica, bucket = self._queue[self._launched]
            if replica not in self._turns or replica.stale or (only_full and bucket.pending):
                return
            self._launch(replica, bucket, in_backward=only_full)

    def finish(self) -> None:
        """Collective. On return each `.grad` is the mean, or every rank has raised."""
        completed = measured = False
        try:
            with trace("gradhooks.wait"), plain_torch():
                for turn in self._turns.values():
                    turn.backward_ended()
                reports = self._reduce()
            failed = {rank: report["failure"] for rank, report in enumerate(reports) if report["failure"]}
            completed, measured = not failed, not any(report["standing_in"] for report in reports)
        finally:
            turns = self._in_order()
            for turn in turns:
                turn.close(completed, measured)
        self._session.watchdog.steps += completed
        if failed and self.failure is None:
            raise BackwardError(f"backward raised on {name_ranks(failed)}: {next(iter(failed.values()))}")
        if completed:
            # Bucket hooks run last, so that one that raises cannot make this rank miss a round.
            calls = [call for turn in turns for call in turn.bucket_hook_calls()]
            for turn in turns:
                turn.review(measured)
            for call in calls:
                call()

    def _reduce(self) -> Reports:
        try:
            self.advance(only_full=False)
            while not self._are_final(
                reports := self._session.control.meet("the end of backward", self._report())
            ):
                pass
            active = [rank for rank, report in enumerate(reports) if not report["standing_in"]]
            turns = self._in_order()
            for turn in turns:
                turn.send_rest([dict(report["models"])[turn.replica.number] for report in reports], active[0])
            self._session.join_lanes()
        except GradhooksError:
            raise
        except BaseException as error:  # such as running out of memory here: the peers cannot be followed
            self._session.fail(error)
            raise
        for turn in turns if self.delivers else ():
            turn.deliver(len(reports) / len(active) if self.divide_by_active else 1.0)
        self.order = [number for number, _ in reports[active[0]]["models"]]
        return reports

    def _report(self) -> dict[str, Any]:
        known = [
            (replica.number, turn) for replica, turn in self._turns.items() if replica.number is not None
        ]
        return {
            "launched": self._launched,
            "failure": self.failure,
            "standing_in": self.standing_in,
            "models": [[number, turn.report()] for number, turn in known],
            "copies": len(self._turns) - len(known),
            "gone": [number for number, replica in self._replicas.items() if replica.gone],
        }

    def _are_final(self, reports: Reports) -> bool:
        """If the ranks do not yet cover the same, agreed models, bring them closer and say so."""
        self._catch_up(max(report["launched"] for report in reports))
        covered = [{number for number, _ in report["models"]} for report in reports]
        wanted = set().union(*covered)
        self._forget_deleted(reports, wanted)
        if any(numbers != wanted for numbers in covered):
            for number in sorted(wanted):
                self._stand_by(self._replicas[number])
            return False
        changed = {number for report in reports for number, model in report["models"] if model is None}
        copies = [report["copies"] for report in reports]
        if not changed and not any(copies):
            return True
        self._session.join_lanes()
        if len(set(copies)) > 1:
            raise MismatchError(
                f"a copy of a DataParallel must be trained on all ranks or on none, and the number of "
                f"copies in this backward is {contrast(copies)}. Evaluate a copy under torch.no_grad()."
            )
        for turn in self._in_order():
            if turn.replica.number is None or turn.replica.number in changed:
                turn.replica.agree()
                turn.start(in_backward=False)
                turn.backward_ended()
        return False

    def _catch_up(self, target: int) -> None:
        """Match what any rank has launched. The queue ends there; the rest is sent by the reports."""
        while self._launched < target:
            replica, bucket = self._queue[self._launched]
            if not replica.gone:
                self._stand_by(replica)
            if replica.gone or replica.stale:  # an error follows, but the peers' transfer must end first
                bucket.fill_with_zeros()
            self._launch(replica, bucket)
        del self._queue[target:]

    def _stand_by(self, replica: Replica) -> None:
        """Take part for a wrapper that this rank's backward never reached."""
        if replica not in self._turns:
            self.enter(replica, in_backward=False)
            self._turns[replica].backward_ended()

    def _forget_deleted(self, reports: Reports, wanted: set[int]) -> None:
        for rank, report in enumerate(reports):
            if wanted.intersection(report["gone"]):
                self._session.join_lanes()
                raise MismatchError(
                    f"rank {rank} has deleted a DataParallel that its peers are still training"
                )
        for number in set(reports[0]["gone"]).intersection(*(report["gone"] for report in reports)):
            del self._replicas[number]

    def _launch(self, replica: Replica, bucket: Bucket, in_backward: bool = False) -> None:
        with trace("gradhooks.launch", bucket.index):
            replica.send(bucket, in_backward)
        self._launched += 1

    def _in_order(self) -> list[Turn]:
        return sorted(self._turns.values(), key=lambda turn: turn.replica.sort_key)
