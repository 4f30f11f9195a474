"""What if: the recorded step under another config, link or number of ranks.

A prediction is the measured step plus the difference that the cost model sees between the two cases,
so whatever the model leaves out of both stays as measured.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gradhooks import strategies
from gradhooks.config import Config, plugins
from gradhooks.config.layers import Layers, dotted
from gradhooks.errors import ConfigError, GradhooksError
from gradhooks.planning.choices import TableUse, choose, compact_ms, may_split
from gradhooks.planning.compaction import Guess, may_compact
from gradhooks.report import text
from gradhooks.report.analysis import Analysis
from gradhooks.report.buckets import Bucket, compact_dtype, fit_link
from gradhooks.report.lateness import busy
from gradhooks.report.network import USUAL_LATENCY_MS, Network, codec_ms, sent_bytes
from gradhooks.report.run import Record
from gradhooks.report.sharding import ShardingModel
from gradhooks.strategies.base import ParameterInfo
from gradhooks.strategies.cost import Link, finish_time, gather_bytes, wire_bytes

ERROR = (
    "In trials on 2 CPU ranks, predicted steps were within 15% of measured ones for another link, another "
    "strategy, fp16 or int8. Other codecs, other numbers of ranks, and GPUs are unchecked."
)
ONLY_STOCK_DDP = (
    "A watched job gets predictions after ten steps, if it has one DistributedDataParallel on all ranks, "
    "with no communication hook."
)
_MODELLED = ("overlap", "strategy.", "codec.", "optimizer.shard", "optimizer.overlap")


class NoPrediction(GradhooksError):
    """The run does not hold what this prediction needs."""


@dataclass(frozen=True)
class Scenario:
    settings: Mapping[str, Any] = field(default_factory=dict)  # by dotted config key
    link: float | None = None  # bits a second
    ranks: int | None = None
    replaces_ddp: bool = False  # for a watched DDP. Any setting implies it

    def __str__(self) -> str:
        shown = {key: str(v).lower() if isinstance(v, bool) else v for key, v in self.settings.items()}
        parts = ["--replace-ddp"] * self.replaces_ddp + [f"{key}={value}" for key, value in shown.items()]
        parts += [f"a link of {text.rate(self.link)}"] if self.link else []
        parts += [text.count(self.ranks, "rank")] if self.ranks else []
        return ", ".join(parts)


@dataclass(frozen=True)
class Prediction:
    scenario: Scenario
    step_ms: float
    exposed_ms: float
    buckets: int
    lossy: bool
    saved_memory_bytes: int = 0  # on each rank


class _Bucket(NamedTuple):
    ready_ms: float
    nbytes: int
    names: list[str]
    compact: str | None = None


@dataclass(frozen=True)
class _Schedule:
    buckets: list[_Bucket]
    extra_bytes: float  # each rank's own, which it sends to all the others after the buckets
    repaired_bytes: float = 0.0


class Replay:
    """Raises `NoPrediction` if the run has no bucket timings."""

    def __init__(self, analysis: Analysis) -> None:
        if analysis.wire is None and analysis.wrapper.watched:
            raise NoPrediction(f"nothing can be predicted. {ONLY_STOCK_DDP}")
        if analysis.wire is None:
            raise NoPrediction("nothing can be predicted, since no steady step has bucket timings.")
        self.analysis, self.wire = analysis, analysis.wire
        self.ranks = analysis.attempt.world
        self.cuda = analysis.model["device"].startswith("cuda")
        self.device = "cuda" if self.cuda else "cpu"
        self.config = _with_settings(analysis.model["config"], {})
        profile = analysis.wrapper.profile or {"parameters": []}
        self.profile = {parameter["name"]: parameter for parameter in profile["parameters"]}
        self.stretch = self.wire.backward_ms / max(profile.get("backward_ms", 1), 0.001)
        buckets = [_Bucket(self._ready(b), b.bytes, b.parameters, b.compact) for b in self.wire.buckets]
        self.recorded = _Schedule(buckets, analysis.extra_bytes, analysis.cut_off_bytes)
        self.sharding = ShardingModel(analysis, self.device)
        self.network = self._fit()
        self._baseline_ms = self._exposed(self.recorded, self.config, self.network, self.ranks)

    def predict(self, scenario: Scenario) -> Prediction:
        if self.analysis.stock and scenario.settings:
            scenario = replace(scenario, replaces_ddp=True)
        for key in scenario.settings:
            if not key.startswith(_MODELLED) or key == "strategy.plan":
                raise NoPrediction(
                    f"the effect of {key} is not predicted. Try strategy, codec, overlap or optimizer.shard."
                )
        config = _with_settings(self.analysis.model["config"], scenario.settings)
        if config.codec.name != self.config.codec.name and config.codec.name not in plugins.BUILT_IN["codec"]:
            raise NoPrediction(f"what the codec {config.codec.name} sends is not known. Measure it instead.")
        if config.optimizer != self.config.optimizer and (obstacle := self.sharding.obstacle):
            raise NoPrediction(f"sharding cannot be predicted, since {obstacle}.")
        ranks = scenario.ranks or self.ranks
        if self.ranks == 1 and ranks > 1 and scenario.link is None:
            raise NoPrediction("a run on one rank says nothing of the link. Give its speed with --link.")
        network = replace(self.network, bits_per_second=scenario.link) if scenario.link else self.network
        # A codec turns split embeddings and the compact hop off, and a reduce-scatter halves each bucket's
        # time. So both change auto's plan too.
        recoded = config.codec.name != self.config.codec.name
        rescattered = self.sharding.scatters(config) != self.sharding.scatters(self.config)
        changes_auto = (recoded or rescattered) and bool(self.profile) and self._planned_by_auto
        replans = changes_auto or any(key.startswith("strategy.") for key in scenario.settings)
        replans |= scenario.replaces_ddp
        schedule = self._plan(config, network.link(ranks), ranks) if replans else self.recorded
        change = self._exposed(schedule, config, network, ranks) - self._baseline_ms
        change -= self.wire.tail_ms * scenario.replaces_ddp  # our `.grad` is a view of its bucket
        change = max(change, -self.analysis.least_wait_ms)
        update_change, gather_change = self._sharding_changes(config, network, ranks)
        exposed_ms = max(self.analysis.exposed_ms + change + gather_change, 0.0) if ranks > 1 else 0.0
        change = max(change + self._jitter(ranks) - self._jitter(self.ranks), -self.analysis.typical_wait_ms)
        step_ms = self.analysis.step_ms + change + update_change + gather_change
        saved = self.sharding.memory_bytes(self.config, self.ranks) - self.sharding.memory_bytes(
            config, ranks
        )
        lossy = config.codec.name not in ("none", self.config.codec.name)
        return Prediction(scenario, max(step_ms, 0.001), exposed_ms, len(schedule.buckets), lossy, saved)

    def _sharding_changes(self, config: Config, network: Network, ranks: int) -> tuple[float, float]:
        """Of the optimizer's step, and of the wait for the new weights."""
        model, before = self.sharding, (self.config, self.network.link(self.ranks), self.ranks)
        gather_ms = model.gather_ms(config, network.link(ranks), ranks) - model.gather_ms(*before)
        update_ms = model.update_ms(config, ranks) - model.update_ms(self.config, self.ranks)
        return update_ms, max(gather_ms, -model.waited_ms)

    @property
    def _planned_by_auto(self) -> bool:
        return self.analysis.plan is not None and self.analysis.plan["strategy"] == "auto"

    def _ready(self, bucket: Bucket) -> float:
        """Without overlap, a bucket may be filled only after backward. The profile knows when it could be."""
        moments = [self.profile.get(name, {}).get("ready") for name in bucket.parameters]
        if self.config.overlap or not moments or None in moments:
            return bucket.ready_ms
        return min(bucket.ready_ms, max(moments) * self.stretch)

    def _fit(self) -> Network:
        usual = USUAL_LATENCY_MS["cuda" if self.cuda else "cpu"]
        if self.ranks == 1:
            return Network(usual, 1.0, self.cuda)
        sizes = [self._sent(self.config, bucket, self.ranks) for bucket in self.recorded.buckets]
        times = [
            max(b.wire_ms - codec_ms(self.config.codec, b.bytes, self.cuda), b.wire_ms / 4)
            for b in self.wire.buckets
        ]
        return Network.behind(fit_link(sizes, times, usual), self.ranks, self.cuda)

    def _sent(self, config: Config, bucket: _Bucket, ranks: int) -> float:
        """The size of the all-reduce that sends as much. A reduce-scatter sends half of what that does."""
        scatters = self.sharding.scatters(config)
        return self._encoded(config, bucket, ranks, scatters) / (2 if scatters else 1)

    def _encoded(self, config: Config, bucket: _Bucket, ranks: int, scatters: bool) -> float:
        _, nbytes, names, compact = bucket
        if config.codec.name == "none":
            return wire_bytes(nbytes, compact, ranks, scatters)
        known = [self.profile[name] for name in names if name in self.profile]
        if not (whole := sum(p["bytes"] for p in known)):
            return sent_bytes(config.codec, nbytes, "float32")
        return nbytes * sum(sent_bytes(config.codec, p["bytes"], p["dtype"]) for p in known) / whole

    def _exposed(self, schedule: _Schedule, config: Config, network: Network, ranks: int) -> float:
        """The modelled time from the end of backward's own work to the end of the reduction."""
        if ranks == 1:
            return 0.0
        link, backward = network.link(ranks), self.wire.backward_ms
        coding = [
            compact_ms(b.nbytes, self.device) if b.compact else codec_ms(config.codec, b.nbytes, self.cuda)
            for b in schedule.buckets
        ]
        queue = [
            ((b.ready_ms if config.overlap else backward) + work / 2, round(self._sent(config, b, ranks)))
            for b, work in zip(schedule.buckets, coding, strict=True)
        ]
        # The codec's work shares a core with backward, so overlap cannot hide it.
        end = max(finish_time(queue, link) + sum(coding[-1:]) / 2, backward + sum(coding))
        # The planner stops gathering rows where reducing everything would be cheaper.
        gathered = min(
            gather_bytes(schedule.extra_bytes, ranks), sum(p["bytes"] for p in self.profile.values()) or 1e18
        )
        return (
            end
            - backward
            + sum(link.time(round(each)) for each in (gathered, schedule.repaired_bytes) if each)
        )

    def _plan(self, config: Config, link: Link, ranks: int) -> _Schedule:
        if not self.profile:
            raise NoPrediction("another strategy cannot be replayed: the run ended before it was profiled.")
        parameters, uses = [], {}
        for name, timing in self.profile.items():
            ready, dense, rows = timing.get("ready"), timing.get("dense_ready"), timing.get("row_bytes")
            ready_ms = self.wire.backward_ms if ready is None else ready * self.stretch
            parameters.append(ParameterInfo(name, timing["bytes"], timing["dtype"], self.device, ready_ms))
            if rows is not None:
                uses[name] = TableUse(rows, dense and dense * self.stretch)
        parameters.sort(key=lambda parameter: parameter.ready_ms or 0.0)
        # The planner times whole buckets, so to it a codec looks like a faster link.
        total = sum(parameter.nbytes for parameter in parameters)
        shrink = self._sent(config, _Bucket(0.0, total, list(self.profile)), ranks) / max(total, 1)
        link = replace(
            link, ms_per_byte=link.ms_per_byte * shrink, ranks=ranks, scatters=self.sharding.scatters(config)
        )
        uses = uses if may_split(config) else {}
        guessed = self._guess(uses) if config.strategy.name == "auto" and may_compact(config) else None
        parameters = choose(parameters, uses, guessed, link)[0].parameters
        extra_bytes = sum(uses[parameter.name].row_bytes for parameter in parameters if parameter.split)
        parameters = [parameter for parameter in parameters if parameter.split != "rows"]
        moments = {parameter.name: parameter.ready_ms or 0.0 for parameter in parameters}
        plan = strategies.make_plan(replace(config.strategy, plan=None), parameters, link)
        buckets = [
            _Bucket(max(moments[name] for name in b.names), b.nbytes, list(b.names), b.compact)
            for b in plan.buckets
        ]
        split_already = any(bucket.get("split") for bucket in (self.analysis.plan or {}).get("buckets", ()))
        repaired = guessed.repaired_bytes(parameters) if guessed else 0
        return _Schedule(buckets, extra_bytes + (0 if split_already else self.analysis.extra_bytes), repaired)

    def _guess(self, splittable: Mapping[str, TableUse]) -> Guess | None:
        """A tied table that stays whole is float32, whatever its dense part is."""
        fitting = {
            name: dtype
            for name, timing in self.profile.items()
            if (dtype := compact_dtype(timing, "fits"))
            and (name in splittable or timing.get("dense_ready") is None)
        }
        return Guess(next(iter(fitting.values())), frozenset(fitting)) if fitting else None

    def _jitter(self, ranks: int) -> float:
        """How far the slowest of so many ranks trails a typical one, if they vary as recorded."""
        own = busy(self.analysis.steady)
        deviations = own - np.median(own, axis=1, keepdims=True)
        return float(np.quantile(deviations, 0.5 ** (1 / ranks)))


def _with_settings(recorded: Record, settings: Mapping[str, Any]) -> Config:
    """The recorded config with these keys changed. No plugin that only the run names is ever imported."""
    layers = Layers()
    for key, value in dotted(recorded).items():
        if key.startswith(_MODELLED) and key not in ("strategy.plan", "strategy.groups"):
            try:
                layers.add({key: value}, "the run's config")
            except ConfigError:  # a key from a later release, or a plugin that is not installed here
                continue
    name = layers.given.get("strategy.name", "auto")
    if name == "groups" or name not in plugins.BUILT_IN["strategy"]:
        del layers.given["strategy.name"]
        if "strategy.name" not in settings and any(key.startswith("strategy.") for key in settings):
            raise NoPrediction(f"to replay the strategy {text.printable(name)}, name it with --strategy.")
    layers.add(settings, "--set")
    return layers.build()
