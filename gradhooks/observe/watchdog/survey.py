"""In a stall, one of the waiting ranks reads every rank's state, and publishes a summary for the others.

So the store's load grows with the number of ranks, and not with its square.
"""

import json
import os
from dataclasses import dataclass

from gradhooks.comm.control import set_bits
from gradhooks.observe.watchdog.heartbeat import NO_SURVEY, Heartbeat, State


@dataclass(frozen=True)
class Survey:
    states: dict[int, State]  # of the ranks that have ever given one
    heard: frozenset[int]  # those that have answered since this survey began
    silent: list[int]  # those that have not for too long

    def encode(self) -> bytes:
        """Ranks in the same state share a line. The random part makes each survey a new question."""
        holders: dict[State, list[int]] = {}
        for rank, state in self.states.items():
            holders.setdefault(state, []).append(rank)
        lines = [[_mask(ranks), *state] for state, ranks in holders.items()]
        return json.dumps([lines, _mask(self.heard), _mask(self.silent), os.urandom(6).hex()]).encode()

    @classmethod
    def decode(cls, encoded: bytes) -> "Survey":
        lines, heard, silent, _ = json.loads(encoded)
        states = {rank: State(*state) for mask, *state in lines for rank in set_bits(int(mask, 16))}
        return cls(
            dict(sorted(states.items())), frozenset(set_bits(int(heard, 16))), set_bits(int(silent, 16))
        )


def _mask(ranks: list[int] | frozenset[int]) -> str:
    return f"{sum(1 << rank for rank in ranks):x}"


class Surveyor:
    """This rank's part in surveys. It collects if it is waiting, and no other rank does."""

    def __init__(self, heartbeat: Heartbeat, world: int, patience: float) -> None:
        """A rank that has not answered for `patience` seconds is silent."""
        self._heartbeat, self._world, self._patience = heartbeat, world, patience
        self._latest, self._changed_at = NO_SURVEY, 0.0
        self._collecting = False
        self._began = 0.0
        self._beats: dict[int, int] = {}
        self._heard_at: dict[int, float] = {}

    def notice(self, published: bytes, now: float) -> bool:
        """Take in what the store holds. True if that is another rank's new survey."""
        if published == self._latest:
            return False
        self._latest, self._changed_at, self._collecting = published, now, False
        return published != NO_SURVEY

    def ask(self, since: float, now: float) -> Survey | None:
        """A survey that was made after `since`, if there is one yet."""
        vacant = self._latest == NO_SURVEY or now - self._changed_at > self._patience / 2
        if not self._collecting and vacant:
            self._began, self._beats, self._heard_at = now, {}, {}
            self._publish(Survey({}, frozenset(), []), now)
        if self._collecting:
            self._publish(self._collect(now), now)
        fresh = self._latest != NO_SURVEY and self._changed_at >= since
        return Survey.decode(self._latest) if fresh else None

    def stop(self) -> None:
        """This rank waits no longer, so another may collect."""
        if self._collecting and self._heartbeat.replace_survey(self._latest, NO_SURVEY):
            self._latest = NO_SURVEY
        self._collecting = False

    def _publish(self, survey: Survey, now: float) -> None:
        encoded = survey.encode()
        self._collecting = self._heartbeat.replace_survey(self._latest, encoded)
        if self._collecting:
            self._latest, self._changed_at = encoded, now

    def _collect(self, now: float) -> Survey:
        collected = self._heartbeat.collect()
        for rank, (beat, _) in collected.items():
            if self._beats.setdefault(rank, beat) != beat:
                self._beats[rank], self._heard_at[rank] = beat, now
        quiet = (now - self._heard_at.get(rank, self._began) for rank in range(self._world))
        silent = [rank for rank, seconds in enumerate(quiet) if seconds > self._patience]
        return Survey(
            {rank: state for rank, (_, state) in collected.items()}, frozenset(self._heard_at), silent
        )
