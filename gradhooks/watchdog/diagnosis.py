"""From the peers' states to a verdict in plain words."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gradhooks.errors import GradhooksError, RankLostError, UnevenInputsError, name_ranks
from gradhooks.watchdog.presence import process_is_gone

State = Mapping[str, Any]
_JOIN = "If it ran out of batches before its peers, put the loop inside `with model.join():`."


@dataclass(frozen=True)
class Fault:
    kind: type[GradhooksError]
    message: str
    ranks: list[int]


@dataclass
class Inquiry:
    """What has been learned about the peers during one long wait."""

    rank: int
    world: int
    began: float
    patience: float
    """How long a state must stay as it is to count as silence, or as being blocked."""
    states: dict[int, State] = field(default_factory=dict)
    _heard: dict[int, float] = field(default_factory=dict)
    _blocked_since: dict[int, float] = field(default_factory=dict)
    _now: float = 0.0

    def update(self, states: Mapping[int, State], mine: State, now: float) -> None:
        self._now = now
        for rank, state in states.items():
            if rank in self.states and state["beat"] != self.states[rank]["beat"]:
                self._heard[rank] = now
            # It is in a collective that this rank has not called, so it cannot leave while this one waits.
            if state["collective"] and state["issued"] > mine["issued"] and state["rounds"] < mine["rounds"]:
                self._blocked_since.setdefault(rank, now)
            else:
                self._blocked_since.pop(rank, None)
        self.states = {**states, self.rank: mine}

    def silent(self) -> list[int]:
        peers = (rank for rank in range(self.world) if rank != self.rank)
        return [rank for rank in peers if self._now - self._heard.get(rank, self.began) > self.patience]

    def fault(self, departed: Mapping[int, State], broken: str | None) -> Fault | None:
        """Why the wait can never end, if that is certain. `broken` is the error of a failed transfer."""
        mine = self.states[self.rank]
        for rank, last in departed.items():
            if last["error"] and (broken or last["rounds"] < mine["rounds"]):
                return Fault(RankLostError, f"rank {rank} failed {_when(last)} with {last['error']}", [rank])
        gone = [
            rank
            for rank, state in self.states.items()
            if rank not in departed and state["host"] == mine["host"] and process_is_gone(state["pid"])
        ]
        if gone:
            return lost(gone, mine)
        for rank, last in departed.items():
            if broken or last["rounds"] < mine["rounds"]:
                message = (
                    f"rank {rank} exited {_when(last)}, while rank {self.rank} is still training. {_JOIN}"
                )
                return Fault(UnevenInputsError, message, [rank])
        if broken and self.silent():
            return lost(self.silent(), mine)
        if broken and self._now - self.began > 2 * self.patience:
            return Fault(RankLostError, f"every rank is alive, but a connection failed: {broken}", [])
        return self._deadlock()

    def _deadlock(self) -> Fault | None:
        for rank, since in self._blocked_since.items():
            if self._now - since > self.patience and rank not in self.silent():
                state = self.states[rank]
                message = (
                    f"rank {rank} waits in torch.distributed.{state['collective']} at {state['line']}, "
                    f"{_when(state)}, while rank {self.rank} waits for it to train. {_JOIN}"
                )
                return Fault(UnevenInputsError, message, [rank])
        return None

    def missing(self) -> tuple[list[int], str]:
        """The ranks being waited for, and what is known about the first of them."""
        mine = self.states[self.rank]
        if silent := self.silent():
            if silent[0] not in self.states:
                return silent, "never reached gradhooks.DataParallel(...)"
            return silent, frozen(mine)
        if len(self._heard.keys() - {self.rank}) < self.world - 1:  # what the store holds may be old
            return [], "its peers have not answered yet"
        behind = [rank for rank, state in self.states.items() if state["rounds"] < mine["rounds"]]
        if behind:
            state = self.states[behind[0]]
            return behind, f"is alive, {_when(state)}, at {state['line']}"
        most = max(state["backlog"] for state in self.states.values())
        if slow := [
            rank for rank, state in self.states.items() if state["backlog"] == most > mine["backlog"]
        ]:
            return (
                slow,
                f"has queued its work, {_when(self.states[slow[0]])}, but its device has not got there",
            )
        return [], "every rank has arrived, so the link or a device is stuck"


def lost(ranks: list[int], mine: State) -> Fault:
    # No rank ends a step before all have reached its end, so this rank's count is the peer's too.
    return Fault(RankLostError, f"{name_ranks(ranks)} was killed or crashed {_when(mine)}", ranks)


def frozen(mine: State) -> str:
    return f"does not answer, so it is frozen or cut off; it was last seen {_when(mine)}"


def _when(state: State) -> str:
    return f"after step {state['steps'] - 1}" if state["steps"] else "before its first step"
