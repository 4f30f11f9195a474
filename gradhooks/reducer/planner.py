"""When to measure and when to plan. It runs on a count of steps, so all ranks switch plans together.

Step 1 shows the order of the gradients. Steps 3 to 9 are profiled, and after step 10 a strategy that uses
measurements plans with them. `auto` then tries its plan until step 19, and keeps it only if it was faster.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean, median
from typing import Any

from gradhooks.bucket import gradient_dtype
from gradhooks.config.schema import Config
from gradhooks.embedding_hook import EmbeddingHook
from gradhooks.plan import Plan
from gradhooks.reduce_hook import ReduceHook
from gradhooks.reducer.timeline import Sample
from gradhooks.session.control import Control
from gradhooks.strategies import FIXED, Link, ParameterInfo, make_plan
from gradhooks.telemetry.records import ParameterTiming, ProfileRecord, StepRecord

_PROFILE_FROM, _PLAN_AT, _DECIDE_AT = 2, 10, 19
_REVIEW_EVERY = 100
_DRIFT = 1.3  # a change by this factor in compute or transfer time starts the measuring again
_MISSES = 3  # steps in a row in which a split embedding came whole, before it is planned whole again


class Planner:
    def __init__(
        self,
        control: Control,
        config: Config,
        hooks: Sequence[ReduceHook],
        adopt: Callable[[Plan, str], None],
        keep_first_order: bool,
    ) -> None:
        """`hooks` come in the order that rank 0 expects their gradients."""
        self.age = 0  # steps since the measuring began
        self._control, self._config, self._adopt = control, config.strategy, adopt
        self.order = list(hooks)
        self._pinned = config.strategy.plan is not None
        self._measures = not (self._pinned or keep_first_order or config.strategy.name in FIXED)
        self._auto = self._measures and config.strategy.name == "auto"
        self._may_split = self._auto and config.strategy.split_embeddings and config.codec.name == "none"
        self._splits: dict[str, str] = {}
        self._misses: dict[str, int] = {}
        self._row_bytes: dict[str, int] = {}
        self._samples: deque[Sample] = deque(maxlen=_PLAN_AT - _PROFILE_FROM)
        self._settled: list[float] = []  # compute and transfer ms when the plan was chosen
        self._rival: tuple[Plan, float] | None = None  # during a trial, the earlier plan and its time
        self.plan = self._make()

    @property
    def profiling(self) -> bool:
        return _PROFILE_FROM <= self.age < _PLAN_AT - 1

    @property
    def probing(self) -> bool:
        return self._measures and self.profiling

    def add(self, sample: Sample) -> None:
        self._samples.append(sample)

    def observe_tables(self, tables: Iterable[EmbeddingHook]) -> None:
        for hook in tables:
            table = hook.parameter
            if 0 < hook.row_count <= hook.most_rows:
                self._row_bytes[hook.name] = hook.row_count * (table.shape[1] * table.element_size() + 8)

    def advance(self, missed: set[str], emit_profile: Callable[[float, list[ParameterTiming]], None]) -> None:
        """Collective, after each step. `missed` are the split embeddings that came whole on some rank."""
        self.age += 1
        self._misses = {name: self._misses.get(name, 0) + 1 for name in missed if name in self._splits}
        if given_up := [name for name, count in self._misses.items() if count >= _MISSES]:
            self._splits = {name: mode for name, mode in self._splits.items() if name not in given_up}
            self.age, self._rival = 1, None
            self._switch(self._make(), f"splitting {given_up[0]} did not pay")
        elif self.age == 1 and not self._pinned:
            self._learn_order()
        elif self.age == _PLAN_AT:
            ready, dense_ready = self._medians("ready"), self._medians("dense_ready")
            if ready:
                emit_profile(self._typical(_compute_ms), self._timings(ready, dense_ready))
            if self._measures:
                self._plan_from_measurements(
                    ready | {n: t for n, t in dense_ready.items() if n in self._splits}
                )
        elif self.age == _DECIDE_AT and self._auto:
            self._end_trial()
        elif self.age % _REVIEW_EVERY == 0 and self._auto:
            self._review()

    def _learn_order(self) -> None:
        tables = [hook for hook in self.order if isinstance(hook, EmbeddingHook) and self._may_split]
        if tables:
            seen = {h.name: [h.row_count, h.most_rows, h.dense_at is not None] for h in tables}
            everyone = self._control.meet("planning", seen)
            for name in seen:
                if 0 < max(each[name][0] for each in everyone) <= seen[name][1]:
                    self._splits[name] = "tied" if any(each[name][2] for each in everyone) else "rows"
        times = {hook.name: hook.at for hook in self.order if hook.at is not None}
        times.update(
            {h.name: h.dense_at for h in tables if h.name in self._splits and h.dense_at is not None}
        )
        self._sort(times)
        self._switch(self._make(), "the order in which gradients arrived")

    def _plan_from_measurements(self, ready: dict[str, float]) -> None:
        latencies = [sample.latency for sample in self._samples if sample.latency is not None]
        everyone = self._meet(latency=median(latencies) if latencies else None)
        if everyone is None or any(each["latency"] is None for each in everyone):
            return
        # The rank that arrives last waits for nobody, so the least time is the link's own.
        latency, busy = min(each["latency"] for each in everyone), min(each["busy"] for each in everyone)
        sent = [bucket.nbytes for bucket in self.plan.buckets if bucket.split != "rows"]
        link = Link(latency, max(busy - latency * len(sent), busy / 10) / max(1, sum(sent)))
        self._sort(ready)
        plan = self._make(ready, link)
        if self._auto and plan != self.plan:
            self._rival = self.plan, fmean(each["cost"] for each in everyone)
        self._switch(
            plan, f"measured {latency:.2f} ms latency and {1e-6 / max(link.ms_per_byte, 1e-12):.2f} GB/s"
        )

    def _end_trial(self) -> None:
        everyone, rival, self._rival = self._meet(), self._rival, None
        if everyone is None:
            return
        self._settled = _load(everyone)
        if rival is not None and fmean(each["cost"] for each in everyone) >= rival[1]:
            self._settled = []
            self._switch(rival[0], "the measured plan was no faster")

    def _review(self) -> None:
        everyone = self._meet()
        if everyone is None:
            return
        load = _load(everyone)
        margin = max(1.0, 0.05 * sum(load))  # ms; less than this is not worth a new plan
        self._settled = self._settled or load
        if any(max(pair) > _DRIFT * min(pair) + margin for pair in zip(load, self._settled, strict=True)):
            self.age = _PROFILE_FROM

    def _meet(self, **more: object) -> list[dict[str, Any]] | None:
        """Every rank's typical times, or None if a rank's device is too far behind to have any."""
        mine = None
        if self._samples:
            times = {"cost": self._typical(_cost_ms), "compute": self._typical(_compute_ms)}
            mine = {**times, "busy": self._typical(_busy_ms), **more}
        everyone = self._control.meet("planning", mine)
        return None if None in everyone else everyone

    def _typical(self, measure: Callable[[StepRecord], float]) -> float:
        return median(measure(sample.record) for sample in self._samples)

    def _medians(self, field: str) -> dict[str, float]:
        times: dict[str, list[float]] = {}
        for sample in self._samples:
            for name, ms in getattr(sample, field).items():
                times.setdefault(name, []).append(ms)
        return {name: round(median(values), 3) for name, values in times.items()}

    def _sort(self, times: Mapping[str, float]) -> None:
        """A gradient that did not come stays behind its neighbour: it may be an expert that was idle."""
        keys, latest = {}, float("-inf")
        for hook in self.order:
            latest = keys[hook.name] = times.get(hook.name, latest)
        self.order.sort(key=lambda hook: keys[hook.name])

    def _timings(self, ready: dict[str, float], dense_ready: dict[str, float]) -> list[ParameterTiming]:
        infos = sorted(self._infos(ready), key=lambda info: ready.get(info.name, 0.0))
        timings: list[ParameterTiming] = [
            {
                "name": info.name,
                "bytes": info.nbytes,
                "dtype": info.dtype,
                "ready": info.ready_ms,
                "dense_ready": dense_ready.get(info.name),
                "row_bytes": self._row_bytes.get(info.name),
            }
            for info in infos
        ]
        tables = {hook.name for hook in self.order if isinstance(hook, EmbeddingHook)}
        for timing in timings:
            if timing["name"] in tables:
                timing["embedding"] = "plain" if timing["dense_ready"] is None else "tied"
        return timings

    def _infos(self, ready: Mapping[str, float]) -> list[ParameterInfo]:
        infos = []
        for hook in self.order:
            name, dtype = hook.name, gradient_dtype(hook.parameter)
            kind = str(dtype).removeprefix("torch."), str(hook.parameter.device)
            nbytes = hook.parameter.numel() * dtype.itemsize
            infos.append(ParameterInfo(name, nbytes, *kind, ready.get(name), self._splits.get(name)))
        return infos

    def _make(self, ready: Mapping[str, float] | None = None, link: Link | None = None) -> Plan:
        """Rank 0 plans for all, so a plugin need not be deterministic, nor a pinned plan on each host."""

        def plan() -> dict[str, Any]:
            return make_plan(self._config, self._infos(ready or {}), link).to_dict()

        return Plan.from_dict(self._control.from_rank_0("planning", plan))

    def _switch(self, plan: Plan, reason: str) -> None:
        if plan != self.plan:
            self.plan = plan
            self._samples.clear()
            self._adopt(plan, reason)


def profile_record(
    model: int, step: int, backward_ms: float, parameters: list[ParameterTiming]
) -> ProfileRecord:
    return {
        "kind": "profile",
        "model": model,
        "step": step,
        "backward_ms": backward_ms,
        "parameters": parameters,
    }


def _load(everyone: Sequence[Mapping[str, Any]]) -> list[float]:
    return [max(each["compute"] for each in everyone), min(each["busy"] for each in everyone)]


def _cost_ms(record: StepRecord) -> float:
    """The part of backward that a plan decides. The rest drifts by more than two plans differ."""
    return record["exposed_ms"] + record.get("contention_ms", 0.0)


def _compute_ms(record: StepRecord) -> float:
    return record["backward_end"] - record["backward_start"]


def _busy_ms(record: StepRecord) -> float:
    """How long at least one bucket was on the link."""
    busy = until = 0.0
    for started, finished in sorted((bucket["started"], bucket["finished"]) for bucket in record["buckets"]):
        busy += max(0.0, finished - max(started, until))
        until = max(until, finished)
    return busy
