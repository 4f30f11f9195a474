"""A plan: which gradients travel together, and in what order."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradhooks.errors import ConfigError
from gradhooks.text import escaped

FORMAT = 1
COMPACT_DTYPES = ("bfloat16", "float16")
_MAX_FILE_BYTES = 64 << 20


@dataclass(frozen=True)
class BucketPlan:
    names: tuple[str, ...]
    nbytes: int
    split: str | None = None
    """For an embedding alone in its bucket. "tied": the bucket carries its dense part, and the touched rows
    follow. "rows": only rows travel, and the bucket stays home unless a rank has a dense gradient."""
    compact: str | None = None
    """The 16-bit dtype in which its float32 gradients make their first hop. What that cuts off follows."""


@dataclass(frozen=True)
class Plan:
    """Buckets in launch order. `print(plan)` shows them as a table."""

    strategy: str
    buckets: tuple[BucketPlan, ...]

    def __str__(self) -> str:
        lines = [f"{'bucket':>6}  {'bytes':>13}  parameters"]
        for index, bucket in enumerate(self.buckets):
            note = {"tied": " (dense part; rows follow)", "rows": " (rows only)"}.get(bucket.split or "", "")
            note += f" (first hop in {bucket.compact})" if bucket.compact else ""
            lines.append(f"{index:>6}  {bucket.nbytes:>13,}  {summarize(bucket.names)}{note}")
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        buckets = [
            {"bytes": b.nbytes, "parameters": list(b.names), "split": b.split}
            | ({"compact": b.compact} if b.compact else {})
            for b in self.buckets
        ]
        return {"format": FORMAT, "strategy": self.strategy, "buckets": buckets}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Plan":
        buckets = (
            BucketPlan(tuple(b["parameters"]), int(b["bytes"]), b["split"], b.get("compact"))
            for b in data["buckets"]
        )
        return cls(data["strategy"], tuple(buckets))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON, for `strategy.plan` to pin. Several ranks may save to one path."""
        target = Path(path)
        draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
        draft.write_text(json.dumps(self.to_dict(), indent=1) + "\n")
        draft.replace(target)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        try:
            if os.path.getsize(path) > _MAX_FILE_BYTES:
                raise ValueError(f"it is larger than {_MAX_FILE_BYTES >> 20} MiB")
            data = json.loads(Path(path).read_bytes())
            if data["format"] != FORMAT:
                raise ValueError(f"it has format {data['format']!r}, and this release reads format {FORMAT}")
            _check_buckets(data["buckets"])
            return cls.from_dict(data)
        except (OSError, ValueError, OverflowError, RecursionError) as error:
            raise ConfigError(f"{path}: cannot read this plan: {error}") from error
        except (KeyError, TypeError) as error:
            raise ConfigError(f"{path}: this is not a plan written by model.plan.save()") from error


def _check_buckets(buckets: Any) -> None:
    """Raise `ValueError` for stored buckets that would fit no model."""
    if not isinstance(buckets, list):
        raise ValueError('its "buckets" are not a list')
    seen: set[str] = set()
    for index, bucket in enumerate(buckets):
        names, split = bucket["parameters"], bucket["split"]
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError(f'the "parameters" of bucket {index} are not a list of names')
        if split and split not in ("tied", "rows"):
            raise ValueError(f'the "split" of bucket {index} is not "tied", "rows" or null')
        if bucket.get("compact") not in (None, *COMPACT_DTYPES):
            raise ValueError(f'the "compact" of bucket {index} is not "bfloat16", "float16" or null')
        for name in names:
            if name in seen:
                raise ValueError(f"bucket {index} repeats the parameter {name!r}")
            seen.add(name)


def summarize(names: tuple[str, ...] | list[str], most: int = 6) -> str:
    """The names, fit to print, with the middle of a long list left out."""
    if len(names) <= most:
        return escaped(", ".join(names))
    return escaped(f"{', '.join(names[: most - 1])}, ... {names[-1]} ({len(names)} in all)")
