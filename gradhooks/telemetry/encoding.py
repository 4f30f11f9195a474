"""Records as lines of ASCII JSON."""

import json
from collections.abc import Mapping
from typing import Any

_encode = json.JSONEncoder(separators=(",", ":"), default=str).encode


def line(record: Mapping[str, Any]) -> str:
    return _encode(record) + "\n"


def step_line(record: Mapping[str, Any]) -> str:
    """A step with its times rounded to a microsecond, which the size bound counts on."""
    buckets = [_rounded(timing) for timing in record["buckets"]]
    return line(_rounded(record) | {"time": round(record["time"], 6), "buckets": buckets})


def _rounded(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: round(value, 3) if isinstance(value, float) else value for name, value in fields.items()}
