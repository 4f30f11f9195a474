"""One replica's part in one backward pass."""

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

import torch

from gradhooks.errors import MismatchError
from gradhooks.reducer.agreement import contrast
from gradhooks.reducer.broadcast import signature
from gradhooks.reducer.planner import profile_record
from gradhooks.reducer.remainders import Remainders
from gradhooks.reducer.replica import Replica
from gradhooks.reducer.timeline import Stamps

Reports = Sequence[Mapping[str, Any]]


class Turn:
    def __init__(self, replica: Replica, in_backward: bool, joining: bool) -> None:
        self.replica = replica
        self._wrapper = replica.wrapper  # kept alive until the pass is over
        self._joining = joining
        self._profiled = False
        self._reports: Reports = ()
        self._remainders: Remainders
        replica.look_again()
        self.start(in_backward)

    def start(self, in_backward: bool) -> None:
        replica = self.replica
        if replica.stale or replica.timeline is None:
            replica.gradients.hold_back()
            replica.clock = perf_counter
            return
        self._profiled = replica.planner.profiling
        if self._profiled or replica.planner.age == 0:
            for hook in replica.gradients.hooks:
                hook.at = None
        replica.timeline.backward_began()
        replica.gradients.prepare(in_backward)
        replica.clock = replica.outlet.arrival_clock(self._profiled)

    def backward_ended(self) -> None:
        replica = self.replica
        if replica.stale or replica.timeline is None:
            return
        replica.timeline.backward_ended(replica.gradients.queue)
        every = self._wrapper.config.watchdog.check_weights_every
        if self._checks_drift() and (replica.steps + 1) % every == 0:
            parameters = [hook.parameter for hook in replica.gradients.hooks]
            replica.drift.start(parameters, replica.timeline.lane, replica.steps)

    def report(self) -> dict[str, Any] | None:
        """None if the ranks must first agree on a changed model."""
        replica = self.replica
        if replica.stale or replica.timeline is None:
            return None
        buffers = self._buffers()
        return {
            **replica.gradients.report(),
            **replica.drift.report(replica.timeline.lane),
            "frozen": replica.frozen,
            "buffers": [signature(buffers), replica.stash.is_outdated(buffers)] if buffers else None,
        }

    def send_rest(self, reports: Reports, root: int) -> None:
        """With every rank's report in hand, submit all that is still to be sent."""
        replica, self._reports = self.replica, reports
        for bucket in replica.gradients.unsent(reports, even_if_empty=replica.outlet.comm_hook is not None):
            replica.send(bucket)
        self._remainders = Remainders(
            replica.outlet.routes, replica.session.world, len(replica.gradients.queue)
        )
        replica.gradients.send_remainders(reports, self._remainders)
        buffers = [report["buffers"] for report in reports]
        if (
            all(buffers)
            and len({shapes for shapes, _ in buffers}) == 1
            and any(changed for _, changed in buffers)
        ):
            replica.stash.refill(replica.session, self._buffers(), root)

    def deliver(self, factor: float) -> None:
        self.replica.gradients.deliver(self._remainders, factor)

    def close(self, completed: bool, measured: bool) -> None:
        """Local: record the step, and get ready for the next. `measured` is false if a rank only stood in."""
        replica = self.replica
        if replica.timeline is not None and completed:
            stamps = replica.timeline.step_ended(
                replica.steps, replica.plans - 1, replica.gradients.queue, self._remainders.nbytes
            )
            if self._profiled and measured:
                self._profile(stamps)
        elif replica.timeline is not None:
            replica.timeline.discard()
        replica.steps += completed
        replica.gradients.reset(learn=completed and measured)
        replica.clock, replica.armed, replica.looked = None, False, False
        replica.drift.optimizer_steps.clear()

    def bucket_hook_calls(self) -> list[Callable[[], object]]:
        return self._wrapper.bucket_hook_calls(self.replica.gradients.buckets)

    def review(self, measured: bool) -> None:
        """Collective, after a completed step: check the ranks against each other, and let the planner act."""
        replica, reports = self.replica, self._reports
        replica.read_timeline()
        _compare_frozen([report["frozen"] for report in reports])
        names = [hook.name for hook in replica.gradients.hooks] if self._has_drift_news() else []
        if self._checks_drift() and replica.drift.review(reports, names, replica.steps - 1):
            replica.check_weights()
        if measured and not replica.drop_long_frozen():
            missed = {name for report in reports for name in report["missed"]}
            replica.planner.advance(missed, self._emit_profile)

    def _has_drift_news(self) -> bool:
        return any(report["sums"] is not None for report in self._reports)

    def _checks_drift(self) -> bool:
        """A joined rank's weights lag by design, and so may those under a hook such as local SGD."""
        replica = self.replica
        wanted = self._wrapper.config.watchdog.check_weights_every > 0
        return wanted and replica.session.world > 1 and not self._joining and replica.outlet.comm_hook is None

    def _buffers(self) -> list[torch.Tensor]:
        inventory = self.replica.inventory
        wanted = self._wrapper.forward_sync_buffers and self.replica.session.world > 1
        return list(inventory.buffers().values()) if inventory and wanted else []

    def _profile(self, stamps: Stamps) -> None:
        replica = self.replica
        device = replica.outlet.device
        hooks = [hook for hook in replica.gradients.hooks if hook.parameter.device == device]
        stamps.arrivals = {hook.name: hook.at for hook in hooks if hook.at is not None}
        tables = [table for table in replica.gradients.tables if table.parameter.device == device]
        stamps.dense_arrivals = {table.name: table.dense_at for table in tables if table.dense_at is not None}
        replica.planner.observe_tables(tables)
        if replica.planner.probing:
            token = torch.zeros(replica.session.world, device=device)
            stamps.probe = replica.outlet.routes[device].submit(
                lambda link: link.all_reduce(token), "a latency probe"
            )
            replica.session.join_lanes()

    def _emit_profile(self, *profile: Any) -> None:
        assert self.replica.number is not None
        self.replica.recorder.emit(profile_record(self.replica.number, self.replica.steps - 1, *profile))


def _compare_frozen(frozen: Sequence[list[str]]) -> None:
    if all(names == frozen[0] for names in frozen):
        return
    name = next(name for names in frozen for name in names if not all(name in others for others in frozen))
    states = ["frozen" if name in names else "trainable" for names in frozen]
    raise MismatchError(f"ranks have different models: the parameter {name!r} is {contrast(states)}")
