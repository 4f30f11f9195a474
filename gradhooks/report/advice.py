"""Tries the likely changes in the cost model, and picks those worth making."""

from collections.abc import Iterator
from dataclasses import dataclass

from gradhooks.report.analysis import Analysis
from gradhooks.report.replay import NoPrediction, Prediction, Replay, Scenario

WORTH_A_CHANGE = 0.03
WORTH_A_LOSS = 0.08
WORTH_FREEING_BYTES = 1 << 30
SHARDING = {"optimizer.shard": True, "optimizer.overlap": True}
_SWITCH = Scenario(replaces_ddp=True)


@dataclass(frozen=True)
class Advice:
    exact: Prediction | None  # the best change that leaves the gradients as they are
    lossy: Prediction | None  # a codec, if it beats that by enough
    shared_memory: bool  # the ranks could use it, and were told not to
    tried: list[Prediction]
    sharding: Prediction | None = None  # for a run that could shard its optimizer, and does not
    should_shard: bool = False
    switch: Prediction | None = None  # for a watched DDP: the step with --replace-ddp


def advise(analysis: Analysis, replay: Replay | None) -> Advice:
    tried = list(_predict(replay, _config_changes(replay))) if replay and replay.ranks > 1 else []
    exact = _best([p for p in tried if not p.lossy], analysis.step_ms, WORTH_A_CHANGE)
    # Of the bucket sizes, only one is worth a reader's time.
    sizes = [p for p in tried if "strategy.bucket_size" in p.scenario.settings]
    shown = min(sizes, key=lambda p: (p is not exact, p.step_ms), default=None)
    tried = [p for p in tried if p is shown or p not in sizes]
    base = exact.scenario.settings if exact else {}
    if replay and base:
        both = [Scenario({**base, **p.scenario.settings}) for p in tried if p.lossy]
        tried += _predict(replay, both)
    lossy = _best([p for p in tried if p.lossy], (exact or analysis).step_ms, WORTH_A_LOSS)
    sharding = None
    if replay and replay.ranks > 1:
        sharding = None if analysis.is_sharded else next(_predict(replay, [Scenario(SHARDING)]), None)
        tried += [*filter(None, [sharding]), *_predict(replay, _hardware_changes(replay))]
    should_shard = sharding is not None and _is_worth_sharding(sharding, analysis.step_ms)
    switch = next((p for p in tried if p.scenario == _SWITCH), None)
    return Advice(exact, lossy, _could_share_memory(analysis), tried, sharding, should_shard, switch)


def _is_worth_sharding(sharding: Prediction, step_ms: float) -> bool:
    """If it is faster, or if it frees much memory and is no slower."""
    gain = 1 - sharding.step_ms / step_ms
    return gain >= WORTH_A_CHANGE or (gain >= 0 and sharding.saved_memory_bytes >= WORTH_FREEING_BYTES)


def _config_changes(replay: Replay) -> Iterator[Scenario]:
    """In order of preference. Each exact one is tried with overlap on."""
    config = replay.config
    if replay.analysis.stock:
        yield _SWITCH
    overlap = {} if config.overlap else {"overlap": True}
    if overlap:
        yield Scenario(overlap)
    is_auto = replay.analysis.setting("strategy", "name", "auto") == "auto"
    auto: dict[str, object] = {} if is_auto else {"strategy.name": "auto"}
    auto |= {} if config.strategy.split_embeddings else {"strategy.split_embeddings": True}
    auto |= {} if config.strategy.compact else {"strategy.compact": True}
    if auto:
        yield Scenario(overlap | auto)
        for size in ("1MiB", "4MiB", "25MiB"):
            yield Scenario(overlap | {"strategy.name": "size", "strategy.bucket_size": size})
    for codec in {"none": ("bf16", "int8"), "bf16": ("int8",), "fp16": ("int8",)}.get(config.codec.name, ()):
        yield Scenario({"codec.name": codec})


def _hardware_changes(replay: Replay) -> Iterator[Scenario]:
    if replay.analysis.model["transport"] != "shared_memory":
        yield Scenario(link=float(f"{4 * replay.network.bits_per_second:.1g}"))
        yield Scenario(ranks=4 * replay.ranks)


def _predict(replay: Replay, scenarios: Iterator[Scenario] | list[Scenario]) -> Iterator[Prediction]:
    for scenario in scenarios:
        try:
            yield replay.predict(scenario)
        except NoPrediction:
            continue


def _best(predictions: list[Prediction], step_ms: float, worth: float) -> Prediction | None:
    """The first that comes close to the fastest, if it gains enough."""
    fastest = min((p.step_ms for p in predictions), default=step_ms)
    good = (p for p in predictions if p.step_ms <= min(fastest + 0.02 * step_ms, (1 - worth) * step_ms))
    return next(good, None)


def _could_share_memory(analysis: Analysis) -> bool:
    one_host = len({start["host"] for start in analysis.attempt.starts.values()}) == 1
    refused = analysis.model["config"].get("transport") == "collective"
    return one_host and refused and analysis.model["device"] == "cpu" and analysis.attempt.world > 1
