"""Finds strategies and codecs by name: built in, by entry point, or as `module:Class`."""

import inspect
import pkgutil
import re
from typing import Any, Literal

from gradhooks.config import values
from gradhooks.errors import ConfigError

Kind = Literal["strategy", "codec"]

BUILT_IN = {
    "strategy": ("auto", "size", "per_parameter", "single", "layer", "groups"),
    "codec": ("none", "bf16", "fp16", "int8", "powersgd"),
}
_GROUP = {"strategy": "gradhooks.strategies", "codec": "gradhooks.codecs"}
_METHOD = {"strategy": "buckets", "codec": "reduce"}
_BASE = {"strategy": "gradhooks.strategies.base.Strategy", "codec": "gradhooks.codecs.Codec"}
_ALIASES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "power_sgd": "powersgd"}
_REFERENCE = re.compile(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*(\.\w+)*")


def _installed(kind: Kind) -> dict[str, str]:
    """The `module:Class` of each entry point, by its folded name."""
    from importlib.metadata import entry_points

    points = entry_points(group=_GROUP[kind])
    return {values.fold(point.name): f"{point.module}:{point.attr or ''}" for point in points}


def canonical(kind: Kind, value: Any) -> str:
    """The one spelling of a valid name, or a `ValueError`. Nothing is imported."""
    if kind == "codec" and values.is_off(value):
        return "none"
    name = value.strip() if isinstance(value, str) else ""
    if _REFERENCE.fullmatch(name):
        return name
    folded = _ALIASES.get(values.fold(name), values.fold(name))
    if folded in BUILT_IN[kind] or folded in _installed(kind):
        return folded
    advice = values.suggest(name, [*BUILT_IN[kind], *_installed(kind)])
    raise ValueError(f"{values.show(value)} is not a {kind}. {advice} Name your own as module:Class.")


def resolve(kind: Kind, name: str) -> type:
    """Import the class of a plugin, named by its entry point or as `module:Class`."""
    reference = name if ":" in name else _installed(kind).get(values.fold(name))
    if reference is None:
        advice = values.suggest(name, [*BUILT_IN[kind], *_installed(kind)])
        raise ConfigError(f'{kind}.name: no plugin "{name}" is installed. {advice}')
    try:
        found = pkgutil.resolve_name(reference)
    except Exception as error:
        raise ConfigError(
            f'{kind}.name: cannot load "{reference}": {type(error).__name__}: {error}'
        ) from error
    if not inspect.isclass(found) or inspect.isabstract(found) or not hasattr(found, _METHOD[kind]):
        raise ConfigError(
            f'{kind}.name: "{reference}" is not a {kind}. '
            f"Subclass {_BASE[kind]} and define {_METHOD[kind]}()."
        )
    return found
