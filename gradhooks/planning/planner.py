"""The planner runs on a count of steps, so all ranks switch plans together.

Step 0 shows the order of the gradients, which then stands. Steps 2 to 8 are profiled, and after step 9 a
strategy that uses measurements plans with them. `auto` then tries its plans against the first until step 19.
"""

from collections import deque
from collections.abc import Callable, Collection, Mapping, MutableSequence, Sequence
from dataclasses import replace
from enum import Enum, auto
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from gradhooks.config.schema import Config
from gradhooks.plan import Plan
from gradhooks.planning.choices import TableUse, choose, may_split
from gradhooks.planning.compaction import Guess, Repairs, evidence, guess, may_compact
from gradhooks.planning.samples import Sample, medians, profile, typical
from gradhooks.planning.trial import Trial, winner
from gradhooks.strategies import FIXED, Link, ParameterInfo, make_plan
from gradhooks.strategies.cost import wire_bytes
from gradhooks.telemetry.records import ParameterTiming

_PROFILE_FROM, _PLAN_AT = 2, 10
_FEWEST_SAMPLES = 3
_VALUES_EVERY = 3  # profiled steps. Reading values takes time, and the medians must not show that
_REVIEW_EVERY = 100
_DRIFT = 1.3  # a change by this factor in compute or transfer time starts the measuring again
_MISSES = 3  # steps in a row in which a split embedding came whole, before it is planned whole again


class Stage(Enum):
    LEARNING_ORDER = auto()
    PROFILING = auto()
    TRYING = auto()
    SETTLED = auto()
    FROZEN = auto()


class Peers(Protocol):
    """The rounds that the planner needs of a control plane."""

    def all_gather_object(self, topic: str, value: Any) -> list[Any]: ...

    def from_rank_0(self, topic: str, compute: Callable[[], Any]) -> Any: ...


class Change(NamedTuple):
    plan: Plan
    reason: str
    reorders: bool = False
    """The gradients should lie in this plan's order, even if its buckets fit the present one."""
    upcoming: Sequence[Plan] = ()
    """Plans that will soon have their turns in a trial, which must not time their first connections."""


class Load(NamedTuple):
    """A step's ms of backward on the slowest rank, and on the link."""

    compute: float
    busy: float


class Planner:
    def __init__(
        self,
        peers: Peers,
        ranks: int,
        config: Config,
        parameters: Sequence[ParameterInfo],
        tables: Collection[str],
        *,
        order_is_known: bool = False,
        has_comm_hook: bool = False,
    ) -> None:
        """Collective. `parameters` come in the expected order of their gradients. `tables` may be split."""
        self._peers, self._ranks, self._tables = peers, ranks, tables
        compact = may_compact(config) and ranks > 1 and not has_comm_hook
        self._config = replace(config.strategy, compact=compact)
        self.parameters = list(parameters)
        pinned, is_auto = config.strategy.plan is not None, config.strategy.name == "auto"
        idle = pinned or has_comm_hook or config.strategy.name in FIXED
        self._measures, self._auto = not idle, is_auto and not idle
        self._may_split = may_split(config)
        self.stage = Stage.PROFILING if pinned or order_is_known else Stage.LEARNING_ORDER
        self.order_is_known = order_is_known
        self.scatters = False  # whether the buckets are being reduce-scattered
        self._age = 0  # steps since the measuring began
        self._profiled: list[Sample] = []
        self._profile: tuple[float, list[ParameterTiming]] | None = None
        self._trial: Trial | None = None
        self._recent: deque[Sample] = deque(maxlen=5)
        self._load: Load | None = None  # when the plan was chosen
        self._misses: dict[str, int] = {}
        self._repairs = Repairs(ranks)
        self.plan = self._from_rank_0(lambda: make_plan(self._config, self.parameters))

    # What to measure in the coming step.

    @property
    def profiling(self) -> bool:
        return self.stage is Stage.PROFILING and _PROFILE_FROM <= self._age < _PLAN_AT - 1

    @property
    def probing(self) -> bool:
        return self._measures and self.profiling

    @property
    def wants_values(self) -> bool:
        return self.profiling and self._ranks > 1 and (self._age - _PROFILE_FROM) % _VALUES_EVERY == 0

    @property
    def needs_sample(self) -> bool:
        return self.profiling or self._trial is not None

    @property
    def awaits_samples(self) -> bool:
        return self.stage in (Stage.PROFILING, Stage.TRYING)

    def sink(self) -> MutableSequence[Sample]:
        """Where this step's sample belongs. Under CUDA it comes some steps later."""
        if self._trial is not None:
            return self._trial.samples
        return self._profiled if self.profiling else self._recent

    def load_for_review(self) -> Load | None:
        """Now and then, this rank's figures, to go with its report."""
        due = self._auto and self.stage is Stage.SETTLED and (self._age + 1) % _REVIEW_EVERY == 0
        return _load_of(self._recent) if due and self._recent else None

    # What follows from a step.

    def advance(
        self,
        arrivals: Mapping[str, float],
        missed: Collection[str],
        cut_off: Collection[str],
        load: Load | None,
    ) -> Change | None:
        """Collective, after each step.

        On some rank, the split embeddings in `missed` came whole, and the gradients in `cut_off` did not fit
        their compact hop.
        """
        self._age += 1
        self._misses = {name: self._misses.get(name, 0) + 1 for name in missed}
        given_up = [name for name, count in self._misses.items() if count >= _MISSES]
        if self._auto and self.stage is not Stage.FROZEN:
            if given_up:
                self._tables, self._misses = [name for name in self._tables if name not in given_up], {}
                return self._start_again(f"splitting {given_up[0]} did not pay")
            if refuted := self._repairs.add_step(cut_off):
                return self._start_again(f"the gradient of {refuted[0]} no longer fits in 16 bits")
        if self.stage is Stage.LEARNING_ORDER:
            return self._learn_order(arrivals)
        if self.stage is Stage.PROFILING and self._age >= _PLAN_AT:
            return self._end_profile()
        if self._trial is not None:
            return self._continue_trial(self._trial)
        if load is not None and self._load is not None and _has_drifted(load, self._load):
            self._measure_again()
        elif (
            self.stage is Stage.SETTLED and self._repairs.refuted and self._age >= self._repairs.pardon_after
        ):
            self._repairs.refuted.clear()
            self._measure_again()
        return None

    def take_profile(self) -> tuple[float, list[ParameterTiming]] | None:
        """Once for each profile: backward's ms, and when each gradient is ready."""
        taken, self._profile = self._profile, None
        return taken

    def freeze(self) -> None:
        """Keep the present plan for good."""
        self.stage, self._trial = Stage.FROZEN, None

    def _learn_order(self, arrivals: Mapping[str, float]) -> Change:
        """A gradient that did not come stays behind its neighbour: it may be an expert that was idle."""
        keys, latest = {}, float("-inf")
        for parameter in self.parameters:
            latest = keys[parameter.name] = arrivals.get(parameter.name, latest)
        self.parameters.sort(key=lambda parameter: keys[parameter.name])
        self.stage, self.order_is_known = Stage.PROFILING, True
        self.plan = self._from_rank_0(lambda: make_plan(self._config, self.parameters))
        return Change(self.plan, "the order in which gradients arrived", reorders=True)

    def _end_profile(self) -> Change | None:
        """If a rank's device is too far behind to have shown its times, this comes again a step later."""
        samples = self._profiled
        sizes = dict(sorted((p.name, p.nbytes) for p in self.parameters if p.dtype == "float32"))
        mine: Any = _summary(samples, list(sizes)) if len(samples) >= _FEWEST_SAMPLES else None
        everyone = self._peers.all_gather_object("planning", mine) if self._measures else [mine]
        if None in everyone:
            return None
        self.stage = Stage.SETTLED
        guessed = guess([each["values"] for each in everyone], sizes)
        guessed = guessed._replace(
            names=guessed.names - self._repairs.refuted if self._ranks > 1 else frozenset()
        )
        self._repairs.expect({name: sizes[name] for name in guessed.names})
        self._profile = (
            typical(samples, lambda s: s.compute_ms),
            profile(samples, self.parameters, self._tables, guessed),
        )
        self._profiled = []
        if not self._measures:
            return None
        link, self._load = self._link(everyone), _overall([each["load"] for each in everyone])
        offered = self._peers.from_rank_0(
            "planning", lambda: [plan.to_dict() for plan in self._plans_for(link, guessed, samples, everyone)]
        )
        plans = [plan for plan in map(Plan.from_dict, offered) if plan != self.plan]
        if not plans:
            return None
        if self._auto:
            self.stage, self._trial = Stage.TRYING, Trial([*plans, self.plan])
        self.plan, rate = plans[0], 1e-6 / max(link.ms_per_byte, 1e-12)
        reason = f"measured {link.latency_ms:.2f} ms latency and {rate:.2f} GB/s"
        return Change(self.plan, reason, upcoming=plans[1:])

    def _link(self, everyone: Sequence[Mapping[str, Any]]) -> Link:
        """The rank that arrives last waits for nobody, so the least time is the link's own."""
        latency, busy = min(each["latency"] for each in everyone), min(each["load"][1] for each in everyone)
        sent = [
            wire_bytes(b.nbytes, b.compact, self._ranks, self.scatters)
            for b in self.plan.buckets
            if b.split != "rows"
        ]
        ms_per_byte = max(busy - latency * len(sent), busy / 10) / max(1, sum(sent))
        return Link(latency, ms_per_byte, min(each["host"] for each in everyone), self._ranks, self.scatters)

    def _plans_for(
        self, link: Link, guessed: Guess, samples: Sequence[Sample], everyone: Sequence[Mapping[str, Any]]
    ) -> list[Plan]:
        ready, latest, timed = medians(sample.ready for sample in samples), 0.0, []
        for parameter in self.parameters:
            latest = max(latest, ready.get(parameter.name, 0.0))
            timed.append(replace(parameter, ready_ms=latest if parameter.name in ready else None))
        if not self._auto:
            return [make_plan(self._config, timed, link)]
        uses = self._table_uses(everyone) if self._may_split else {}
        # A tied table that stays whole is float32, whatever its dense part is.
        whole = {name for each in everyone for name in each["dense"]} - uses.keys()
        narrow = guessed._replace(names=guessed.names - whole) if self._config.compact else None
        return [
            _cut_at_gaps(make_plan(self._config, choice.parameters, choice.link), self.parameters)
            for choice in choose(timed, uses, narrow, link, everyone[0]["walk"])
        ]

    def _table_uses(self, everyone: Sequence[Mapping[str, Any]]) -> dict[str, TableUse]:
        """Of the tables whose rows every rank could send."""
        uses = {}
        for name in self._tables:
            if all(name in each["rows"] for each in everyone):
                dense = [each["dense"][name] for each in everyone if name in each["dense"]]
                uses[name] = TableUse(max(each["rows"][name] for each in everyone), next(iter(dense), None))
        return uses

    def _continue_trial(self, trial: Trial) -> Change | None:
        trial.advance()
        choice, reason = trial.turn, "its turn in a trial"
        if trial.is_over:
            times, plans = trial.times(), range(len(trial.plans))
            mine = times and {"times": times, "loads": [_load_of(trial.samples_of(plan)) for plan in plans]}
            everyone = self._peers.all_gather_object("planning", mine)
            if None not in everyone:
                choice, reason = winner([each["times"] for each in everyone]), "it won the trial"
                # A plan that overlaps more slows backward down, and that is no drift.
                self._load = _overall([each["loads"][choice] for each in everyone])
                self.stage, self._trial = Stage.SETTLED, None
                self._recent.clear()
        if trial.plans[choice] is self.plan:
            return None
        self.plan = trial.plans[choice]
        return Change(self.plan, reason)

    def _start_again(self, reason: str) -> Change:
        self._measure_again()
        self.plan = self._from_rank_0(lambda: make_plan(self._config, self.parameters))
        return Change(self.plan, reason)

    def _measure_again(self) -> None:
        self.stage, self._age, self._profiled, self._trial = Stage.PROFILING, _PROFILE_FROM, [], None

    def _from_rank_0(self, plan: Callable[[], Plan]) -> Plan:
        """Rank 0 plans for all, so a plugin need not be deterministic, nor a pinned plan on each host."""
        return Plan.from_dict(self._peers.from_rank_0("planning", lambda: plan().to_dict()))


def _summary(samples: Sequence[Sample], float32: Sequence[str]) -> dict[str, Any]:
    rows = medians(sample.row_bytes for sample in samples)
    usual = [name for name in rows if 2 * sum(name in sample.row_bytes for sample in samples) > len(samples)]
    return {
        "load": _load_of(samples),
        "latency": typical(samples, lambda sample: sample.latency_ms),
        "host": typical(samples, lambda sample: sample.host_ms),
        "walk": typical(samples, lambda sample: sample.walk_ms),
        "rows": {name: rows[name] for name in usual},
        "dense": medians(sample.dense_ready for sample in samples),
        "values": evidence(((sample.largest, sample.is_accumulated) for sample in samples), float32),
    }


def _load_of(samples: Collection[Sample]) -> Load:
    return Load(typical(samples, lambda s: s.compute_ms), typical(samples, lambda s: s.busy_ms))


def _overall(loads: Sequence[Sequence[float]]) -> Load:
    return Load(max(load[0] for load in loads), min(load[1] for load in loads))


def merge_loads(one: Sequence[float] | None, other: Sequence[float] | None) -> Load | None:
    """None unless both ranks have figures."""
    return _overall([one, other]) if one and other else None


def _has_drifted(load: Load, settled: Load) -> bool:
    margin = max(1.0, 0.05 * sum(load))  # ms; less than this is not worth a new plan
    return any(max(pair) > _DRIFT * min(pair) + margin for pair in zip(load, settled, strict=True))


def _cut_at_gaps(plan: Plan, order: Sequence[ParameterInfo]) -> Plan:
    """A split table keeps its place in memory, so no bucket may reach across it."""
    sizes, places, counts = {p.name: p.nbytes for p in order}, {}, dict[tuple[str, str], int]()
    for parameter in order:
        kind = parameter.dtype, parameter.device
        places[parameter.name] = counts[kind] = counts.get(kind, 0) + 1
    buckets = []
    for bucket in plan.buckets:
        runs = [[bucket.names[0]]]
        for before, name in pairwise(bucket.names):
            runs += [[]] if places[name] != places[before] + 1 else []
            runs[-1].append(name)
        buckets += [
            replace(bucket, names=tuple(run), nbytes=sum(map(sizes.__getitem__, run))) for run in runs
        ]
    return Plan(plan.strategy, tuple(buckets))
