"""What a wrapper or a watched job tells the run's telemetry: its config, plans, profiles and steps."""

import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from gradhooks._torch import dtensor
from gradhooks._torch.patches import Holder, Patch, patch
from gradhooks.comm.stream import Clock
from gradhooks.config import Config, to_dict
from gradhooks.errors import UnsupportedError
from gradhooks.hooks.optimizer_kinds import Divisibility, divisibility_of, wraps_another
from gradhooks.hooks.optimizer_steps import parameters_of
from gradhooks.observe import calls, loggers, loop
from gradhooks.observe.figures import MeanNorm, MemoryGauge
from gradhooks.observe.findings import Findings, spikes
from gradhooks.observe.nonfinite import describe
from gradhooks.observe.step_records import StepAssembler
from gradhooks.observe.steps import StepCounter
from gradhooks.observe.timeline import Timeline
from gradhooks.plan import Plan, summarize
from gradhooks.telemetry import Recorder, folder
from gradhooks.telemetry.events import report
from gradhooks.telemetry.records import NonFiniteRecord, ParameterTiming, StepRecord
from gradhooks.telemetry.sampling import EVERY_BUCKET_UNTIL, STRIDE

_READ_EVERY = 1.0  # seconds
_MOST_READERS, _MOST_SPIKES = 3, 5


class Identity(NamedTuple):
    """Who this process is in its job."""

    rank: int  # global
    world: int
    run_id: str  # the same on all ranks
    clock_offset: float
    is_speaker: bool  # it prints the warnings that all ranks of its group would print alike


@patch("passes of wrapped models")
def _wrapped_passes(changes: Patch) -> None:
    """`RunLog.time_passes_of` adds each class."""


class RunLog:
    def __init__(self, identity: Identity, model: int, on_pass: Callable[[StepRecord], object]) -> None:
        self._identity, self.model, self._on_pass = identity, model, on_pass
        self.steps = StepCounter()
        self.first_step = 0  # the job's number for this log's step 0
        self._config: Config | None = None
        self._about: dict[str, Any] = {}
        self._plans, self._read_at = 0, 0.0
        self._latest: list[tuple[Plan, int]] = []  # the plan in use and the two before, with their numbers
        self._has_warned = self._scatters = False
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()  # those on record
        self._readers: set[tuple[str, bool]] = set()
        self._spikes, self.reaches_loggers = 0, False
        self._patches = Holder()
        # The parts hold this log weakly, so that its file is closed as soon as its wrapper is deleted.
        self._emit_figures = partial(_emit, weakref.ref(self), "figures")
        emit_finding = partial(_emit, weakref.ref(self), "finding")
        self.findings = Findings(identity.rank, identity.world, identity.is_speaker, emit_finding)
        self.recorder: Recorder
        self.timeline: Timeline

    def describe(self, config: Config, device: torch.device, clock: Clock, about: dict[str, Any]) -> None:
        """The model has joined the job, or has changed. `about` has the other fields of a `ModelRecord`."""
        identity, earlier, self._config, self._latest = self._identity, self._config, config, []
        if earlier is None or earlier.telemetry != config.telemetry:
            self.recorder = open_recorder(config, identity)
        if earlier is None and self.recorder.folder is not None and folder.attempt():
            self.first_step = folder.steps_before(self.recorder.folder, identity.run_id, self.model)
        if earlier is None or self.timeline.clock is not clock:
            self.timeline = Timeline(self.model, clock)
            self._assembler = StepAssembler(partial(_emit_step, weakref.ref(self)))
            self._device, self._memory = device, MemoryGauge(device)
            self._mean_norm = MeanNorm(clock, self._emit_figures)
        if config.telemetry.enabled:
            self._patches.hold(loop.loop_timing, calls.collective_calls)
            loop.follow(self.timeline.stopwatch)
            self.findings.configure(config.findings)
        self.reaches_loggers = config.telemetry.enabled and config.telemetry.loggers
        self._about = {"kind": "model", "model": self.model, "device": str(device), **about}
        self._about["config"] = to_dict(config)
        self._emit_model()

    def time_passes_of(self, *modules: torch.nn.Module) -> None:
        if self.recorder.enabled:
            self._patches.hold(_wrapped_passes)
            for module in modules:
                loop.time_passes(_wrapped_passes, type(module))

    def continue_from(self, step: int) -> None:
        """An elastic job has made this many steps with other ranks."""
        if step != self.first_step:
            self.first_step = step
            self._emit_model()

    def shown(self, step: int) -> int:
        """A step's number in messages. The records' own numbers start at 0 in each attempt."""
        return self.first_step + step

    def close(self) -> None:
        """Nothing more is timed."""
        self.findings.close()
        loop.unfollow(self.timeline.stopwatch)
        self._patches.release()

    def _emit_model(self) -> None:
        self.recorder.emit(self._about | {"first_step": self.first_step} if self.first_step else self._about)

    @property
    def plan_number(self) -> int:
        return self._latest[0][1]

    def plan(self, plan: Plan, reason: str, step: int) -> None:
        """Plans that take turns keep their numbers."""
        if self._latest and self._latest[0][0] == plan:
            return
        number = next((number for known, number in self._latest if known == plan), self._plans)
        others = [each for each in self._latest if each[1] != number]
        self._plans, self._latest = max(self._plans, number + 1), [(plan, number), *others[:2]]
        about = {"plan": number, "step": step, "strategy": plan.strategy, "reason": reason}
        self.recorder.emit(
            {"kind": "plan", "model": self.model, **about, "buckets": plan.to_dict()["buckets"]}
        )

    def stock_plan(self, buckets: Sequence[tuple[int, list[str]]]) -> None:
        """The buckets of a watched DDP, each as its bytes and its parameters."""
        planned = [{"bytes": nbytes, "parameters": names, "split": None} for nbytes, names in buckets]
        about = {"plan": 0, "step": 0, "strategy": "DDP", "reason": "DDP's own buckets"}
        self.recorder.emit({"kind": "plan", "model": self.model, **about, "buckets": planned})

    def profile(self, step: int, backward_ms: float, parameters: list[ParameterTiming]) -> None:
        about = {"step": step, "backward_ms": backward_ms, "parameters": parameters}
        self.recorder.emit({"kind": "profile", "model": self.model, **about})

    def nonfinite(self, record: NonFiniteRecord, warns: bool = True, compared: bool = True) -> None:
        """The record's `step` counts backward passes. The first that is no overflow gets a warning.

        A record that was not `compared` with the peers' speaks only of this rank.
        """
        self.read_steps()  # a reader renumbers the records that come before a recount
        record = {**record, "step": self.steps.number_of(record["step"])}
        self.recorder.emit({**record, "model": self.model})
        if record["overflow"] or self._has_warned or not warns:
            return
        self._has_warned = True
        record = {**record, "step": self.shown(record["step"])}
        if not compared:
            report("warning", f"{describe(record)} A peer may have had one sooner.", record["ranks"])
        elif self._identity.is_speaker:
            way_out = 'To stop at such a step, set watchdog.on_nonfinite = "error".'
            report("warning", f"{describe(record)} {way_out}", record["ranks"])

    def optimizer_stepped(
        self, optimizer: torch.optim.Optimizer, parameters: Callable[[], Sequence[torch.Tensor]]
    ) -> None:
        """It has stepped some of these parameters."""
        self.steps.optimizer_stepped(optimizer)
        if type(optimizer).__hash__ is not None and optimizer not in self._optimizers:
            self._describe_optimizer(optimizer, parameters())
            self.findings.new_optimizer()
        if self._assembler.is_holding and not self.timeline.clock.runs_behind_host:
            self.read_steps()

    def _describe_optimizer(
        self, optimizer: torch.optim.Optimizer, parameters: Sequence[torch.Tensor]
    ) -> None:
        """The report works out from the sizes what sharding would save."""
        assert self._config is not None
        self._optimizers.add(optimizer)
        if wraps_another(optimizer):
            return
        stepped = set(map(id, parameters_of(optimizer)))
        own = [parameter for parameter in parameters if id(parameter) in stepped]
        state = [item for p in own for item in optimizer.state.get(p, {}).values() if torch.is_tensor(item)]
        weight_bytes, state_bytes = (
            sum(local.numel() * local.element_size() for local in map(dtensor.local, each))
            for each in (own, state)
        )
        try:
            division = (
                "values"
                if divisibility_of(optimizer, self._config.optimizer) is Divisibility.ELEMENT
                else "tensors"
            )
        except UnsupportedError:
            division = None
        about = {"name": type(optimizer).__name__, "weight_bytes": weight_bytes, "state_bytes": state_bytes}
        self.recorder.emit({"kind": "optimizer", "model": self.model, **about, "division": division})

    def scattering(self, step: int, is_on: bool) -> None:
        """Whether this step has reduce-scattered. Only changes are recorded."""
        if is_on != self._scatters:
            self._scatters = is_on
            self.recorder.emit({"kind": "scatter", "model": self.model, "step": step, "on": is_on})

    def read_often(self, names: list[str], line: str, all_reduces: bool) -> None:
        """The loop keeps reading these gradients whole. The first few such lines are named, once each."""
        is_new = (line, all_reduces) not in self._readers and len(self._readers) < _MOST_READERS + all_reduces
        if self._identity.is_speaker and is_new:
            self._readers.add((line, all_reduces))
            cure = (
                "Gradients are all-reduced from now on, so a step sends 1.5 times as many bytes"
                if all_reduces
                else "From now on every rank gathers those as backward ends"
            )
            report(
                "warning",
                f"the loop keeps needing the whole gradient of {summarize(names)}. The cause is {line}. "
                f"{cure}. Norms, clipping, GradScaler and zero_grad() need no whole gradient.",
            )

    def count_pass(
        self, begins_step: bool, reduces: bool, parameters: Callable[[], Iterable[torch.Tensor]]
    ) -> int:
        """Returns the number of its step, which the caller gives to the timeline's `step_ended`."""
        self._assembler.expect(begins_step, reduces)
        return self.steps.pass_ended(begins_step, parameters)

    def forward_began(self) -> None:
        """A training forward."""
        self.steps.check_gradients()
        self._assembler.forward_began()
        self.timeline.forward_began()

    def sample_figures(
        self,
        means: Callable[[], Mapping[str, torch.Tensor | None]],
        loss_scale: Callable[[], torch.Tensor | None],
    ) -> None:
        """After each pass. `means` gives the reduced gradients by name, and is called only now and then."""
        if not self.recorder.enabled:
            return
        step = self.steps.number
        if self._mean_norm.is_due(step):
            began = time.thread_time()
            dense = {
                name: g for name, g in means().items() if g is not None and not g.is_sparse and g.numel()
            }
            grads = {name: grad for name, grad in dense.items() if grad.device == self._device}
            with torch.no_grad():
                self._mean_norm.measure(step, grads, loss_scale() if grads else None, began)
        self._mean_norm.read()
        if self.steps.has_one_pass and (memory := self._memory.sample(step)):
            self._emit_figures({"step": step, "memory_bytes": memory.peak})
            self.findings.memory_sampled(step, memory.host, self._device, memory.device)
        self.findings.pass_ended(step)
        if loggers.source() is not self:
            loggers.source = weakref.ref(self)
            if self.reaches_loggers:
                self._patches.hold(loggers.framework_loggers)
                loggers.reach_frameworks()

    def own_norm(self, backward: int, norm: float, is_notable: bool) -> None:
        """That pass may be the running one, whose step the ranks have yet to settle."""
        figures = {"step": self.steps.number_of(backward), "own_grad_norm": norm}
        self._emit_figures(figures | {"is_notable": True} if is_notable else figures)

    def spike(self, backward: int, jump: spikes.Jump, ranks: Sequence[int], group_size: int) -> None:
        """`ranks` are the global ones whose norms were raised. Only the first few spikes are reported."""
        is_wanted = self.recorder.enabled and self.findings.config.spike and self._identity.is_speaker
        if is_wanted and self._spikes < _MOST_SPIKES:
            step, self._spikes = self.steps.number_of(backward), self._spikes + 1
            self.findings.report(
                "spike", step, ranks, spikes.describe(self.shown(step), jump, ranks, group_size)
            )

    def stats(self) -> dict[str, float]:
        self.read_steps()
        self._mean_norm.read()
        figures = self.recorder.stats()
        # The first optimizer step may have shown that several recorded passes were one step.
        return figures | {"steps": min(figures["steps"], self.steps.number + 1)}

    def wants_details(self, step: int) -> bool:
        """Timing a bucket costs a device four events. The sampled steps are among those that go to disk."""
        return not self.timeline.clock.runs_behind_host or step < EVERY_BUCKET_UNTIL or step % STRIDE == 0

    def catch_up(self, at_once: bool) -> None:
        """After a step. A device's stamps are cheaper to read several steps at a time."""
        if at_once or time.monotonic() > self._read_at + _READ_EVERY:
            self.read_steps()

    def read_steps(self) -> None:
        """Emit the steps that can be read."""
        self._read_at = time.monotonic()
        for record in self.timeline.read():
            self._on_pass(record)
            self._assembler.add(record)
        if self.steps.begins_step:
            self._assembler.step_ended()

    def flush(self) -> None:
        self.read_steps()
        self._mean_norm.read()
        self._assembler.release()
        self.recorder.flush()


def _emit(reference: "weakref.ref[RunLog]", kind: str, fields: Mapping[str, Any]) -> None:
    if (log := reference()) is not None:
        log.recorder.emit({"kind": kind, "model": log.model, **fields})


def _emit_step(reference: "weakref.ref[RunLog]", record: StepRecord) -> None:
    if (log := reference()) is not None and log.recorder.enabled:
        log.recorder.emit(record)
        log.findings.step_recorded(record)


def open_recorder(config: Config, identity: Identity) -> Recorder:
    rank, world, run_id, offset, _ = identity
    return Recorder(config.telemetry, rank=rank, world=world, run_id=run_id, clock_offset=offset)
