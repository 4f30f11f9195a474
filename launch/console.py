"""Shows a job as it runs: each rank's lines behind its number, and the live status."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from .events import Lines

UPDATE_SECONDS = 0.1


class Console:
    def __init__(self, folder: Path) -> None:
        from gradhooks.report.live import LiveView  # late: this loads while the cluster starts

        self._view = LiveView(folder)
        self._updated = 0.0
        # Noted now, since the view replaces sys.stdout while it is up.
        self._stdout, self._stderr = sys.stdout, sys.stderr

    def __enter__(self) -> "Console":
        self._view.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._view.__exit__(*exception)

    def lines(self, lines: Lines) -> None:
        prefix = f"[rank {lines.rank}] "
        text = lines.data.decode(errors="replace").removesuffix("\n")
        stream = self._stderr if lines.stderr else self._stdout
        self._write(prefix + text.replace("\n", f"\n{prefix}"), stream)

    def notice(self, text: str) -> None:
        self._write(f"gradhooks: {text}", self._stderr)

    def update(self) -> None:
        if time.monotonic() - self._updated >= UPDATE_SECONDS:
            with _surviving(self._stdout):
                self._view.update()
            self._updated = time.monotonic()

    def _write(self, text: str, stream: TextIO) -> None:
        if stream.isatty() and self._stdout.isatty():
            self._view.print(text)
        else:
            write(text, stream)


def write(text: str, stream: TextIO) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with _surviving(stream):
        stream.write(text.encode(encoding, "replace").decode(encoding) + "\n")
        stream.flush()


@contextmanager
def _surviving(stream: TextIO) -> Iterator[None]:
    """A reader that has gone, as `head` does, or a full disk, is no reason to end the job."""
    try:
        yield
    except OSError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
