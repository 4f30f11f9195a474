"""What one wrapper tells the run's telemetry: its config, plans, profiles and steps."""

import time
import weakref
from collections.abc import Callable, Sequence

import torch

from gradhooks._torch import dtensor
from gradhooks.comm.communicator import Communicator
from gradhooks.comm.stream import Channel
from gradhooks.config import Config, to_dict
from gradhooks.errors import UnsupportedError
from gradhooks.health.nonfinite import describe
from gradhooks.hooks.optimizer_kinds import Grain, grain_of, wraps_another
from gradhooks.hooks.optimizer_steps import parameters_of
from gradhooks.plan import Plan, summarize
from gradhooks.reducer import loop
from gradhooks.reducer.timeline import Timeline
from gradhooks.telemetry import Recorder
from gradhooks.telemetry.events import report
from gradhooks.telemetry.records import NonFiniteRecord, ParameterTiming, StepRecord
from gradhooks.telemetry.sampling import EVERY_BUCKET_UNTIL, STRIDE

_READ_EVERY = 1.0  # seconds
_MOST_READERS = 3


class RunLog:
    def __init__(self, comm: Communicator, model: int, on_step: Callable[[StepRecord], object]) -> None:
        self._comm, self._model, self._on_step = comm, model, on_step
        self._config: Config | None = None
        self._plans, self._read_at = 0, 0.0
        self._latest: list[tuple[Plan, int]] = []  # the plan in use and the two before, with their numbers
        self._has_warned = self._scatters = False
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()  # those on record
        self._readers: set[tuple[str, bool]] = set()
        self.recorder: Recorder
        self.timeline: Timeline

    def describe(self, name: str, config: Config, device: torch.device, channel: Channel) -> None:
        """The wrapper has joined the job, or has changed. `device` is the one whose clock times its steps."""
        comm, earlier, self._config, self._latest = self._comm, self._config, config, []
        if earlier is None or earlier.telemetry != config.telemetry:
            self.recorder = Recorder(
                config.telemetry,
                rank=comm.global_rank,
                world=comm.global_world,
                run_id=comm.run_id,
                clock_offset=comm.clock_offset,
            )
        if earlier is None or self.timeline.clock is not channel.stream.clock:
            self.timeline = Timeline(self._model, channel.stream.clock)
        if config.telemetry.enabled:
            loop.watch(self.timeline.stopwatch)
        about = {"name": name, "device": str(device), "config": to_dict(config)}
        self.recorder.emit(
            {"kind": "model", "model": self._model, "transport": channel.transports[0].name, **about}
        )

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
            {"kind": "plan", "model": self._model, **about, "buckets": plan.to_dict()["buckets"]}
        )

    def profile(self, step: int, backward_ms: float, parameters: list[ParameterTiming]) -> None:
        about = {"step": step, "backward_ms": backward_ms, "parameters": parameters}
        self.recorder.emit({"kind": "profile", "model": self._model, **about})

    def nonfinite(self, record: NonFiniteRecord, warns: bool = True, compared: bool = True) -> None:
        """The first that is no overflow gets a warning. One that was not `compared` is this rank's own."""
        self.recorder.emit({**record, "model": self._model})
        if record["overflow"] or self._has_warned or not warns:
            return
        self._has_warned = True
        if not compared:
            report("warning", f"{describe(record)} A peer may have had one sooner.", record["ranks"])
        elif self._comm.rank == 0:
            way_out = 'To stop at such a step, set watchdog.on_nonfinite = "error".'
            report("warning", f"{describe(record)} {way_out}", record["ranks"])

    def optimizer(self, optimizer: torch.optim.Optimizer, parameters: Sequence[torch.Tensor]) -> None:
        """It has stepped some of these. The report works out from the sizes what sharding would save."""
        if optimizer in self._optimizers or self._config is None:
            return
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
            division = "values" if grain_of(optimizer, self._config.optimizer) is Grain.ELEMENT else "tensors"
        except UnsupportedError:
            division = None
        about = {"name": type(optimizer).__name__, "weight_bytes": weight_bytes, "state_bytes": state_bytes}
        self.recorder.emit({"kind": "optimizer", "model": self._model, **about, "division": division})

    def scattering(self, step: int, is_on: bool) -> None:
        """Whether this step has reduce-scattered. Only changes are recorded."""
        if is_on != self._scatters:
            self._scatters = is_on
            self.recorder.emit({"kind": "scatter", "model": self._model, "step": step, "on": is_on})

    def read_often(self, names: list[str], line: str, all_reduces: bool) -> None:
        """The loop keeps reading these gradients whole. The first few such lines are named, once each."""
        is_new = (line, all_reduces) not in self._readers and len(self._readers) < _MOST_READERS + all_reduces
        if self._comm.rank == 0 and is_new:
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

    def wants_details(self, step: int) -> bool:
        """Timing a bucket costs a device four events. The sampled steps are among those that go to disk."""
        return not self.timeline.clock.runs_behind_host or step < EVERY_BUCKET_UNTIL or step % STRIDE == 0

    def catch_up(self, at_once: bool) -> None:
        """After a step. A device's stamps are cheaper to read several steps at a time."""
        if at_once or time.monotonic() > self._read_at + _READ_EVERY:
            self.read_steps()

    def read_steps(self) -> None:
        self._read_at = time.monotonic()
        for record in self.timeline.read():
            self.recorder.emit(record)
            self._on_step(record)
