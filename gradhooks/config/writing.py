"""Writes settings as TOML, YAML or JSON that people can read and `load` takes back."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from gradhooks.config import values
from gradhooks.config.layers import dotted, nest
from gradhooks.config.schema import KEYS

SUFFIXES = (".toml", ".yaml", ".yml", ".json")
_FORMAT_BY_READER: dict[object, Callable[[Any], str]] = {
    values.size: values.format_size,
    values.duration: values.format_duration,
}


def dumps(tables: Mapping[str, Any], suffix: str = ".toml") -> str:
    """Text for a result of `to_dict` or `combine`, in the format of a file with this suffix."""
    readable = _with_units(tables)
    if suffix.lower() == ".json":
        return json.dumps(readable, indent=2) + "\n"
    if suffix.lower() in (".yaml", ".yml"):
        from gradhooks.config.yaml_text import format_yaml

        return format_yaml(readable)
    sections = {name: table for name, table in readable.items() if isinstance(table, dict)}
    blocks = [_toml_lines({key: value for key, value in readable.items() if key not in sections})]
    blocks += [f"[{name}]\n{_toml_lines(table)}" for name, table in sections.items()]
    return "\n".join(filter(None, blocks))


def _with_units(tables: Mapping[str, Any]) -> dict[str, Any]:
    flat = dotted(tables)
    for key, mark in KEYS.items():
        if mark.read in _FORMAT_BY_READER and isinstance(flat.get(key), int | float):
            flat[key] = _FORMAT_BY_READER[mark.read](flat[key])
    return nest(flat)


def _toml_lines(table: Mapping[str, Any]) -> str:
    return "".join(f"# {k} is unset\n" if v is None else f"{_toml_pair(k, v)}\n" for k, v in table.items())


def _toml_pair(key: str, value: Any) -> str:
    return f"{key if re.fullmatch(r'[A-Za-z0-9_-]+', key) else _toml_value(key)} = {_toml_value(value)}"


def _toml_value(value: Any) -> str:
    if isinstance(value, Mapping):  # TOML has no null, so such a key is left out
        return "{" + ", ".join(_toml_pair(k, v) for k, v in value.items() if v is not None) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml_value, value)) + "]"
    return "".join(c if c.isprintable() else _toml_escape(c) for c in json.dumps(value, ensure_ascii=False))


def _toml_escape(character: str) -> str:
    code = ord(character)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
