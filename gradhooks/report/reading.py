"""Reads a run folder in one pass, whatever state the job left it in."""

import json
import os
from array import array
from collections import defaultdict
from pathlib import Path

from gradhooks.report import lines
from gradhooks.report.run import Attempt, Record, Run, Table, Wrapper
from gradhooks.report.text import printable
from gradhooks.telemetry.folder import MANIFEST, RunFolderError, rank_files
from gradhooks.telemetry.records import FORMAT

_NO_START = {"run_id": "", "attempt": 0, "world": 1, "host": "?", "time": 0.0, "clock_offset": 0.0}
MAX_WORLD = 1 << 20


def read(folder: str | os.PathLike[str]) -> Run:
    """Raises `RunFolderError` if this is no run folder, or one of a newer format."""
    run = Run(Path(folder).expanduser())
    reader = _Reader(run)
    for rank, path in _open_folder(run).items():
        try:
            reader.read_rank(rank, path)
        except OSError as error:
            run.problems.append(f"{path.name} cannot be read: {error.strerror or error}.")
    reader.finish()
    return run


def _open_folder(run: Run) -> dict[int, Path]:
    folder = run.folder
    if folder.is_file():
        hint = f" Did you mean {folder.parent}?" if (folder.parent / MANIFEST).exists() else ""
        raise RunFolderError(f"{folder} is a file, not a run folder.{hint}")
    try:
        files = {rank: path for rank, path in rank_files(folder).items() if rank < MAX_WORLD}
    except OSError as error:
        raise RunFolderError(f"no run folder at {folder}: {error.strerror or error}.") from None
    if not files and not (folder / MANIFEST).exists():
        inside = sorted(str(path.parent) for path in folder.glob(f"*/{MANIFEST}"))
        hint = f" It holds these runs: {printable(', '.join(inside[-8:]))}." if inside else ""
        raise RunFolderError(f"{folder} is not a run folder: it has no {MANIFEST} and no rank files.{hint}")
    _check_format(run)
    return files


def _check_format(run: Run) -> None:
    try:
        version = json.loads((run.folder / MANIFEST).read_bytes())["format"]
    except (OSError, *lines.DAMAGED):
        run.problems.append(f"{MANIFEST} is missing or damaged, so the folder was read as format {FORMAT}.")
        return
    if version != FORMAT:
        raise RunFolderError(
            f"{run.folder} is in run-folder format {printable(version, 40)}, and this gradhooks reads "
            f"format {FORMAT}. Upgrade to a newer gradhooks to report on it."
        )


class _Reader:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.attempts: dict[str, Attempt] = {}
        self.rows: dict[tuple[str, int], dict[int, bytearray]] = defaultdict(lambda: defaultdict(bytearray))
        self.speaker: dict[tuple[str, int, str], int] = {}
        self.rank = 0
        self.run_id: str | None = None

    def read_rank(self, rank: int, path: Path) -> None:
        self.rank, self.run_id = rank, None
        offset = 0
        with open(path, "rb") as file:
            for line in file:
                try:
                    self._take(lines.parse(line), offset)
                except lines.DAMAGED:
                    if not line.endswith(b"\n"):
                        self.run.torn.append(rank)
                        return  # a running job may be about to finish this line
                    self.run.damaged[rank] += bool(line.strip())
                offset += len(line)

    def finish(self) -> None:
        while self.rows:
            (run_id, model), packed = self.rows.popitem()
            self._wrapper(self.attempts[run_id], model).table = Table.of(packed)
        self.run.attempts = sorted(self.attempts.values(), key=lambda attempt: attempt.order)

    def _take(self, record: Record, offset: int) -> None:
        kind = record["kind"]
        if kind == "start" or self.run_id is None:
            self._start(record if kind == "start" else self._assumed_start())
        assert self.run_id is not None
        attempt = self.attempts[self.run_id]
        if kind == "step":
            self.rows[self.run_id, record["model"]][self.rank] += lines.step_row(record, offset)
        elif kind == "span":
            attempt.spans.setdefault(self.rank, array("d")).extend((record["time"], offset))
        elif kind == "event":
            event = attempt.events.setdefault((record["level"], record["message"]), record | {"said": set()})
            event["said"].add(self.rank)
        elif kind == "dropped":
            attempt.dropped[self.rank] = record["counts"]
        elif kind in ("model", "plan", "profile"):
            self._describe(self._wrapper(attempt, record["model"]), record)

    def _describe(self, wrapper: Wrapper, record: Record) -> None:
        kind = record["kind"]
        if kind == "plan":
            wrapper.plans.setdefault(record["plan"], record | {"of": wrapper.model})
        elif self.speaker.setdefault((str(self.run_id), wrapper.number, kind), self.rank) == self.rank:
            setattr(wrapper, kind, record)

    def _start(self, record: Record) -> None:
        if record["world"] > MAX_WORLD:
            raise ValueError("no job is that large")
        self.run_id = run_id = record["run_id"]
        self.attempts.setdefault(run_id, Attempt()).starts.setdefault(self.rank, record)

    def _assumed_start(self) -> Record:
        """For a file that lost its first line: it most likely belongs to the first attempt."""
        first = next((next(iter(a.starts.values())) for a in self.attempts.values()), _NO_START)
        return first | {"host": "?", "clock_offset": 0.0}

    @staticmethod
    def _wrapper(attempt: Attempt, number: int) -> Wrapper:
        if number not in attempt.wrappers:
            attempt.wrappers[number] = Wrapper(number)
        return attempt.wrappers[number]
