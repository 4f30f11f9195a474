"""What ranks tell each other through the store, on a connection that nothing else uses.

A healthy job only reads two keys now and then. A rank that leaves, or finds a fault, adds a line to the news.
While a stall lasts there is a survey, and each rank writes its state whenever the survey changes.
"""

import json
from collections.abc import Mapping
from itertools import takewhile
from typing import Any, NamedTuple

import torch.distributed as dist

from gradhooks.observe.loop_exits import outline
from gradhooks.telemetry.places import frames, is_library, stack_of, users_line

NO_SURVEY = b"null"


class State(NamedTuple):
    """Where a rank is."""

    rounds: int  # control rounds that it has entered
    backward_after: int  # how many of them it had entered when its latest backward began
    steps: int
    issued: int  # collectives that the user has called on their own group
    collective: str | None  # the one that it is inside
    line: str  # of the user's code
    stack: str  # its outline
    backlog: int  # transfers that its device has yet to reach
    issued_before: int = 0  # as many of `issued` as came before the last round


def locate(thread: int, group: dist.ProcessGroup | None) -> tuple[str | None, str, str]:
    """The collective on `group` that a thread is inside, its line of the user's code, and its stack."""
    collective = None
    with stack_of(thread) as innermost:
        for frame in takewhile(is_library, frames(innermost)):
            code = frame.f_code
            if code.co_filename.endswith("distributed_c10d.py") and "group" in code.co_varnames:
                on_ours = (frame.f_locals.get("group") or dist.group.WORLD) is group
                collective = code.co_name if on_ours else None
        return collective, users_line(innermost), outline(innermost)


class Heartbeat:
    """Every call here talks to the store, and raises RuntimeError if that is gone."""

    def __init__(self, store: Any, rank: int, world: int) -> None:
        self._store, self._rank, self._world = store.clone(), rank, world
        self._beats = 0
        self._unseen = list(range(world))
        self._store.append("news", "\n")
        self._store.compare_set("survey", "", NO_SURVEY)

    def poll(self) -> tuple[list[dict[str, Any]], bytes]:
        """All the news, and the latest survey."""
        news, survey = self._store.multi_get(["news", "survey"])
        return [json.loads(line) for line in news.splitlines() if line], survey

    def announce(self, **item: object) -> None:
        self._store.append("news", json.dumps({"rank": self._rank, **item}) + "\n")

    def publish(self, state: State) -> None:
        self._beats += 1
        self._store.set(f"state/{self._rank}", json.dumps([self._beats, *state]))

    def replace_survey(self, expected: bytes, survey: bytes) -> bool:
        """False if another rank got there first. That is how one rank, and no more, comes to collect."""
        return bool(self._store.compare_set("survey", expected, survey) == survey)

    def collect(self) -> Mapping[int, tuple[int, State]]:
        """The latest beat and state of each rank that has ever given one."""
        if not self._store.check([f"state/{rank}" for rank in self._unseen]):
            self._unseen = [rank for rank in self._unseen if not self._store.check([f"state/{rank}"])]
        else:
            self._unseen = []
        ranks = sorted(set(range(self._world)).difference(self._unseen))
        rows = map(json.loads, self._store.multi_get([f"state/{rank}" for rank in ranks]))
        return {rank: (row[0], State(*row[1:])) for rank, row in zip(ranks, rows, strict=True)}
