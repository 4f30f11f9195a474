"""What surrounds one wrapper's step and never touches a gradient: timing, checks between ranks, planning."""

import zlib
from collections.abc import Callable, Sequence
from statistics import median_low
from time import perf_counter, thread_time

import torch

from gradhooks._torch.ddp import plain_torch
from gradhooks.buckets.inspection import Inspector
from gradhooks.buckets.packing import gradient_of
from gradhooks.comm.control import set_bits
from gradhooks.comm.stream import Readback, Stamp
from gradhooks.errors import MismatchError, NonFiniteError
from gradhooks.observe import nonfinite
from gradhooks.observe.timeline import Details, Transfer
from gradhooks.planning.planner import Load, Stage
from gradhooks.reducer.backward_pass import Role
from gradhooks.reducer.interfaces import Observations
from gradhooks.reducer.reports import ModuleReport, from_bits
from gradhooks.replica import drift
from gradhooks.replica.replica import Replica

_EARLY_CHECKS = 0, 9  # steps. Most causes of drift act from the first on


class Review:
    """The `PassObserver` of one replica in one backward pass."""

    def __init__(self, replica: Replica, role: Role, captured: bool) -> None:
        joining, self._has_joined = role is not Role.TRAINING, role is Role.JOINED
        self._replica, self._reducer, self._timeline = replica, replica.reducer, replica.log.timeline
        self.captured = captured
        planner, self._pass, self._steps = self._reducer.planner, replica.steps, replica.log.steps
        with plain_torch():
            self._steps.check_gradients()
        self._step = self._steps.upcoming  # the ranks settle this in the control round
        self.profiled = planner.profiling and not captured
        self.detailed = (planner.needs_sample or replica.log.wants_details(self._step)) and not captured
        self._details: Details | None = None
        self._frozen: list[str] = []  # planned, but needing no gradient just now
        with plain_torch():
            self.optimizer_steps = replica.drift.restart_count(self._reducer.parameters)
        # A joined rank's weights lag by design.
        self._check_every = 0 if joining or captured else replica.checks_weights_every()
        wrapper = replica.wrapper
        self._on_nonfinite = "ignore" if captured or wrapper is None else wrapper.config.watchdog.on_nonfinite
        self.inspector = Inspector(
            None if self._on_nonfinite == "ignore" else replica.nonfinite.norms,
            self.profiled and planner.wants_values,
            replica.comm.world > 1,
        )

    def arrival_clock(self) -> Callable[[], Stamp] | None:
        if self.profiled:
            return self._timeline.clock.now
        return perf_counter if self._reducer.planner.stage is Stage.LEARNING_ORDER else None

    def backward_began(self) -> None:
        if not self.captured:
            self._timeline.backward_began()
        if self.inspector.check:
            device = next(iter(self._reducer.channels))
            self._replica.nonfinite.start(self._pass, self._reducer.layout, device, self._timeline.clock)

    def backward_ended(self, packing_seconds: float) -> None:
        if not self.captured:
            self._timeline.backward_ended(packing_seconds)
        check = self._replica.drift
        if self._check_every and check.needs_weights(self.optimizer_steps > 0):  # no forward has looked
            check.read_weights(self._reducer.weights, self._timeline.clock)
        if self._check_every and self._is_check_due():
            check.request(self._replica.next_step)

    def _is_check_due(self) -> bool:
        """A sharded optimizer compares the ranks at each step, and an early look would hold up its gather."""
        is_early = self._pass in _EARLY_CHECKS and self._pass < self._check_every
        return (self._pass + 1) % self._check_every == 0 or (
            is_early and not self._replica.config.optimizer.shard
        )

    def observations(self) -> Observations:
        replica, reducer, load = self._replica, self._reducer, self._reducer.planner.load_for_review()
        idle = reducer.readiness.irregular()
        self._frozen = [
            reducer.names[number] for number in idle if not reducer.parameters[number].requires_grad
        ]
        checked, found, jumps = replica.nonfinite.findings() if self.inspector.check else (-1, {}, {})
        return {
            "begins_step": int(self._steps.begins_step and not self._has_joined),
            "checked": checked,
            "nonfinite": found,
            "jumps": jumps,
            "frozen": [zlib.crc32(repr(self._frozen).encode())],
            "optimizer_steps": [self.optimizer_steps if self._check_every else 0],
            "weights": [replica.drift.digest() if self._check_every else drift.NOT_READY],
            "load": load and list(load),
        }

    def close(
        self,
        report: ModuleReport | None,
        measured: bool,
        transfers: Sequence[Transfer],
        extra_bytes: int,
        cut_off_bytes: int,
    ) -> None:
        """Local: record the step."""
        if report is None or self.captured:
            self._timeline.discard()
            return
        with plain_torch():
            self._step = self._replica.log.count_pass(
                bool(report.begins_step), True, lambda: self._reducer.shards
            )
        if self.detailed:
            timed = [t for t in transfers if t.work.finished and t.work.stream.clock is self._timeline.clock]
            self._details = Details(timed, self._reducer.planner.sink() if measured else None)
        if self._details is not None and self.profiled and measured:
            self._add_profile(self._details)
        self._timeline.step_ended(
            self._step, self._replica.log.plan_number, extra_bytes, cut_off_bytes, self._details
        )

    def conclude(self, report: ModuleReport, measured: bool) -> None:
        """Collective, after a completed step: check the ranks against each other, and let the planner act."""
        replica, reducer = self._replica, self._reducer
        if self.captured:
            reducer.keep_for_replay()
            replica.buffer_sync.expect_replays()
            return
        if self._details is not None and measured and reducer.planner.probing:
            self._probe(self._details)
        with plain_torch():
            loss_scale = replica.nonfinite.norms.loss_scale if self.inspector.check else lambda: None
            replica.log.sample_figures(self._mean_gradients, loss_scale)
        replica.log.catch_up(at_once=self.detailed or reducer.planner.awaits_samples)
        if len(report.frozen) > 1:
            self._compare_frozen()
        if drift.NOT_READY not in report.weights:
            replica.drift.review_digests(report.weights, reducer.weights)
        if len(report.optimizer_steps) > 1 and report.optimizer_steps != replica.drift.harmless_counts:
            self._review_optimizer_steps()
            if min(report.optimizer_steps):  # ranks may hold different numbers of optimizers
                replica.drift.harmless_counts = report.optimizer_steps
        if reducer.scatter.is_possible:
            self._review_reads(report)
        if measured and not replica.drop_long_frozen(bool(self._frozen)):
            self._plan(report)
        if self.inspector.check:
            self._review_nonfinite(report)

    def _mean_gradients(self) -> dict[str, torch.Tensor | None]:
        return dict(zip(self._reducer.names, map(gradient_of, self._reducer.shards), strict=True))

    def _review_reads(self, report: ModuleReport) -> None:
        reducer, log = self._reducer, self._replica.log
        reducer.planner.scatters = reducer.scatter.is_on
        log.scattering(self._step, reducer.scatter.is_on)
        if fallback := reducer.scatter.review(from_bits(report.fetched), report.fetched_by):
            names = [reducer.names[number] for number in fallback.numbers]
            log.read_often(names, fallback.line, all_reduces=not reducer.scatter.is_on)

    def _review_nonfinite(self, report: ModuleReport) -> None:
        check, raises = self._replica.nonfinite, self._on_nonfinite == "error"
        with plain_torch():
            check.norms.pass_ended(at_once=raises or self.detailed)
        for backward, jump in check.judge_jumps(report.checked, report.jumps).items() if report.jumps else ():
            comm = self._replica.comm
            self._replica.log.spike(
                backward, jump, comm.members.of(set_bits(int(jump.ranks, 16))), comm.world
            )
        records = check.judge(report.checked, report.nonfinite) if report.nonfinite else []
        for record in records:
            self._replica.log.nonfinite(record, warns=not raises)
        if raises and (faults := [record for record in records if not record["overflow"]]):
            raise NonFiniteError(nonfinite.describe(faults[0] | {"step": self._shown(faults[0]["step"])}))

    def _shown(self, backward: int) -> int:
        return self._replica.log.shown(self._steps.number_of(backward))

    def _compare_frozen(self) -> None:
        """A parameter that was frozen after the forward may have called its hook on some ranks only."""
        control = self._replica.comm.control
        named = zip(self._reducer.names, self._reducer.parameters, strict=True)
        self._frozen = [name for name, parameter in named if not parameter.requires_grad]
        frozen = control.all_gather_object("comparing frozen parameters", self._frozen)
        if disputed := set().union(*frozen) - set(frozen[0]).intersection(*frozen):
            name = min(disputed)
            states = control.members.contrast(
                ["frozen" if name in names else "trainable" for names in frozen]
            )
            raise MismatchError(f"ranks have different models: the parameter {name!r} is {states}")

    def _review_optimizer_steps(self) -> None:
        control = self._replica.comm.control
        counts = control.all_gather_object("checking weights", self.optimizer_steps)
        cause = (
            f"Before this step the optimizer had stepped "
            f"{control.members.contrast([f'{count} times' for count in counts])}. A rank skipped a step, or "
            "stepped on a loss that never touched the model. Take each step on all ranks or on none."
        )
        self._replica.drift.check_now(self._reducer.weights, self._replica.latest_step, cause)

    def _add_profile(self, details: Details) -> None:
        reducer = self._reducer
        device = next(iter(reducer.channels))
        arrivals = reducer.readiness.arrivals.items()
        details.arrivals = {
            reducer.names[n]: at for n, at in arrivals if reducer.parameters[n].device == device
        }
        details.dense_arrivals, details.row_bytes, details.walk_ms = reducer.fast_paths.observations(device)
        details.is_accumulated = self._replica.has_local_gradients
        if samples := self.inspector.samples:
            with plain_torch():
                largest = Readback(
                    torch.cat([values.to(device) for _, values in samples]), self._timeline.clock
                )
            details.largest = [reducer.names[number] for numbers, _ in samples for number in numbers], largest

    def _probe(self, details: Details) -> None:
        """An all-reduce of next to nothing shows the link's latency, and what any bucket costs the host."""
        device, channel = next(iter(self._reducer.channels.items()))
        token = channel.transports[0].empty(self._replica.comm.world, torch.float32, device).zero_()
        began = thread_time()
        probe = channel.submit(lambda link: link.all_reduce(token), "a latency probe", timed=True)
        self._replica.comm.wait_all()
        details.probe = probe  # only now, since the step is recorded even if a lost rank ends that wait
        own = thread_time() - began
        if self._timeline.clock.runs_behind_host and details.transfers:
            # Between backward's kernels the same calls find cold caches, and take several times as long.
            own = max(own, median_low(transfer.launch_seconds for transfer in details.transfers))
        details.host_ms = (own + probe.cpu_seconds) * 1e3

    def _plan(self, report: ModuleReport) -> None:
        reducer, planner, log = self._reducer, self._reducer.planner, self._replica.log
        arrivals = (
            {} if self.profiled else {reducer.names[n]: at for n, at in reducer.readiness.arrivals.items()}
        )
        cut_off = [reducer.names[number] for number in from_bits(report.cut_off)]
        change = planner.advance(
            arrivals, report.missed, cut_off, Load(*report.load) if report.load else None
        )
        reducer.bucket_reducer.measuring = planner.probing
        if profile := planner.take_profile():
            log.profile(self._step, *profile)
        if change is not None:
            for plan in (*change.upcoming, change.plan):
                reducer.adopt(plan, change.reorders)
            log.plan(change.plan, change.reason, self._step + 1)
