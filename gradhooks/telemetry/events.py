"""Warnings and faults, for the user's terminal and the run folder alike."""

import logging
import time
from collections.abc import Sequence
from typing import Literal

from gradhooks.telemetry.recorder import emit_all
from gradhooks.text import escaped_lines

last_stuck_at = 0.0
"""When this process last warned of a long wait, by `time.monotonic`."""


def report(
    level: Literal["warning", "error"], message: str, ranks: Sequence[int] = (), stuck: bool = False
) -> None:
    """`ranks` are those at fault, if they are known. `stuck` marks the warning of a long wait."""
    global last_stuck_at
    last_stuck_at = time.monotonic() if stuck else last_stuck_at
    getattr(logging.getLogger("gradhooks"), level)("gradhooks: %s", escaped_lines(message))
    record = {"kind": "event", "time": time.time(), "level": level, "message": message, "ranks": [*ranks]}
    emit_all(record | {"stuck": True} if stuck else record)
