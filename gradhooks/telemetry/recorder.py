"""What a wrapper hands its records to."""

import atexit
import multiprocessing.util
import os
import socket
import time
import weakref
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

from gradhooks.config.schema import TelemetryConfig
from gradhooks.errors import RankLostError, StallError, UnevenInputsError, ending_error
from gradhooks.telemetry import folder
from gradhooks.telemetry.rank_file import RankFile, log, warn_unwritable
from gradhooks.telemetry.records import StartRecord, StepRecord
from gradhooks.telemetry.sampling import Sampler
from gradhooks.telemetry.stats import SAMPLED, Stats
from gradhooks.telemetry.writer import Writer

GENERATION_VARIABLE = "GRADHOOKS_ELASTIC_GENERATION"
JOINING_VARIABLE = "GRADHOOKS_ELASTIC_JOINING"
"""Set in a process that has yet to join an elastic job. It has no rank, and so no file."""

_LONGEST_ERROR = 2000  # characters
_RECORDED_ERRORS = RankLostError, StallError, UnevenInputsError
# A file is open, by the folder's name as given and the rank, for as long as a recorder uses it.
_files: weakref.WeakValueDictionary[tuple[Path, int], RankFile] = weakref.WeakValueDictionary()
_samplers: weakref.WeakSet[Sampler] = weakref.WeakSet()
_unwritable: set[Path] = set()


class Recorder:
    """Keeps one wrapper's recent figures, and writes its records if a run folder is named.

    `clock_offset` added to this host's Unix time gives rank 0's. `run_id` is the same on all ranks.
    """

    def __init__(
        self, config: TelemetryConfig, *, rank: int, world: int, run_id: str, clock_offset: float
    ) -> None:
        self.enabled = config.enabled
        self._stats = Stats()
        self._file = _open(config, rank, world, run_id, clock_offset) if config.enabled else None
        if self._file is not None:
            self._put = partial(_writer().put, self._file)
            self._sampler = Sampler(self._put)
            _samplers.add(self._sampler)
            weakref.finalize(self, self._sampler.release)
        if config.enabled and config.prometheus_port is not None:
            from gradhooks.telemetry import prometheus

            prometheus.serve(self._stats, rank, config.prometheus_host, config.prometheus_port)

    @property
    def folder(self) -> Path | None:
        """Where the records go, which is a sibling of the folder named if that held another run."""
        return self._file.path.parent if self._file else None

    def emit(self, record: Mapping[str, Any]) -> None:
        """Take a record, which the caller must not change afterwards. Never blocks or raises."""
        if not self.enabled:
            return
        try:
            if record["kind"] == "step":
                self._stats.add(cast(StepRecord, record))
                if self._file is not None:
                    self._sampler.add(cast(StepRecord, record))
                return
            if record["kind"] == "figures":
                self._stats.sampled |= {key: record[key] for key in SAMPLED if key in record}
                if self._file is not None and self._sampler.wants_figures(record):
                    self._put(record)
                return
            is_news = record["kind"] != "nonfinite" or self._stats.add_nonfinite(record["overflow"])
            if is_news and self._file is not None:
                self._put(record)
        except (KeyError, TypeError):
            if self._file is not None:
                self._file.dropped["malformed"] += 1

    def stats(self) -> dict[str, float]:
        """This rank's figures over the latest steps. docs/report.md lists the keys."""
        return self._stats.figures()

    def flush(self) -> None:
        """Return once all that was emitted is in the file, or after a few seconds if the disk hangs."""
        if self._file is not None:
            self._sampler.release()
            _writer().flush()


def emit_all(record: Mapping[str, Any]) -> None:
    """Send an event or a span to every open file."""
    for reference in _files.valuerefs():
        if (file := reference()) is not None:
            _writer().put(file, record)


def flush_all() -> None:
    """Flush every recorder of this process."""
    if _writer.cache_info().currsize:
        _release_samplers()
        _writer().flush()


def stop_writer() -> None:
    """Flush every recorder, and end the writer's thread. The next record to be written starts it again."""
    if _writer.cache_info().currsize:
        _release_samplers()
        _writer().stop()


def _at_exit() -> None:
    record_ending_error()
    flush_all()


def record_ending_error() -> None:
    """Record the exception that ends this process. The watchdog has recorded its own errors already."""
    error = ending_error()
    if isinstance(error, Exception) and not isinstance(error, _RECORDED_ERRORS):
        for (_, rank), file in list(_files.items()):
            message = f"rank {rank} failed with {type(error).__name__}: {error}"[:_LONGEST_ERROR]
            event = {"kind": "event", "time": time.time(), "level": "error", "message": message}
            if not file.has_ended:
                file.has_ended = True
                _writer().put(file, event | {"ranks": [rank]})


def _release_samplers() -> None:
    for sampler in _samplers.copy():
        sampler.release()


@cache
def _writer() -> Writer:
    atexit.register(_at_exit)
    # A child that multiprocessing forked skips atexit, and runs these.
    multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)
    return Writer()


def _open(config: TelemetryConfig, rank: int, world: int, run_id: str, offset: float) -> RankFile | None:
    launchers = os.environ.get("GRADHOOKS_RUN_DIR")
    if not (name := launchers or config.dir) or JOINING_VARIABLE in os.environ:
        return None
    named = Path(os.path.abspath(os.path.expanduser(name)))
    if (file := _files.get((named, rank))) is not None and file.run_id == run_id:
        return file
    try:
        if launchers:
            folder.claim(named)
        path = named if launchers else folder.join(named, run_id, rank)
    except OSError as error:
        if named not in _unwritable:
            _unwritable.add(named)
            warn_unwritable(named, error)
        return None
    if path != named and rank == 0 and folder.attempt() == 0:
        log.warning("gradhooks: %s holds another run, so this one is recorded in %s", named, path)
    start: StartRecord = {
        "kind": "start",
        "time": round(time.time(), 6),
        "run_id": run_id,
        "attempt": folder.attempt(),
        "rank": rank,
        "world": world,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "clock_offset": offset,
        "job": folder.job_id(),
    }
    if (generation := os.environ.get(GENERATION_VARIABLE, "")).isdecimal():
        start["generation"] = int(generation)
    file = _files[named, rank] = RankFile(folder.rank_file(path, rank), start)
    return file


def _forget_parent() -> None:
    """A forked child, such as a data loader's worker, has no writer thread and owns no rank's file."""
    _files.clear()
    _samplers.clear()
    _writer.cache_clear()


os.register_at_fork(after_in_child=_forget_parent)
