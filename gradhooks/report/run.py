"""A run folder in memory. Step times are arrays; bucket timings and spans stay on disk until asked for."""

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from gradhooks.report import lines
from gradhooks.telemetry.folder import rank_file
from gradhooks.telemetry.places import Place

Record = dict[str, Any]
WAITS = ("exposed_ms", "forward_wait", *lines.REDUCTIONS, *lines.COLLECTIVES, *lines.GATHERS)
"""The columns of `Table.waits`. The first two are the wait after backward and the buffers' broadcast."""
REDUCTION, COLLECTIVES, GATHERS = slice(5), slice(5, 8), slice(8, 11)
"""The parts of `Table.waits`."""


@dataclass(frozen=True)
class Table:
    """One wrapper's steps. `table[column]` has a row for each step and a column for each rank."""

    steps: np.ndarray  # as the ranks count them, from 0 in each attempt
    ranks: np.ndarray
    values: np.ndarray  # [column, step, rank], NaN where a rank has no line for a step
    first_step: int = 0  # the job-wide number of step 0

    @classmethod
    def of(cls, packed: Mapping[int, bytes | bytearray]) -> "Table":
        """From each rank's `lines.step_row`s."""
        rows = {rank: _sound_rows(data) for rank, data in sorted(packed.items())}
        rows = {rank: own for rank, own in rows.items() if len(own)}
        steps = np.unique(np.concatenate([own[:, 0] for own in rows.values()] or [np.empty(0)]))
        values = np.full((len(lines.COLUMNS), len(steps), len(rows)), np.nan)
        for column, own in enumerate(rows.values()):
            values[:, np.searchsorted(steps, own[:, 0]), column] = own.T
        return cls(steps.astype(np.int64), np.array(list(rows), dtype=np.int64), values)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, column: str) -> np.ndarray:
        return self.values[lines.COLUMNS.index(column)]

    @property
    def numbers(self) -> np.ndarray:
        """The steps' job-wide numbers, which are the only ones that a user sees."""
        return self.steps + self.first_step

    @property
    def present(self) -> np.ndarray:
        return ~np.isnan(self["end"])

    @property
    def waited(self) -> np.ndarray:
        """The time that a rank waited for the reduction and for the buffers' broadcast."""
        return self.waits[REDUCTION].sum(axis=0)

    @property
    def phases(self) -> dict[str, np.ndarray]:
        """As `stats()` divides a step. With `waited` and contention, these add up to it."""
        before, in_forward, in_backward = (self[name] for name in lines.REDUCTIONS)
        return {
            "before_forward": self["forward_start"] - before,
            "forward": self["backward_start"] - self["forward_start"] - self["forward_wait"] - in_forward,
            "backward": self["backward_end"] - self["backward_start"] - self["contention_ms"] - in_backward,
        }

    @cached_property
    def waits(self) -> np.ndarray:
        """[where, step, rank], in the order of `WAITS`."""
        return np.stack([self[name] for name in WAITS])

    @cached_property
    def own(self) -> np.ndarray:
        """[phase, step, rank]: a rank's own work. With `waits` and contention, it adds up to the step.

        Forward is what the other figures leave, so it includes `no_grad_ms`. That is right for a table from
        which `find_evaluation` has taken evaluation out, since the passes that remain are part of training.
        """
        backward = self.phases["backward"] - self["collective_backward"] - self["gather_backward"]
        known = self["input_ms"] + self["optimizer_ms"] + backward + self["contention_ms"]
        forward = self["end"] - self.waits.sum(axis=0) - known
        return np.stack([self["input_ms"], self["optimizer_ms"], forward, backward])

    @cached_property
    def lengths(self) -> np.ndarray:
        """Of each step. The reduction keeps the ranks together, so theirs are nearly equal."""
        return np.maximum(np.nanmean(self["end"], axis=1), 0.001)

    def rows(self, chosen: np.ndarray) -> "Table":
        return replace(self, steps=self.steps[chosen], values=self.values[:, chosen])

    def columns(self, chosen: np.ndarray) -> "Table":
        return replace(self, ranks=self.ranks[chosen], values=self.values[:, :, chosen])

    def complete(self) -> "Table":
        """Ranks can be compared only on steps that all have. Leave out ranks with few, then other steps."""
        present = self.present
        if present.all():
            return self
        kept = present.sum(axis=0) * 2 > present.sum(axis=0).max()
        if not present[:, kept].all(axis=1).any():
            kept = np.arange(len(self.ranks)) == present.sum(axis=0).argmax()
        shared = np.flatnonzero(present[:, kept].all(axis=1))
        return self.columns(kept).rows(shared)


def _sound_rows(data: bytes | bytearray) -> np.ndarray:
    rows = np.frombuffer(data).reshape(-1, len(lines.COLUMNS))
    sound = (np.abs(rows) < 1e15).all(axis=1) & (rows[:, 0] >= 0)
    return rows if sound.all() else rows[sound]


@dataclass
class Event:
    """A warning or an error. One that several ranks gave in the same words is kept once."""

    level: str
    message: str
    ranks: list[int]  # at fault, if they are known
    stuck: bool  # it is marked as a warning of a hang
    first_time: float  # Unix time on rank 0's clock, or on the launcher's if the launcher gave it
    last_time: float
    said_by: set[int] = field(default_factory=set)  # empty if the launcher gave it

    @classmethod
    def of(cls, record: Record, clock_offset: float = 0.0) -> "Event":
        time, stuck = record["time"] + clock_offset, record.get("stuck") is True
        return cls(record["level"], record["message"], record["ranks"], stuck, time, time)


@dataclass
class Wrapper:
    """One `DataParallel` in one attempt. What all ranks say alike is kept from the lowest that said it."""

    number: int
    table: Table = field(default_factory=lambda: Table.of({}))
    model: Record = field(
        default_factory=lambda: {"name": "?", "device": "?", "transport": "?", "config": {}}
    )
    plans: dict[int, Record] = field(default_factory=dict)  # each has the `model` record of its time, as "of"
    profile: Record | None = None
    optimizers: list[Record] = field(default_factory=list)  # of those with one class and size, the first
    scatters: dict[int, bool] = field(default_factory=dict)  # whether it reduce-scatters, from each step on
    nonfinite: list[Record] = field(default_factory=list)  # the ranks' records of the first such step
    findings: list[Record] = field(default_factory=list)
    figures: dict[tuple[str, int], array] = field(default_factory=dict)  # by name and rank: step, value, ...
    layers: list[dict[str, float]] = field(default_factory=list)  # samples of the mean norm's largest shares
    overflows: set[int] = field(default_factory=set)  # the steps that a GradScaler skipped
    first_steps: dict[int, int] = field(default_factory=dict)  # the `first_step` that each rank recorded

    @property
    def watched(self) -> str | None:
        """What reduces a watched job's gradients: ddp, fsdp2 or other. None for our own wrapper."""
        kind = self.model.get("watched")
        return kind if kind in (None, "ddp", "fsdp2") else "other"


@dataclass
class Attempt:
    """One start or restart of the job. Each new process group of the same processes counts as one too."""

    starts: dict[int, Record] = field(default_factory=dict)  # by rank
    wrappers: dict[int, Wrapper] = field(default_factory=dict)
    events: dict[tuple[str, str], Event] = field(default_factory=dict)  # by level and message
    spans: dict[int, array] = field(default_factory=dict)  # by rank: time, then file offset, of each
    resumed: float = 0.0  # when a wait that a rank had warned of last came to an end
    dropped: dict[int, Record] = field(default_factory=dict)
    changes: list[Record] = field(default_factory=list)  # the changes of ranks that led to this attempt

    @property
    def world(self) -> int:
        return max(max(start["world"], rank + 1) for rank, start in self.starts.items())

    @property
    def began(self) -> float:
        """Unix time on rank 0's clock, or 0 if the first lines are lost."""
        return min((start["time"] + start["clock_offset"] for start in self.starts.values()), default=0)

    @property
    def number(self) -> int:
        """As the launcher counted it."""
        return max(start["attempt"] for start in self.starts.values())

    @property
    def is_elastic(self) -> bool:
        return any("generation" in start for start in self.starts.values())

    @property
    def processes(self) -> dict[tuple[str, int], int]:
        """The rank of each process, by its host and pid."""
        pids = {rank: lines.count_in(start, "pid") for rank, start in self.starts.items()}
        return {(self.starts[rank]["host"], pid): rank for rank, pid in pids.items() if pid is not None}

    def continues(self, earlier: "Attempt") -> bool:
        """Whether it follows `earlier` with no restart: with other ranks, or in a new process group."""
        if self.number != earlier.number:
            return False
        return self.is_elastic or not self.processes.keys().isdisjoint(earlier.processes)

    @property
    def tables(self) -> list[Table]:
        """Of the wrappers that have steps."""
        return [wrapper.table for wrapper in self.wrappers.values() if len(wrapper.table)]

    @property
    def steps(self) -> int:
        """How many steps the busiest wrapper made, written one by one or not."""
        return max((int(table.steps[-1]) + 1 for table in self.tables), default=0)

    @property
    def last_step(self) -> int | None:
        """The job-wide number of the last step that any rank recorded."""
        return max((int(table.numbers[-1]) for table in self.tables), default=None)

    @property
    def ended(self) -> float:
        """When the last step that any rank recorded ended, as Unix time on rank 0's clock; or 0."""
        return max(map(self.end_of, self.tables), default=0.0)

    def end_of(self, table: Table) -> float:
        last = table.rows(np.array([-1]))
        return float(np.nanmax(self.origins(last) + last["end"] / 1000))

    def origins(self, table: Table) -> np.ndarray:
        """When each rank's steps began, as Unix time on rank 0's clock."""
        return table["time"] + np.array([self.starts[rank]["clock_offset"] for rank in table.ranks])


@dataclass
class Run:
    folder: Path
    attempts: list[Attempt] = field(default_factory=list)
    torn: set[int] = field(default_factory=set)  # ranks whose file ends in mid-line
    damaged: Counter[int] = field(default_factory=Counter)  # lines that could not be read, by rank
    problems: list[str] = field(default_factory=list)
    places: dict[Place, int] = field(default_factory=dict)  # numbered from 1, in order
    changes: list[Record] = field(default_factory=list)  # of an elastic job's ranks
    launcher_events: list[tuple[int, Event]] = field(default_factory=list)  # each with the restart count

    @property
    def restarts(self) -> int:
        return sum(not later.continues(earlier) for earlier, later in pairwise(self.attempts))

    def lines_at(self, rank: int, offsets: Iterable[float]) -> list[bytes]:
        found = []
        with open(rank_file(self.folder, rank), "rb") as file:
            for offset in offsets:
                file.seek(int(offset))
                found.append(file.readline())
        return found

    def buckets(self, table: Table, row: int, column: int) -> list[Record]:
        """One rank's bucket timings in one step."""
        [line] = self.lines_at(int(table.ranks[column]), [table["offset"][row, column]])
        return lines.bucket_timings(line)
