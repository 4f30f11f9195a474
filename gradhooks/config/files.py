"""Reads a TOML, YAML or JSON file into plain data, within limits of size and nesting."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gradhooks.config.limits import MAX_BYTES, MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY, syntax_error
from gradhooks.errors import ConfigError

_FORMATS = {".toml": "TOML", ".yaml": "YAML", ".yml": "YAML", ".json": "JSON"}

# A string or a comment. Each pattern matches one that is never closed too, so a search takes linear time.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_TOML_TEXT = "|".join(
    (
        r'"{3}(?:[^"\\]|\\[\s\S]|"(?!""))*+"{0,5}',
        r"'{3}(?:[^']|'(?!''))*+'{0,5}",
        _STRING,
        r"'[^'\n]*+'?",
        r"#.*",
    )
)
_TOML_UNQUOTED = r"^(?P<key>[ \t]*+[\w.-]++[ \t]*+=[ \t]*+)(?P<word>\w[\w .:/-]*+)(?=[ \t]*+(?:#|$))"


def read(path: Path) -> Any:
    """The file's data. Errors name the file, and the line where the parser gives one."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 10} KiB. Is it a config?")
        text = _decode(raw)
        return _parse(text, _FORMATS.get(path.suffix.lower()) or _guess_format(text))
    except OSError as error:
        raise ConfigError(f"{path}: cannot read this config file: {error.strerror}.") from None
    except RecursionError:
        raise ConfigError(f"{path}: {TOO_DEEP}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


def check_limits(data: Any) -> None:
    """Raise `ValueError` if the data is too deep or too large, as data that contains itself is."""
    pending, seen = [(data, 1)], 0
    while pending:
        value, depth = pending.pop()
        if not isinstance(value, Mapping | list | tuple):
            continue
        seen += len(value)
        if depth > MAX_DEPTH or seen > MAX_VALUES:
            raise ValueError(TOO_DEEP if depth > MAX_DEPTH else TOO_MANY)
        pending += [(item, depth + 1) for item in (value.values() if isinstance(value, Mapping) else value)]


def _decode(raw: bytes) -> str:
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ValueError(
            f"line {line} is not {error.encoding.upper()} text ({error.reason}). Save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise ValueError("it is not a text file.")
    return re.sub(r"\r\n?", "\n", text.lstrip("\ufeff"))


def _guess_format(text: str) -> str:
    first = next((line for line in map(str.strip, text.split("\n")) if line and line[0] != "#"), "")
    if first.startswith("{"):
        return "JSON"
    return "TOML" if re.match(r"""\[|[\w."'\s-]+=""", first) else "YAML"


def _parse(text: str, language: str) -> Any:
    if not text.strip():
        return {}
    if language == "YAML":
        from gradhooks.config.yaml_text import parse_yaml

        return parse_yaml(text)
    return _parse_toml(text) if language == "TOML" else _parse_json(text)


def _parse_toml(text: str) -> Any:
    # tomllib takes quadratic time over a dotted key.
    if re.search(r"(?:\.[^.\n=,]++){200}", re.sub(_TOML_TEXT, "_", text)):
        raise ValueError(TOO_DEEP)
    # Strings and comments are matched first, and put back as they are.
    tidy = re.sub(f"({_TOML_TEXT})|\xa0", lambda match: match[1] or " ", text)
    tidy = re.sub(
        f"({_TOML_TEXT})|{_TOML_UNQUOTED}", lambda match: match[1] or _quoted(match), tidy, flags=re.M
    )
    try:
        return tomllib.loads(tidy)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = int(place[1]) if place else len(text.rstrip().split("\n"))
        reason = str(error).partition(" (at ")[0]
        twice = reason.startswith(("Cannot overwrite", "Cannot declare"))
        raise syntax_error("TOML", text, line, "this key is given twice" if twice else reason) from None


def _quoted(pair: re.Match[str]) -> str:
    """`overlap = False` and `bucket_size = 4 MiB` are not TOML, but each can mean only one thing."""
    word = pair["word"].strip()
    try:
        tomllib.loads(f"value = {word}")
    except tomllib.TOMLDecodeError:
        word = word.lower() if word.lower() in ("true", "false") else f'"{word}"'
    return pair["key"] + word


def _parse_json(text: str) -> Any:
    tidy = re.sub(f"({_STRING})|\xa0", lambda match: _escape_tabs(match[1] or " "), text)
    try:
        return json.loads(tidy, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        raise syntax_error("JSON", text, error.lineno, error.msg) from None


def _escape_tabs(string: str) -> str:
    """JSON takes a tab in a string only as an escape."""
    return re.sub(r"(\\.)|\t", lambda match: match[1] or r"\t", string)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {json.dumps(key[:60])} is given twice.")
        table[key] = value
    return table
