"""One synchronised backward, over every wrapper that it touches.

While backward runs, hooks launch buckets from a queue that all ranks share. At its end each rank launches the
rest of that queue, and one control round merges the ranks' reports. Everything after that is decided from the
merged report alone, so every rank makes the same calls, whatever its own backward did, and even if it raised.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any

from gradhooks._torch.ddp import plain_torch
from gradhooks.comm.communicator import Communicator
from gradhooks.comm.waits import Fault
from gradhooks.errors import BackwardError, GradhooksError, MismatchError, UnsupportedError
from gradhooks.reducer.interfaces import PassObserver, ReducedModule
from gradhooks.reducer.launch_queue import LaunchQueue
from gradhooks.reducer.module_backward import ModuleBackward
from gradhooks.reducer.origin import find_stray
from gradhooks.reducer.reports import RankReport, Weighted, merge_reports
from gradhooks.reducer.weighting import MIXED
from gradhooks.tracing import trace


class Phase(Enum):
    COMPUTING = auto()
    """Autograd is running, and hooks launch buckets."""
    REPORTING = auto()
    """The ranks find out what each of them has done."""
    FINISHING = auto()
    """The last transfers are under way."""
    DONE = auto()
    """Each `.grad` is the mean of what the ranks had."""


class Role(Enum):
    TRAINING = auto()
    TRAINING_IN_JOIN = auto()
    JOINED = auto()
    """This rank has run out of batches, and contributes zeros."""


class BackwardPass:
    def __init__(
        self,
        comm: Communicator,
        replicas: Mapping[int, ReducedModule],
        expected: Sequence[int],
        lock: threading.RLock,
        role: Role,
        make_observer: Callable[[Any], PassObserver],
        captured: bool = False,
        wants_pause: bool = False,
    ) -> None:
        """`expected` are the numbers of the wrappers whose buckets leave before the round, in that order."""
        self.phase, self.captured, self._wants_pause = Phase.COMPUTING, captured, wants_pause
        self.report: RankReport | None = None  # the final merge
        self._comm, self._replicas, self._role, self._make_observer = comm, replicas, role, make_observer
        reducers = [replicas[number].reducer for number in expected]
        self._queue = LaunchQueue(
            [reducer for reducer in reducers if reducer.overlaps], lock, comm.waits, captured
        )
        self._modules: dict[ReducedModule, ModuleBackward | None] = {}  # None while the replica is stale
        # Held until the pass is over, so that none is deleted between its report and what follows from that.
        self._wrappers = {replica: replica.wrapper for replica in replicas.values()}
        self._failure: str | None = None

    def enter(self, replica: ReducedModule) -> None:
        if replica in self._modules:
            return
        self._wrappers[replica] = replica.wrapper
        replica.begin_pass()
        if self._role is Role.JOINED:
            for parameter in replica.reducer.parameters:
                parameter.grad = None
        self._start(replica)

    def note_failure(self, message: str) -> None:
        """Backward raises on this rank. The first message stands."""
        self._failure = self._failure or message

    def launch_rest(self) -> None:
        """Once autograd is done. This waits for no peer."""
        if self.phase is not Phase.COMPUTING:
            return
        try:
            with plain_torch():
                for module in filter(None, self._modules.values()):
                    module.backward_ended()
                self._queue.launch_rest()
        except BaseException as error:
            self._comm.fail(error)
            raise
        self.phase = Phase.REPORTING

    def finish(self, divide_by_active: bool, sets_gradients: bool = True) -> None:
        """Collective. On return each `.grad` is the mean, or every rank has raised."""
        try:
            with trace("gradhooks.wait"), plain_torch():
                self._reduce(divide_by_active, sets_gradients)
        finally:
            report = self.report if self.phase is Phase.DONE else None
            completed, measured = bool(report and not report.failed), bool(report and not report.joined)
            for replica, module in self._modules.items():
                if module is not None:
                    assert replica.number is not None
                    module.close(report.module(replica.number) if report and completed else None, measured)
                elif replica.number is not None:
                    replica.reducer.readiness.stop(learn=False)
                replica.end_pass(counts=completed and not self.captured)
        assert report is not None
        if completed:
            self._conclude(report, measured)
        elif self._failure is None:
            ranks = self._comm.members.name(*report.failed)
            raise BackwardError(f"backward raised on {ranks}: {report.failure[1]}")

    def release(self) -> None:
        """A device's autograd thread may keep this object for a while after backward has returned."""
        self._wrappers, self._modules = {}, {}

    def _start(self, replica: ReducedModule) -> None:
        self._modules[replica] = None
        if replica.is_stale:
            if replica.number is not None:
                replica.reducer.readiness.hold_back()
            return
        in_backward = self.phase is Phase.COMPUTING
        module = self._modules[replica] = ModuleBackward(
            replica, self._queue, in_backward, self._make_observer(replica), self._role is Role.JOINED
        )
        if not in_backward:
            module.backward_ended()

    def _reduce(self, divide_by_active: bool, sets_gradients: bool) -> None:
        comm = self._comm
        try:
            self.launch_rest()
            while not self._is_final(report := self._exchange_reports()):
                pass
            self.phase, self.report = Phase.FINISHING, report
            if comm.state_server is not None:
                comm.state_server.keep_only(report.wanted)
            root = next(rank for rank in range(comm.world) if rank not in report.joined)
            for number, module in self._in_order():
                module.send_rest(report.module(number), root)
            comm.wait_all()
            for _, module in self._in_order():
                module.complete_reduction()
        except GradhooksError:
            if comm.waits.fault is None:  # every rank has raised it, and the loop may go on
                comm.wait_all()
            raise
        except BaseException as error:  # such as running out of memory here: the peers cannot be followed
            comm.fail(error)
            raise
        factor = comm.world / (comm.world - len(report.joined)) if divide_by_active else 1.0
        for _, module in self._in_order() if sets_gradients else ():
            module.finish_grad_sync(factor)
        self.phase = Phase.DONE

    def _exchange_reports(self) -> RankReport:
        rank, failure = self._comm.rank, self._failure
        modules = {r.number: module for r, module in self._modules.items() if r.number is not None}
        deleted = [number for number, replica in self._replicas.items() if self._is_deleted(replica)]
        mine = RankReport(
            failed=[rank] if failure else [],
            failure=[rank, failure] if failure else [],
            joined=[rank] if self._role is Role.JOINED else [],
            captured=[self.captured],
            order=list(modules),
            on_any=sorted(modules),
            on_all=sorted(modules),
            stale=sorted(number for number, module in modules.items() if module is None),
            copies=[len(self._modules) - len(modules)],
            deleted_on_any=deleted,
            deleted_on_all=deleted,
            modules={str(number): module.report() for number, module in modules.items() if module},
            wanted=self._comm.state_server.wanted() if self._comm.state_server else [],
            pause=self._wants_pause,
        )
        return RankReport(*self._comm.control.all_reduce_object("the end of backward", mine, merge_reports))

    def _is_final(self, report: RankReport) -> bool:
        """If the ranks do not yet cover the same, agreed modules, bring them closer and say so."""
        if len(report.captured) > 1:
            message = "some ranks are capturing this step in a CUDA graph, and others are running it"
            self._comm.waits.fail(Fault(MismatchError, message, []))
            self._comm.waits.raise_fault()
        if lost := set(report.on_any).intersection(report.deleted_on_any):
            has_lost = any(self._is_deleted(self._replicas[number]) for number in lost)
            rank = self._comm.control.all_gather_object("a deleted wrapper", has_lost).index(True)
            who = self._comm.members.name(rank)
            raise MismatchError(f"{who} has deleted a DataParallel that its peers are still training")
        if report.on_any != report.on_all:
            for number in report.on_any:
                self.enter(self._replicas[number])
            return False
        if report.stale or any(report.copies):
            self._agree_on_changes(report)
            return False
        for number, module in self._in_order():
            self._check_weighting(module, report.module(number).weighted)
            if stray := find_stray(report.module(number).origins):
                everyone = self._comm.control.all_gather_object("a stray backward", module.origins)
                who = self._comm.members.name(*(r for r, theirs in enumerate(everyone) if stray[0] in theirs))
                raise MismatchError(
                    f"{who} ran a backward that bypassed the wrapper, {stray[1]}, while its peers were "
                    "training, so this step's gradients are lost. To keep a backward on one rank, run it "
                    "inside `with model.no_sync():`."
                )
        return True

    def _check_weighting(self, module: ModuleBackward, kinds: Sequence[int]) -> None:
        if Weighted.MIXED in kinds:
            raise UnsupportedError(MIXED)
        if len(kinds) > 1:
            everyone = self._comm.control.all_gather_object("weighted losses", module.weighted)
            some, others = (
                self._comm.members.name(*(rank for rank, theirs in enumerate(everyone) if kind in theirs))
                for kind in (Weighted.YES, Weighted.NO)
            )
            raise MismatchError(
                f"the loss is weighted on {some} and not on {others}, so this step's gradients are lost. "
                "Call model.weighted on every rank. To skip a batch, give it a count of 0."
            )

    def _agree_on_changes(self, report: RankReport) -> None:
        self._comm.wait_all()
        if len(report.copies) > 1:
            mine = sum(replica.number is None for replica in self._modules)
            copies = self._comm.members.contrast(
                self._comm.control.all_gather_object("counting copies", mine)
            )
            raise MismatchError(
                f"a copy of a DataParallel must be trained on all ranks or on none, and the number of "
                f"copies in this backward is {copies}. Evaluate a copy under torch.no_grad()."
            )
        for replica in sorted(self._modules, key=lambda replica: replica.sort_key):
            if replica.number is not None and replica.number not in report.stale:
                continue
            if module := self._modules[replica]:  # it has changed on other ranks only
                module.close(None, measured=False)
                self._modules[replica] = None
            replica.agree()  # which names the difference, if there is one to see
            if str(replica.number) in report.modules:
                raise MismatchError(
                    "a model was changed on some ranks only, so this step's gradients are lost"
                )
            self._start(replica)

    def _conclude(self, report: RankReport, measured: bool) -> None:
        # Bucket hooks run last, so that one that raises cannot make this rank miss a round.
        replicas = [self._replicas[number] for number, _ in self._in_order()]
        calls = [
            call
            for replica in replicas
            for call in self._wrapper(replica).calls_after_backward(replica.reducer)
        ]
        for number, module in self._in_order():
            module.observer.conclude(report.module(number), measured)
        for call in calls:
            call()

    def _in_order(self) -> list[tuple[int, ModuleBackward]]:
        numbered = [
            (r.number, module) for r, module in self._modules.items() if r.number is not None and module
        ]
        return sorted(numbered, key=lambda pair: pair[0])

    def _wrapper(self, replica: ReducedModule) -> Any:
        wrapper = self._wrappers[replica]
        assert wrapper is not None
        return wrapper

    def _is_deleted(self, replica: ReducedModule) -> bool:
        return replica.is_deleted or self._wrappers[replica] is None
