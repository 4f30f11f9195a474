"""One rank's file: what may still be written to it, and what happens when the disk is full."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gradhooks.telemetry import encoding
from gradhooks.telemetry.records import StartRecord

log = logging.getLogger("gradhooks")

# Bytes allowed from the start, and bytes added by each step. Over a million steps these come to 69 MB.
# Step lines without their buckets and places, which `sampling` rations, take under 31 MB more.
ALLOWANCES: dict[str, tuple[int, float]] = {
    "buckets": (14_000_000, 20),
    "figures": (2_000_000, 4),
    "places": (2_000_000, 4),
    "nonfinite": (500_000, 0.5),
    "spans": (6_000_000, 2),
    "plans": (8_000_000, 4),
    "events": (1_000_000, 1),
}
_ALLOWANCE_OF = {
    "span": "spans",
    "nonfinite": "nonfinite",
    "figures": "figures",
    "model": "plans",
    "plan": "plans",
    "profile": "plans",
    "optimizer": "plans",
    "scatter": "plans",
}
_NEEDED_LATER = ("start", "model", "plan")


class RankFile:
    """Appends records to `path`. Only the writer thread calls `write`."""

    def __init__(self, path: Path, start: StartRecord) -> None:
        self.path = path
        self.run_id = start["run_id"]
        self.dropped: Counter[str] = Counter()
        self.has_ended = False  # the error that ends the process is on record
        self._steps = 0
        self._spent: Counter[str] = Counter()
        self._owed = [encoding.line(start)]  # lines that later ones depend on, kept until they are written
        self._check_tail = True
        self._warned = False
        self._reported: dict[str, int] = {}

    def write(self, records: Iterable[Mapping[str, Any]]) -> None:
        lines, owed = list(self._owed), list(self._owed)
        for record in records:
            try:
                line = self._encode(record)
            except Exception:  # a span's argument may be any object
                self.dropped["malformed"] += 1
                continue
            lines.append(line)
            if record["kind"] in _NEEDED_LATER:
                owed.append(line)
        dropped = dict(self.dropped)
        # Said again only when a count has doubled, so that these lines cannot pile up.
        if news := any(count >= 2 * self._reported.get(why, 0) for why, count in dropped.items()):
            lines.append(encoding.line({"kind": "dropped", "counts": dropped}))
        try:
            self._append("".join(lines).encode())
        except OSError as error:
            self._owed, self._check_tail = owed, True
            self.dropped["disk"] += max(len(lines) - len(owed) - news, 1)
            self._warn_once(error)
        else:
            self._owed = []
            self._reported = dropped if news else self._reported

    def _encode(self, record: Mapping[str, Any]) -> str:
        if record["kind"] == "step":
            return self._encode_step(record)
        allowance = _ALLOWANCE_OF.get(record["kind"], "events")
        if self._left(allowance) < 200:  # no line is shorter: spare the work of encoding it
            self.dropped[allowance] += 1
            return ""
        line = encoding.line(record)
        return line if self._spend(allowance, len(line)) else ""

    def _encode_step(self, record: Mapping[str, Any]) -> str:
        """A step is always written, and its bucket timings and lines of code while their allowances last."""
        self._steps += 1 + (record["skipped"]["steps"] if "skipped" in record else 0)
        code = {name: record[name] for name in ("places", "sites") if name in record}
        if code and not self._spend("places", len(encoding.line(code))):
            record = {name: value for name, value in record.items() if name not in code}
        bare = encoding.step_line({**record, "buckets": []})
        whole = encoding.step_line(record) if record["buckets"] else bare
        return whole if self._spend("buckets", len(whole) - len(bare)) else bare

    def _left(self, allowance: str) -> float:
        initial, per_step = ALLOWANCES[allowance]
        return initial + per_step * self._steps - self._spent[allowance]

    def _spend(self, allowance: str, nbytes: int) -> bool:
        if nbytes > self._left(allowance):
            self.dropped[allowance] += 1
            return False
        self._spent[allowance] += nbytes
        return True

    def _append(self, data: bytes) -> None:
        if not data:
            return
        descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            # A crash or a full disk may have torn the last line. Don't let it spoil the next one too.
            size = os.fstat(descriptor).st_size if self._check_tail else 0
            if size and os.pread(descriptor, 1, size - 1) != b"\n":
                data = b"\n" + data
            while data:
                data = data[os.write(descriptor, data) :]
            self._check_tail = False
        finally:
            os.close(descriptor)

    def _warn_once(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            warn_unwritable(self.path, error)


def warn_unwritable(path: Path, error: OSError) -> None:
    reason = error.strerror or error
    log.warning("gradhooks: cannot write telemetry to %s: %s. Training goes on without it.", path, reason)
