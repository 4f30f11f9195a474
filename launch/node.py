"""The ranks of one node, under either launcher: starts them, and hands over their output and telemetry."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from . import environment
from .blame import Exit
from .collector import Tail
from .events import Lines
from .guard import Guard
from .rank import Rank
from .spec import Launch


@dataclass(frozen=True)
class Update:
    """What has happened on a node since the last poll."""

    lines: list[Lines]
    telemetry: dict[str, bytes]
    exits: list[Exit]
    frozen: list[int]  # the ranks that have been suspended for `abort_after`
    done: bool  # every rank has ended, and nothing is left to send


class Node:
    """No call waits for a rank, so a node that does not answer is in trouble itself."""

    def __init__(self, launch: Launch, host: str, env: Mapping[str, str]) -> None:
        self._launch, self._host, self._env = launch, host, dict(env)
        self._cwd, self._command = launch.cwd, launch.command()
        self._guard: Guard | None = None
        self._ranks: list[Rank] = []

    def start(self, ranks: Mapping[int, dict[str, str]]) -> None:
        """Starts an attempt, once nothing is left of the last one. `ranks` holds each one's variables."""
        self.end_attempt()
        guard = self._guard = Guard()
        scratch = Path(tempfile.mkdtemp(prefix="gradhooks-node-"))
        guard.own_folder(scratch)
        (scratch / "run").mkdir()
        (scratch / "call").write_bytes(self._launch.call or b"")
        self._tail = Tail(scratch / "run")
        self._scratch, self._shared = scratch, self._env | environment.write_config(self._launch, scratch)
        self._shared |= {"GRADHOOKS_RUN_DIR": str(scratch / "run"), "PWD": str(self._cwd)}
        self.add(ranks)

    def add(self, ranks: Mapping[int, dict[str, str]]) -> None:
        assert self._guard is not None
        for number, own in ranks.items():
            env = self._shared | own | {"TORCHELASTIC_ERROR_FILE": str(self._scratch / f"{number}.json")}
            self._ranks.append(Rank(number, self._guard, self._host, self._command, env, self._cwd))

    def poll(self) -> Update:
        exits = {rank: rank.exit for rank in self._ranks if rank.exit}  # first, so no last word is missed
        lines = {rank: rank.take_lines() for rank in self._ranks}
        self._ranks = [rank for rank in self._ranks if rank not in exits or lines[rank]]
        ended = [exit for rank, exit in exits.items() if not lines[rank]]
        frozen = [rank.rank for rank in self._ranks if rank.frozen_for() > self._launch.abort_after]
        telemetry = self._tail.read()
        done = not self._ranks and not telemetry
        return Update([each for some in lines.values() for each in some], telemetry, ended, frozen, done)

    def stop(self, signal: int, after: float, only: int | None = None) -> None:
        for rank in self._ranks:
            if only in (None, rank.rank):
                rank.stop(signal, after, self._launch.job.shutdown_timeout)

    def end_attempt(self) -> None:
        if self._guard:
            self._guard.close()
        self._guard, self._ranks = None, []
