"""Reads a TOML, YAML or JSON file into plain data, within limits of size and nesting."""

import codecs
import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gradhooks.errors import ConfigError

MAX_BYTES = 256 << 10
MAX_DEPTH = 16
MAX_VALUES = 20_000
TOO_DEEP = f"it nests deeper than the limit of {MAX_DEPTH} levels."
TOO_MANY = f"it holds more than the limit of {MAX_VALUES:,} values."

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it begins with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FORMATS = {".toml": "TOML", ".yaml": "YAML", ".yml": "YAML", ".json": "JSON"}
_UNQUOTED = re.compile(r"(\s*[\w.-]+\s*=\s*)(\w[\w .:/-]*)(#.*)?")
_MAX_UNQUOTED = 32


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
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8")
    if encoding == "utf-8" and raw[:2].count(0) == 1:  # UTF-16 without a mark
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {encoding.upper()} text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise ValueError("it is not a text file.")
    return re.sub(r"\r\n?", "\n", text.lstrip("\ufeff")).replace("\xa0", " ")


def _guess_format(text: str) -> str:
    first = next((line for line in map(str.strip, text.split("\n")) if line and line[0] != "#"), "")
    if first.startswith("{"):
        return "JSON"
    return "TOML" if re.match(r"""\[|[\w."' \t-]+=""", first) else "YAML"


def _parse(text: str, language: str) -> Any:
    if not text.strip():
        return {}
    if language == "YAML":
        from gradhooks.config.yaml_text import parse_yaml

        return parse_yaml(text)
    return _parse_toml(text) if language == "TOML" else _parse_json(text)


def syntax_error(language: str, text: str, line: int, reason: str) -> ValueError:
    lines = text.split("\n")
    source = lines[min(line, len(lines)) - 1].strip()
    shown = "".join(c if c.isprintable() else " " for c in source[:100])
    hint = " Use straight quotes." if re.search("[\u2018\u2019\u201c\u201d]", source) else ""
    return ValueError(f"line {line} is not valid {language}: {reason}.{hint}\n    {shown}".rstrip())


def _parse_toml(text: str) -> Any:
    if re.search(r"(?:\.[^.\n=,]++){200}", text):  # tomllib takes quadratic time over a dotted key
        raise ValueError(TOO_DEEP)
    lines, repairs = text.split("\n"), 0
    while True:
        try:
            return tomllib.loads("\n".join(lines))
        except tomllib.TOMLDecodeError as error:
            place = re.search(r"at line (\d+)", str(error))
            line = int(place[1]) if place else len(text.rstrip().split("\n"))
            reason = str(error).partition(" (at ")[0]
        if reason.startswith(("Cannot overwrite", "Cannot declare")):
            raise syntax_error("TOML", text, line, "this key is given twice")
        unquoted = _UNQUOTED.fullmatch(lines[line - 1])
        if not unquoted or repairs == _MAX_UNQUOTED:
            raise syntax_error("TOML", text, line, reason)
        # `overlap = False` and `bucket_size = 4 MiB` are not TOML, but each can mean only one thing.
        word = unquoted[2].strip()
        lines[line - 1] = unquoted[1] + (word.lower() if word.lower() in ("true", "false") else f'"{word}"')
        repairs += 1


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        raise syntax_error("JSON", text, error.lineno, error.msg) from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {json.dumps(key[:60])} is given twice.")
        table[key] = value
    return table
