"""Checks one source of settings, and flattens it to `{"strategy.name": value, ...}`."""

import difflib
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from gradhooks.config import files, plugins, values
from gradhooks.errors import ConfigError

PARSERS: dict[str, Callable[[Any], Any]] = {
    "transport": values.choice("auto", "collective", "shared_memory"),
    "overlap": values.boolean,
    "strategy.name": partial(plugins.canonical, "strategy"),
    "strategy.bucket_size": values.size,
    "strategy.depth": values.integer(0, 100),
    "strategy.groups": values.groups,
    "strategy.split_embeddings": values.boolean,
    "strategy.plan": values.optional(values.path),
    "strategy.options": values.options,
    "codec.name": partial(plugins.canonical, "codec"),
    "codec.block_size": values.integer(8, 65536),
    "codec.rank": values.integer(1, 1024),
    "codec.options": values.options,
    "telemetry.enabled": values.boolean,
    "telemetry.dir": values.optional(values.path),
    "telemetry.prometheus_port": values.optional(values.integer(1, 65535)),
    "telemetry.prometheus_host": values.text,
    "watchdog.warn_after": values.duration,
    "watchdog.abort_after": values.duration,
    "watchdog.check_weights_every": values.integer(0, 10**9, off=0),
}
SECTIONS = ("strategy", "codec", "telemetry", "watchdog")
_SHORTHAND = {"strategy": "strategy.name", "codec": "codec.name", "telemetry": "telemetry.enabled"}
_SYNONYMS = {"bucket_cap_mb": "bucket_size", "timeout": "abort_after", "compression": "codec", "type": "name"}
_MAX_PROBLEMS = 10


class ConfigWarning(UserWarning):
    """A config is valid, but probably not what was meant."""


def flatten(data: Any, source: str) -> dict[str, Any]:
    """The parsed value of each key given. One `ConfigError` lists all that is wrong, naming `source`."""
    if data is not None and not isinstance(data, Mapping):
        raise ConfigError(f"{source}: a config is a table of keys and values, not {values.show(data)}.")
    try:
        files.check_limits(data)
    except ValueError as error:
        raise ConfigError(f"{source}: {error}") from None
    flat: dict[str, Any] = {}
    problems = []
    for key, value in _entries(data or {}, ""):
        try:
            _add(flat, key, value, source)
        except ValueError as error:
            problems.append(f"{source}: {values.show(key).strip(chr(34))}: {error}")
        if len(problems) == _MAX_PROBLEMS:
            problems.append(f"{source}: stopped after {_MAX_PROBLEMS} errors.")
            break
    if problems:
        raise ConfigError("\n".join(problems))
    return flat


def _entries(table: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Each dotted key with its value, however the source divides keys between tables and dots."""
    for spelled, value in table.items():
        parts = f"{prefix}{spelled}".split(".", 2)
        key = ".".join(map(values.fold, parts[:2]))
        if len(parts) == 3 and key.endswith(".options"):  # a plugin's own keys keep their case
            yield key, {parts[2]: value}
        elif len(parts) == 3:
            yield f"{key}.{parts[2]}", value
        elif key not in SECTIONS:
            yield key, value
        elif isinstance(value, Mapping):
            yield from _entries(value, f"{key}.")
        elif value is not None:
            yield _SHORTHAND.get(key, key), value


def _add(flat: dict[str, Any], key: str, value: Any, source: str) -> None:
    if key in SECTIONS:
        raise ValueError(f"this is a section, with the keys {', '.join(_keys_of(key))}.")
    if key not in PARSERS:
        raise ValueError(f"unknown key. {_advice(key)}")
    parsed = PARSERS[key](value)
    if key.endswith(".options") and not parsed.keys() & flat.get(key, {}).keys():
        parsed = flat.pop(key, {}) | parsed
    if key in flat:
        raise ValueError("this key is given twice.")
    if key == "strategy.bucket_size" and parsed < 1024 and values.is_bare_number(value):
        advice = f'Did you mean "{parsed} MiB"? If not, write "{parsed} B".'
        warnings.warn(
            f"{source}: {key}: {parsed} means {parsed} bytes. {advice}", ConfigWarning, stacklevel=2
        )
    flat[key] = parsed


def _keys_of(section: str) -> list[str]:
    return [key.partition(".")[2] for key in PARSERS if key.startswith(f"{section}.")]


def _advice(key: str) -> str:
    """The nearest key, which may be in another section, and the keys that are valid in this place."""
    section, _, leaf = key[:80].rpartition(".")
    nearest = _nearest(section, _SYNONYMS.get(leaf, leaf))
    advice = f'Did you mean "{nearest}"? ' if nearest else ""
    if section and nearest in ("transport", "overlap"):
        advice += "It goes above the first section. "
    here = _keys_of(section) or ["transport", "overlap", *SECTIONS]
    place = f"of [{section}]" if section in SECTIONS else "at the top"
    return f"{advice}The keys {place} are {', '.join(here)}."


def _nearest(section: str, leaf: str) -> str | None:
    def likeness(known: str) -> float:
        home, _, name = known.rpartition(".")
        near = 0.15 * difflib.SequenceMatcher(None, section, home).ratio()
        return difflib.SequenceMatcher(None, leaf, name).ratio() + near

    nearest = max([*PARSERS, *SECTIONS], key=likeness)
    return nearest if likeness(nearest) >= 0.65 else None
