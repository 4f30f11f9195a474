"""A line of status for a running job, from the ends of its rank files."""

import os
import time
from collections import defaultdict, deque
from pathlib import Path
from types import TracebackType

import numpy as np
from rich.console import Console
from rich.live import Live
from rich.text import Text

from gradhooks.report import lines
from gradhooks.report.lateness import find_straggler
from gradhooks.report.run import Record, Table
from gradhooks.report.text import ms, percent
from gradhooks.telemetry.folder import rank_files

WINDOW = 40
"""The figures are medians over this many of the latest steps."""
TERMINAL_PERIOD = 0.5
PLAIN_PERIOD = 10.0
_CHUNK = 4 << 20


class Tail:
    """Follows a run folder, and keeps the latest steps of the newest attempt."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._offsets: dict[int, int] = defaultdict(int)
        self._run_of: dict[int, str] = {}
        self._starts: dict[str, tuple[float, int]] = {}  # each attempt's beginning and number
        self._rows: dict[tuple[str, int], dict[int, deque[bytes]]] = {}
        self._device = "cpu"

    def read(self) -> None:
        try:
            for rank, path in rank_files(self.folder).items():
                self._read_rank(rank, path)
        except OSError:  # the folder is not there yet, or no longer
            return

    def status(self) -> str | None:
        """None until the newest attempt has made a step. Of several wrappers, the one that waits most."""
        newest = max(self._starts, key=self._starts.__getitem__, default="")
        self._rows = {key: rows for key, rows in self._rows.items() if key[0] == newest}
        tables = [Table.of({r: b"".join(own) for r, own in rows.items()}) for rows in self._rows.values()]
        if not (tables := [table for table in tables if len(table)]):
            return None
        steps = max(int(table.steps[-1]) for table in tables) + 1
        table = max((table.complete() for table in tables), key=lambda t: float(np.median(t.exposed)))
        step_ms, exposed_ms = (float(np.median(np.median(x, axis=1))) for x in (table["end"], table.exposed))
        late = find_straggler(table, self._device)
        parts = [
            f"step {steps:,}",
            f"{ms(step_ms)} a step",
            f"{percent(exposed_ms / max(step_ms, 0.001))} exposed",
            f"rank {late.rank} late by {ms(late.late_ms)}" if late else "no late rank",
        ]
        attempt = self._starts.get(newest, (0, 0))[1]
        return ", ".join(parts + ([f"attempt {attempt}"] if attempt else []))

    def _read_rank(self, rank: int, path: Path) -> None:
        if path.stat().st_size <= self._offsets[rank]:
            return
        with open(path, "rb") as file:
            file.seek(self._offsets[rank])
            for line in file.readlines(_CHUNK):
                if not line.endswith(b"\n"):
                    break
                self._offsets[rank] += len(line)
                if not line.startswith((b'{"kind":"span"', b'{"kind":"plan"', b'{"kind":"profile"')):
                    try:
                        self._take(rank, lines.parse(line))
                    except lines.DAMAGED:
                        continue

    def _take(self, rank: int, record: Record) -> None:
        if record["kind"] == "start":
            self._run_of[rank] = record["run_id"]
            began = record["time"] + record["clock_offset"]
            self._starts.setdefault(record["run_id"], (began, record["attempt"]))
        elif record["kind"] == "model":
            self._device = record["device"]
        elif record["kind"] == "step":
            row = lines.step_row(record, 0)
            rows = self._rows.setdefault((self._run_of.get(rank, ""), record["model"]), {})
            rows.setdefault(rank, deque(maxlen=WINDOW)).append(row)


class LiveView:
    """On a terminal, a status line under the log. Elsewhere, a plain line now and then."""

    def __init__(self, folder: str | os.PathLike[str], console: Console | None = None) -> None:
        self._tail = Tail(Path(folder))
        self._console = console or Console(markup=False, highlight=False, emoji=False)
        self._live: Live | None = None
        self._status: str | None = None
        self._next_update = 0.0

    def __enter__(self) -> "LiveView":
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            self._live = Live(Text(), console=self._console, auto_refresh=False, transient=True)
            self._live.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None

    def update(self) -> None:
        """Call it often: it does its work only when due, and takes a twentieth of a core at most."""
        began = time.monotonic()
        if began < self._next_update:
            return
        self._tail.read()
        status, previous = self._tail.status(), self._status
        self._status = status
        period = PLAIN_PERIOD if self._live is None and status else TERMINAL_PERIOD
        self._next_update = began + max(period, 20 * (time.monotonic() - began))
        if self._live is not None and status != previous:
            self._live.update(Text(status or "", style="bold cyan", no_wrap=True), refresh=True)
        elif status and status != previous:
            self.print(f"gradhooks: {status}")

    def print(self, line: str) -> None:
        """A line of the job's log, or several, above the status. They are never read as markup."""
        if self._live is None:
            self._console.file.write(line + "\n")
            self._console.file.flush()
        else:
            self._console.print(Text.from_ansi(line), soft_wrap=True)
