"""Single values as people type them. Each parser raises `ValueError` with a reason for the user."""

import datetime
import difflib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from gradhooks.text import escaped

MAX_SIZE = 1 << 40
MAX_SECONDS = 365 * 86400

# As in DDP's bucket_cap_mb, a megabyte is 2**20 bytes however it is spelled.
_SIZE_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    spelling: 1 << 10 * power
    for power, word in enumerate(("kilo", "mega", "giga", "tera"), start=1)
    for spelling in (word[0], f"{word[0]}b", f"{word[0]}i", f"{word[0]}ib", f"{word}byte", f"{word}bytes")
}
_TIME_UNITS = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for spelling in spellings.split()
}
_NUMBER = r"[+-]?(?:\d{1,3}(?:,\d{3}){2,}|\d[\d_]*(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?"
_QUANTITY = re.compile(rf"({_NUMBER})\s*([a-z]*)\s*")
_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")


def show(value: Any) -> str:
    """A value as it would be typed, short enough for one line of a message."""
    if isinstance(value, int) and value.bit_length() > 200:
        return "this number"
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool | None) else repr(value)
    text = escaped(text)
    return text if len(text) <= 60 else f"{text[:57]}..."


def fold(word: str) -> str:
    """One spelling for `Bucket-Size`, `bucket size` and `bucket_size`."""
    return re.sub(r"[\s-]+", "_", word.strip().lower())


def suggest(word: str, choices: Iterable[str]) -> str:
    """Sentences that name the nearest choice, then all of them."""
    choices = list(choices)
    nearest = difflib.get_close_matches(fold(word)[:80], choices, n=1, cutoff=0.5)
    guess = f'Did you mean "{nearest[0]}"? ' if nearest else ""
    return f"{guess}The choices are {', '.join(choices)}."


def _text(value: Any) -> str:
    """A scalar as lower-case text. Anything else, or anything very long, is text that no parser takes."""
    huge = isinstance(value, int) and value.bit_length() > 200
    text = str(value).strip().lower() if isinstance(value, str | Real) and not huge else "?"
    return text if len(text) <= 200 else "?"


def _number(text: str) -> float:
    return float(text.replace(",", "").replace("_", ""))


def boolean(value: Any) -> bool:
    text = _text(value)
    if text not in _TRUE + _FALSE:
        raise ValueError(f"{show(value)} is not true or false. {suggest(text, ['true', 'false'])}")
    return text in _TRUE


def is_off(value: Any) -> bool:
    """Whether the value is one of the words that people use to switch something off."""
    return value is None or _text(value) in ("false", "no", "off", "none", "null", "never", "disabled")


def integer(low: int, high: int, *, off: int | None = None) -> Callable[[Any], int]:
    """A parser of whole numbers in a range. With `off`, words such as `never` stand for that number."""

    def parse(value: Any) -> int:
        if off is not None and is_off(value):
            return off
        text = _text(value)
        number = _number(text) if re.fullmatch(_NUMBER, text) else math.nan
        if not (low <= number <= high and number.is_integer()):
            raise ValueError(f"{show(value)} is not a whole number from {low} to {high}.")
        return int(number)

    return parse


def size(value: Any) -> int:
    match = _QUANTITY.fullmatch(_text(value))
    if not match:
        raise ValueError(f'{show(value)} is not a size. Write it like "4 MiB", "0.5 MiB" or 4194304.')
    number, unit = _number(match[1]), match[2]
    if unit not in _SIZE_UNITS:
        guess = f"{match[1]} {unit[0].upper() if unit[0] in 'kg' else 'M'}iB"
        raise ValueError(
            f'{show(value)} has an unknown unit. Did you mean "{guess}"? Use B, KiB, MiB or GiB.'
        )
    if not unit and 0 < number < 1024 and not number.is_integer():
        raise ValueError(f'{show(value)} is not a whole number of bytes. Did you mean "{match[1]} MiB"?')
    if not 1 <= number * _SIZE_UNITS[unit] <= MAX_SIZE:
        raise ValueError(f'{show(value)} is not a size from 1 B to 1 TiB, such as "4 MiB".')
    return round(number * _SIZE_UNITS[unit])


def bits_per_second(text: str) -> float:
    """From `2gbit`, `500 Mbit/s` or `10Gbps`. Anything else gives 0, and the caller says what it accepts."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*([kmgt])(?:bits?(?:/s)?|bps)", text.strip().lower())
    return float(match[1]) * 1000 ** ("kmgt".index(match[2]) + 1) if match else 0.0


def is_bare_number(value: Any) -> bool:
    return re.fullmatch(_NUMBER, _text(value)) is not None


def duration(value: Any) -> float:
    """Seconds, from a number, `90 s`, `1h 30min`, a timedelta or `never`."""
    text = _text(value.total_seconds() if isinstance(value, datetime.timedelta) else value)
    if is_off(value) or text in ("inf", ".inf", "infinity"):
        return math.inf
    parts = _QUANTITY.findall(text)
    if re.fullmatch(_NUMBER, text):
        seconds = _number(text)
    elif parts and not _QUANTITY.sub("", text) and all(u in _TIME_UNITS and n[0] != "-" for n, u in parts):
        seconds = sum(_number(number) * _TIME_UNITS[unit] for number, unit in parts)
    else:
        raise ValueError(
            f'{show(value)} is not a duration. Write it like "500 ms", "60 s", "10 min" or "never".'
        )
    if not 0 < seconds <= MAX_SECONDS:
        raise ValueError(
            f'{show(value)} is not above zero and within a year. To switch it off, write "never".'
        )
    return float(seconds)


def choice(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if fold(_text(value)) not in choices:
            raise ValueError(f"{show(value)} is not a valid choice. {suggest(_text(value), choices)}")
        return fold(_text(value))

    return parse


def reduce_dtype(value: Any) -> str:
    name = _text(repr(value) if type(value).__module__ == "torch" else value).removeprefix("torch.")
    if name not in ("float32", "fp32"):
        raise ValueError(
            f'{show(value)} is not "float32", which is the only choice. To send 16 bits, set codec.name.'
        )
    return "float32"


def class_names(value: Any) -> tuple[str, ...]:
    """A list, or one text with commas."""
    names = value.replace(",", " ").split() if isinstance(value, str) else () if value is None else value
    if isinstance(names, list | tuple) and all(
        isinstance(name, str) and all(map(str.isidentifier, name.strip().split("."))) for name in names
    ):
        return tuple(name.strip() for name in names)
    raise ValueError(f'{show(value)} is not a list of class names, like ["Lion", "my_package.Shampoo"].')


def text(value: Any) -> str:
    """One line, as it is written. The line's end, which a YAML block scalar leaves, is no part of it."""
    if not isinstance(value, str):
        raise ValueError(f"{show(value)} is not text. Put it in quotes.")
    if not value.strip():
        raise ValueError("it is empty.")
    line = value.rstrip("\r\n")
    if re.search(r"[\x00-\x1f]", line):
        raise ValueError(
            f"{show(value)} holds a tab or another control character. Write a backslash as \\\\ or as /."
        )
    # The other surrogates are how Python holds the bytes of a file name that is not UTF-8.
    if re.search(r"[\ud800-\udc7f\udd00-\udfff]", line):
        raise ValueError(f"{show(value)} holds half of a surrogate pair. Write the character itself.")
    return line


def address(value: Any) -> str:
    return text(value.strip() if isinstance(value, str) else value)


def padded(value: Any) -> str | None:
    """A path or a pattern in a parsed value that begins or ends with a space, if there is one."""
    if isinstance(value, tuple):
        return next(filter(None, map(padded, value)), None)
    return value if isinstance(value, str) and value != value.strip() else None


def path(value: Any) -> str:
    return os.path.expanduser(text(os.fspath(value) if isinstance(value, os.PathLike) else value))


def optional(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`parse`, but an empty value or a word such as `none` leaves the key unset."""
    return lambda value: None if is_off(value) or _text(value) == "" else parse(value)


def groups(value: Any) -> tuple[tuple[str, ...], ...]:
    """Patterns for each bucket. A bucket with one pattern needs no brackets, and buckets may have labels."""
    if isinstance(value, Mapping):
        value = list(value.values())
    elif isinstance(value, str):
        if value.lstrip().startswith("["):
            raise ValueError(f"{show(value)} is not a list. Put each pattern in quotes, and not the list.")
        value = [pattern.strip() for pattern in value.split(",")] if value.strip() else []
    if isinstance(value, list | tuple):
        buckets = [[bucket] if isinstance(bucket, str) else bucket for bucket in value]
        if all(isinstance(bucket, list | tuple) and bucket for bucket in buckets):
            return tuple(tuple(text(pattern) for pattern in bucket) for bucket in buckets)
    raise ValueError(
        f'{show(value)} is not a list of patterns for each bucket, like [["head.*"], ["*.bias"]].'
    )


def options(value: Any) -> dict[str, Any]:
    """A plugin's settings, as data that survives JSON, since that is how they reach the ranks."""
    if value is not None and not isinstance(value, Mapping):
        raise ValueError(f"{show(value)} is not a table of keys and values.")
    return _plain(value or {})


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, datetime.date | datetime.time | os.PathLike):
        return str(value)
    if isinstance(value, str | bool | None):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    raise ValueError(f"{show(value)} is not text, a finite number, true, false, a list or a table.")


def format_size(nbytes: int) -> str:
    """The largest unit that states the size exactly."""
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes % (1 << shift) == 0:
            return f"{nbytes >> shift} {unit}"
    return f"{nbytes} B"


def format_duration(seconds: float) -> str:
    if seconds == math.inf:
        return "never"
    if seconds >= 120 and seconds % 60 == 0:
        return f"{int(seconds // 60)} min"
    return f"{seconds!r}".removesuffix(".0") + " s"
