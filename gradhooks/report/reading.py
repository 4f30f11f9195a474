"""Reads a run folder, whatever state the job left it in, or follows one as it grows."""

import json
import os
from array import array
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from gradhooks.report import lines
from gradhooks.report.attempts import arrange
from gradhooks.report.run import Attempt, Event, Record, Run, Table, Wrapper
from gradhooks.report.text import printable
from gradhooks.telemetry.folder import DRIVER, MANIFEST, MEMBERSHIP, RunFolderError, rank_files
from gradhooks.telemetry.records import FORMAT

_NO_START = {"run_id": "", "attempt": 0, "world": 1, "host": "?", "time": 0.0, "clock_offset": 0.0}
MAX_WORLD = 1 << 20
_CHUNK = 4 << 20  # bytes of one file that a follower takes at a time


def read(folder: str | os.PathLike[str]) -> Run:
    """Raises `RunFolderError` if this is no run folder, or one of a newer format."""
    run = Run(Path(folder).expanduser())
    reader = Reader(run)
    for rank, path in _open_folder(run).items():
        try:
            reader.read_rank(rank, path)
        except OSError as error:
            run.problems.append(f"{path.name} cannot be read: {error.strerror or error}.")
    reader.finish()
    return run


def _launcher_records(run: Run, name: str, kind: str) -> list[Record]:
    """The records of one kind in a file that the launcher writes. The file need not exist."""
    records, problem = [], None
    try:
        for line in (run.folder / name).read_bytes().splitlines():
            with suppress(*lines.DAMAGED):
                if (record := lines.parse(line))["kind"] == kind:
                    records.append(record)
                continue
            problem = f"Skipped a torn or damaged line of {name}."
    except FileNotFoundError:
        pass
    except OSError as error:
        problem = f"{name} cannot be read: {error.strerror or error}."
    if problem and problem not in run.problems:
        run.problems.append(problem)
    return records


def _open_folder(run: Run) -> dict[int, Path]:
    folder = run.folder
    if folder.is_file():
        hint = f" Did you mean {folder.parent}?" if (folder.parent / MANIFEST).exists() else ""
        raise RunFolderError(f"{folder} is a file, not a run folder.{hint}")
    try:
        files = {rank: path for rank, path in rank_files(folder).items() if rank < MAX_WORLD}
    except OSError as error:
        raise RunFolderError(f"no run folder at {folder}: {error.strerror or error}.") from None
    if not files and not (folder / MANIFEST).exists() and not (folder / DRIVER).exists():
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


def _optimizer_key(record: Record) -> tuple[str, int]:
    return record["name"], record["weight_bytes"]


class Reader:
    def __init__(self, run: Run, window: int | None = None) -> None:
        """With a `window`, it keeps only so many of the latest steps, and no spans."""
        self.run, self.window = run, window
        self.attempts: dict[str, Attempt] = {}
        self.rows: dict[tuple[str, int], dict[int, bytearray]] = defaultdict(lambda: defaultdict(bytearray))
        self.nonfinite: dict[tuple[str, int], dict[int, list[Record]]] = defaultdict(
            lambda: defaultdict(list)
        )
        self.speaker: dict[tuple[str, int, str], int] = {}
        self.reached: dict[int, tuple[int, str | None]] = {}  # by rank: the offset, and the run there
        self.rank = 0
        self.run_id: str | None = None

    def read_rank(self, rank: int, path: Path) -> None:
        """From where the last call stopped."""
        self.rank = rank
        offset, self.run_id = self.reached.get(rank, (0, None))
        with open(path, "rb") as file:
            file.seek(offset)
            for line in file.readlines(_CHUNK) if self.window else file:
                try:
                    self._take(lines.parse(line), offset)
                except lines.DAMAGED:
                    if not line.endswith(b"\n"):
                        self.run.torn.add(rank)
                        break  # a running job may be about to finish this line
                    self.run.damaged[rank] += bool(line.strip())
                offset += len(line)
        self.reached[rank] = offset, self.run_id

    def finish(self) -> None:
        """Bring `run` up to what has been read."""
        for run_id, model in list(self.rows):
            packed = self.rows[run_id, model] if self.window else self.rows.pop((run_id, model))
            if self.window:
                for rank, rows in packed.items():
                    packed[rank] = rows[-self.window * lines.ROW_BYTES :]
            self._wrapper(self.attempts[run_id], model).table = Table.of(packed)
        for (run_id, model), by_rank in self.nonfinite.items():
            records = [record for own in by_rank.values() for record in own]
            self._note_nonfinite(self._wrapper(self.attempts[run_id], model), records)
        run = self.run
        run.changes = _launcher_records(run, MEMBERSHIP, "change")
        run.attempts = arrange(self.attempts.values(), run.changes)
        latest = max((attempt.number for attempt in run.attempts), default=0)
        run.launcher_events = [
            (latest if (number := lines.count_in(record, "attempt")) is None else number, Event.of(record))
            for record in _launcher_records(run, DRIVER, "event")
        ]

    def _take(self, record: Record, offset: int) -> None:
        kind = record["kind"]
        if kind == "start" or self.run_id is None:
            self._start(record if kind == "start" else self._assumed_start())
        assert self.run_id is not None
        attempt = self.attempts[self.run_id]
        if kind == "step":
            self._add_step((self.run_id, record["model"]), record, offset)
        elif kind == "nonfinite":
            self.nonfinite[self.run_id, record["model"]][self.rank].append(record)
        elif kind == "span" and not self.window:
            attempt.spans.setdefault(self.rank, array("d")).extend((record["time"], offset))
        elif kind == "event":
            self._add_event(attempt, Event.of(record, attempt.starts[self.rank]["clock_offset"]))
        elif kind == "finding":
            self._wrapper(attempt, record["model"]).findings.append(record)
        elif kind == "figures" and not self.window:
            self._add_figures(self._wrapper(attempt, record["model"]), record)
        elif kind == "resumed":
            attempt.resumed = max(attempt.resumed, record["time"] + attempt.starts[self.rank]["clock_offset"])
        elif kind == "dropped":
            attempt.dropped[self.rank] = record["counts"]
        elif kind in ("model", "plan", "profile", "optimizer", "scatter"):
            self._describe(self._wrapper(attempt, record["model"]), record)

    def _add_step(self, key: tuple[str, int], record: Record, offset: int) -> None:
        row = lines.step_row(record, offset, self.run.places)
        if record.get("recount") is True and "passes" not in record:
            # Before its first optimizer step, the rank took each pass for a step of its own.
            self.rows[key][self.rank] = lines.rows_before(self.rows[key][self.rank], record["step"])
            for finding in self.nonfinite[key][self.rank]:
                finding["step"] = min(finding["step"], max(record["step"] - 1, 0))
        self.rows[key][self.rank] += row

    def _add_figures(self, wrapper: Wrapper, record: Record) -> None:
        """A later sample of a step replaces an earlier one, which was of an earlier pass."""
        for name, value in lines.sampled_figures(record).items():
            series = wrapper.figures.setdefault((name, self.rank), array("d"))
            while series and series[-2] >= record["step"]:
                del series[-2:]
            series.extend((record["step"], value))
        speaker = self.speaker.setdefault((str(self.run_id), wrapper.number, "layers"), self.rank)
        if speaker == self.rank and (shares := lines.layer_shares(record)):
            wrapper.layers.append(shares)

    def _add_event(self, attempt: Attempt, new: Event) -> None:
        event = attempt.events.setdefault((new.level, new.message), new)
        event.first_time = min(event.first_time, new.first_time)
        event.last_time = max(event.last_time, new.last_time)
        event.said_by.add(self.rank)

    def _describe(self, wrapper: Wrapper, record: Record) -> None:
        kind = record["kind"]
        if kind == "model" and (first_step := lines.count_in(record, "first_step")) is not None:
            wrapper.first_steps[self.rank] = first_step
        if kind == "plan":
            wrapper.plans.setdefault(record["plan"], record | {"of": wrapper.model})
        elif kind == "scatter":
            wrapper.scatters[record["step"]] = record["on"]
        elif kind == "optimizer":  # a script may make the same one afresh, as for each epoch
            if all(_optimizer_key(each) != _optimizer_key(record) for each in wrapper.optimizers):
                wrapper.optimizers.append(record)
        elif self.speaker.setdefault((str(self.run_id), wrapper.number, kind), self.rank) == self.rank:
            setattr(wrapper, kind, record)

    @staticmethod
    def _note_nonfinite(wrapper: Wrapper, records: list[Record]) -> None:
        wrapper.overflows = {record["step"] for record in records if record["overflow"]}
        found = [record for record in records if record["ranks"] and not record["overflow"]]
        first = min((record["step"] for record in found), default=None)
        wrapper.nonfinite = [record for record in found if record["step"] == first]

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
