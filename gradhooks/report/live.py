"""A line of status for a running job, from the ends of its rank files."""

import os
import time
from pathlib import Path
from types import TracebackType

from rich.console import Console
from rich.live import Live
from rich.text import Text

from gradhooks.report import causes
from gradhooks.report.analysis import analyse
from gradhooks.report.failures import Failures
from gradhooks.report.reading import Reader
from gradhooks.report.run import Run
from gradhooks.report.text import ms, percent, shortened
from gradhooks.telemetry.folder import rank_files
from gradhooks.telemetry.stats import WINDOW

TERMINAL_PERIOD = 0.5
PLAIN_PERIOD = 10.0
_LOSSES = {"input": "waiting for input", "pauses": "in pauses", "uneven": "lost to uneven work"}


class Tail:
    """Follows a run folder, and keeps its latest steps."""

    def __init__(self, folder: Path) -> None:
        self._run = Run(folder)
        self._reader = Reader(self._run, WINDOW)

    def read(self) -> None:
        try:
            for rank, path in rank_files(self._run.folder).items():
                self._reader.read_rank(rank, path)
        except OSError:  # the folder is not there yet, or no longer
            return
        self._reader.finish()

    def status(self) -> str | None:
        """None until the newest attempt has made a step, or has failed."""
        run = self._run
        if not run.attempts:
            return None
        latest, failures = run.attempts[-1], Failures(run, len(run.attempts) - 1)
        parts = [] if latest.last_step is None else [f"step {latest.last_step:,}"]
        if born := failures.nonfinite:
            parts.append(f"NaN or infinity at step {born.step:,} on rank {born.rank}")
        if (fault := failures.fault) and fault.event.last_time > latest.ended:
            what = "error" if fault.is_error else "stuck"
            return ", ".join([*parts, f"{what}: {shortened(fault.summary, 300)}"])
        if not (analyses := analyse(run, latest)):
            return ", ".join(parts) or None
        analysis = analyses[0]
        parts.append(f"{ms(analysis.account.step_ms)} a step")
        if (evaluating := analysis.account.share("evaluation")) >= 0.01:
            parts.append(f"{percent(evaluating)} evaluation")
        large = causes.large_losses(analysis)
        parts += [f"{percent(share)} {_LOSSES[cause]}" for cause, share in large.items() if cause in _LOSSES]
        parts.append(f"{percent(analysis.exposed_share)} exposed")
        late = analysis.straggler
        often = f" on {percent(late.share_of_steps)} of steps" if late and late.share_of_steps < 0.9 else ""
        parts.append(f"rank {late.rank} late by {ms(late.late_ms)}{often}" if late else "no late rank")
        return ", ".join(parts + ([f"attempt {analysis.attempt.number}"] if analysis.attempt.number else []))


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
