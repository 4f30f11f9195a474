"""Records as lines of ASCII JSON. Steps have templates, which round to a microsecond and beat `json`."""

import json
from collections.abc import Iterable, Mapping
from json.encoder import encode_basestring_ascii as quote
from operator import itemgetter
from typing import Any

_STEP_FIELDS = {
    "model": "%d",
    "step": "%d",
    "plan": "%d",
    "time": "%.6f",
    "forward_start": "%.3f",
    "forward_wait": "%.3f",
    "forward_end": "%.3f",
    "backward_start": "%.3f",
    "backward_end": "%.3f",
    "end": "%.3f",
    "exposed_ms": "%.3f",
    "extra_bytes": "%d",
}
_STEP = '{"kind":"step",' + "".join(f'"{name}":{form},' for name, form in _STEP_FIELDS.items())
_TEMPLATED = {"kind", "buckets", *_STEP_FIELDS}
_step_values = itemgetter(*_STEP_FIELDS)

_BUCKET = '{"index":%d,"bytes":%d,"ready":%.3f,"launched":%.3f,"started":%.3f,"finished":%.3f,"last":%s}'
_bucket_numbers = itemgetter("index", "bytes", "ready", "launched", "started", "finished")

_encode = json.JSONEncoder(separators=(",", ":"), default=str).encode


def line(record: Mapping[str, Any]) -> str:
    return _encode(record) + "\n"


def buckets(timings: Iterable[Mapping[str, Any]]) -> str:
    return ",".join([_BUCKET % (*_bucket_numbers(timing), quote(timing["last"])) for timing in timings])


def step_line(record: Mapping[str, Any], encoded_buckets: str) -> str:
    optional = "".join([f'"{name}":{_value(record[name])},' for name in record.keys() - _TEMPLATED])
    return f'{_STEP % _step_values(record)}{optional}"buckets":[{encoded_buckets}]}}\n'


def _value(value: Any) -> str:
    return f"{value:.3f}" if isinstance(value, float) else _encode(value)
