"""Checks one source of settings, and flattens it to `{"strategy.name": value, ...}`."""

import difflib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from gradhooks.config import files, values
from gradhooks.config.schema import KEYS, SECTIONS
from gradhooks.errors import ConfigError

_SYNONYMS = {
    mark.known_as: name.rpartition(".")[2] for name, mark in (KEYS | SECTIONS).items() if mark.known_as
}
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


def holds_options(key: str) -> bool:
    """Whether the key's value is a table of free-form settings, which sources merge entry by entry."""
    return key in KEYS and KEYS[key].read is values.options


def _entries(table: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Each dotted key with its value, however the source divides keys between tables and dots."""
    for spelled, value in table.items():
        parts = f"{prefix}{spelled}".split(".", 2)
        key = ".".join(map(values.fold, parts[:2]))
        if len(parts) == 3 and holds_options(key):  # a plugin's own keys keep their case
            yield key, {parts[2]: value}
        elif len(parts) == 3:
            yield f"{key}.{parts[2]}", value
        elif key not in SECTIONS:
            yield key, value
        elif isinstance(value, Mapping):
            yield from _entries(value, f"{key}.")
        elif value is not None:
            short_for = SECTIONS[key].short_for
            yield f"{key}.{short_for}" if short_for else key, value


def _add(flat: dict[str, Any], key: str, value: Any, source: str) -> None:
    if key in SECTIONS:
        raise ValueError(f"this is a section, with the keys {', '.join(_keys_of(key))}.")
    if key not in KEYS:
        raise ValueError(f"unknown key. {_advice(key)}")
    parsed = KEYS[key].read(value)
    if holds_options(key) and not parsed.keys() & flat.get(key, {}).keys():
        parsed = flat.pop(key, {}) | parsed
    if key in flat:
        raise ValueError("this key is given twice.")
    if KEYS[key].read is values.size and parsed < 1024 and values.is_bare_number(value):
        advice = f'Did you mean "{parsed} MiB"? If not, write "{parsed} B".'
        warnings.warn(
            f"{source}: {key}: {parsed} means {parsed} bytes. {advice}", ConfigWarning, stacklevel=2
        )
    if padded := values.padded(parsed):
        message = f"{values.show(padded)} begins or ends with a space, which counts as part of it."
        warnings.warn(f"{source}: {key}: {message}", ConfigWarning, stacklevel=2)
    flat[key] = parsed


def _keys_of(section: str) -> list[str]:
    """The names in a section, or with "" those at the top."""
    places = (key.rpartition(".") for key in KEYS | SECTIONS)
    return [name for home, _, name in places if home == section]


def _advice(key: str) -> str:
    """The nearest key, which may be in another section, and the keys that are valid in this place."""
    section, _, leaf = key[:80].rpartition(".")
    nearest = _nearest(section, _SYNONYMS.get(leaf, leaf))
    advice = f'Did you mean "{nearest}"? ' if nearest else ""
    if section and nearest in KEYS and "." not in nearest:
        advice += "It goes above the first section. "
    here = _keys_of(section) or _keys_of("")
    place = f"of [{section}]" if section in SECTIONS else "at the top"
    return f"{advice}The keys {place} are {', '.join(here)}."


def _nearest(section: str, leaf: str) -> str | None:
    def likeness(known: str) -> float:
        home, _, name = known.rpartition(".")
        near = difflib.SequenceMatcher(None, section, home).ratio()
        return difflib.SequenceMatcher(None, leaf, name).ratio() + (0.15 * near if near > 0.5 else 0)

    nearest = max(KEYS | SECTIONS, key=likeness)
    return nearest if likeness(nearest) >= 0.65 else None
