"""Warnings and faults, for the user's terminal and the run folder alike."""

import logging
import time
from collections.abc import Sequence
from typing import Literal

from gradhooks.telemetry.recorder import emit_all
from gradhooks.text import escaped_lines


def report(level: Literal["warning", "error"], message: str, ranks: Sequence[int] = ()) -> None:
    """`ranks` are those at fault, if they are known."""
    getattr(logging.getLogger("gradhooks"), level)("gradhooks: %s", escaped_lines(message))
    emit_all({"kind": "event", "time": time.time(), "level": level, "message": message, "ranks": [*ranks]})
