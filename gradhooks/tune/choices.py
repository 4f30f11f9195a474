"""The configs to compare, the order to try them in, and which one won. Imports no torch."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gradhooks.config import Config, to_dict
from gradhooks.config.layers import Layers, dotted

BASELINE = "as given"
EXACT = (
    "strategy=auto",
    "strategy=size strategy.bucket_size=1MiB",
    "strategy=size strategy.bucket_size=4MiB",
    "strategy=size strategy.bucket_size=25MiB",
    "strategy=layer",
    "strategy=single overlap=false",
)
LOSSY = ("codec=bf16", "codec=fp16", "codec=int8")
SMALLEST_GAIN = 0.02


def changes(choice: str) -> dict[str, Any]:
    """The dotted keys that a choice such as `strategy=size overlap=false` sets."""
    layers = Layers()
    for setting in choice.split() if choice != BASELINE else ():
        layers.add_setting(setting)
    layers.require_plan()
    unpinned = {"strategy.plan": None} if any(key.startswith("strategy.") for key in layers.given) else {}
    return unpinned | layers.given


def apply(base: Config, choice: str) -> Config:
    layers = Layers()
    layers.add_config(base)
    layers.update(changes(choice), choice)
    return layers.build()


def distinct(base: Config, choices: Sequence[str]) -> dict[str, Config]:
    """The baseline, then each choice that gives a config not seen before."""
    configs = {BASELINE: base}
    for choice in choices:
        if (config := apply(base, choice)) not in configs.values():
            configs[choice] = config
    return configs


@dataclass(frozen=True)
class Step:
    choice: str
    timed: bool


def schedule(configs: Mapping[str, Config], steps: int) -> list[Step]:
    """Every choice forwards and then backwards, so that a steady drift in speed favours none."""
    order = [(choice, (steps + 1) // 2) for choice in configs]
    order += [(choice, steps // 2) for choice in reversed(list(configs))]
    planned: list[Step] = []
    for choice, timed in order:
        if not planned or planned[-1].choice != choice:
            planned += [Step(choice, False)] * _warm_up(configs[choice], first=not planned)
        planned += [Step(choice, True)] * timed
    return planned


def _warm_up(config: Config, first: bool) -> int:
    """`auto` settles within twenty steps. A script's first steps are slow whatever the config."""
    if config.strategy.name == "auto" and not config.strategy.plan:
        return 22
    return 8 if first else 2


@dataclass(frozen=True)
class Timing:
    steps: int
    low: float
    median: float
    high: float


def timings(ranks: Sequence[Mapping[str, Sequence[float]]]) -> dict[str, Timing]:
    """Quartiles for each choice with at least two timed steps. A step's time is the slowest rank's."""
    found = {}
    for choice in ranks[0]:
        slowest = [max(step) for step in zip(*(rank[choice] for rank in ranks), strict=False)]
        if len(slowest) >= 2:
            found[choice] = Timing(len(slowest), *statistics.quantiles(slowest, n=4, method="inclusive"))
    return found


def winner(measured: Mapping[str, Timing]) -> str:
    """The fastest choice that beats the baseline by more than noise, or else the baseline."""
    baseline = measured[BASELINE]
    clear = [
        choice
        for choice, timing in measured.items()
        if timing.median < baseline.median * (1 - SMALLEST_GAIN) and timing.high < baseline.low
    ]
    return min(clear, key=lambda choice: measured[choice].median, default=BASELINE)


def settings_to_write(given: Mapping[str, Any], used: Mapping[str, Any], choice: str) -> dict[str, Any]:
    """The user's own keys, the script's, and the choice's. `used` is the config that the script ran with."""
    defaults = dotted(to_dict(Config()))
    # The launcher gives ranks a copy of a pinned plan, so that path has to come from `given`.
    scripts = {
        key: value for key, value in dotted(used).items() if value != defaults[key] or key in dotted(given)
    }
    plan = dotted(given).get("strategy.plan", scripts.get("strategy.plan"))
    layers = Layers()
    layers.update(scripts | {"strategy.plan": plan}, "the script")
    layers.update(changes(choice), choice)
    layers.given = {key: value for key, value in layers.given.items() if value is not None}
    return layers.as_json()
