"""Strategies turn parameters and measurements into a plan."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gradhooks.config.plugins import resolve
from gradhooks.config.schema import StrategyConfig
from gradhooks.errors import ConfigError
from gradhooks.plan import BucketPlan, Plan
from gradhooks.strategies.auto import Auto
from gradhooks.strategies.base import ParameterInfo, Strategy
from gradhooks.strategies.cost import Link
from gradhooks.strategies.fixed import Groups, Layer, PerParameter, Single, Size

__all__ = ["FIXED", "Link", "ParameterInfo", "Strategy", "make_plan"]

FIXED: dict[str, type[Strategy]] = {
    "size": Size,
    "per_parameter": PerParameter,
    "single": Single,
    "layer": Layer,
    "groups": Groups,
}


def make_plan(config: StrategyConfig, parameters: Sequence[ParameterInfo], link: Link | None = None) -> Plan:
    """Plan `parameters`, which come in the order their gradients are expected."""
    if config.plan is not None:
        return _pinned(config.plan, parameters, config.compact)
    kind = Auto if config.name == "auto" else FIXED.get(config.name) or resolve("strategy", config.name)
    chosen = [list(names) for names in kind(config).buckets(parameters, link)]
    _check_cover(chosen, parameters, f"strategy {config.name!r}")
    return Plan(config.name, _divide(chosen, parameters))


def _pinned(path: str, parameters: Sequence[ParameterInfo], may_compact: bool) -> Plan:
    saved = Plan.load(path)
    chosen = [bucket.names for bucket in saved.buckets]
    _check_cover(chosen, parameters, f"{path}: this plan is for another model, as it")
    buckets = {name: bucket for bucket in saved.buckets for name in bucket.names}
    marked = []
    for parameter in parameters:
        bucket = buckets[parameter.name]
        is_compact = may_compact and parameter.dtype == "float32" and bucket.split != "rows"
        marked.append(replace(parameter, split=bucket.split, compact=bucket.compact if is_compact else None))
    return Plan(saved.strategy, _divide(chosen, marked))


def _check_cover(chosen: Sequence[Sequence[str]], parameters: Sequence[ParameterInfo], culprit: str) -> None:
    counts = Counter(str(name) for names in chosen for name in names)
    for parameter in parameters:
        count = counts.pop(parameter.name, 0)
        if count != 1:
            problem = "leaves out" if count == 0 else "repeats"
            raise ConfigError(f"{culprit} {problem} the parameter {parameter.name!r}")
    if counts:
        raise ConfigError(f"{culprit} names {next(iter(counts))!r}, which is not a trainable parameter")


def _divide(chosen: Sequence[Sequence[str]], parameters: Sequence[ParameterInfo]) -> tuple[BucketPlan, ...]:
    """Give each dtype, device and split embedding a bucket of its own. Those that stay home go last."""
    by_name = {parameter.name: parameter for parameter in parameters}
    buckets = []
    for names in chosen:
        parts: dict[object, list[ParameterInfo]] = {}
        for p in map(by_name.__getitem__, names):
            parts.setdefault(p.name if p.split else (p.dtype, p.device), []).append(p)
        for part in parts.values():
            nbytes, first = sum(p.nbytes for p in part), part[0]
            buckets.append(BucketPlan(tuple(p.name for p in part), nbytes, first.split, first.compact))
    return tuple(sorted(buckets, key=lambda bucket: bucket.split == "rows"))
