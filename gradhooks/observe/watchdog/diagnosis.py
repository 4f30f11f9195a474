"""From the peers' states to a verdict in plain words."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gradhooks.comm.waits import Fault
from gradhooks.errors import Members, RankLostError, UnevenInputsError, name_ranks
from gradhooks.observe.loop_exits import JOIN_ADVICE, SAME_CALLS_ADVICE, has_left_the_loop
from gradhooks.observe.watchdog.heartbeat import State
from gradhooks.observe.watchdog.survey import Survey

Farewells = Mapping[int, Mapping[str, Any]]
"""For each global rank that has left: its `rounds`, its `steps`, and its `error` if it had one."""

NO_ANSWER = "its peers have not answered yet"
_BETWEEN_TWO = ("send", "recv", "isend", "irecv", "batch_isend_irecv", "send_object_list", "recv_object_list")


class Inquiry:
    """What this rank has learned about its peers during one long wait. All ranks here are global ones."""

    def __init__(self, rank: int, members: Members, mine: State, began: float, patience: float) -> None:
        """`patience` is how long a peer must stay as it is to count as blocked."""
        self.began = self._now = began
        self._rank, self._members, self._mine, self._patience = rank, members, mine, patience
        self._peers: dict[int, State] = {}
        self._silent: list[int] = []
        self._heard = {rank}
        self._blocked_since: dict[int, float] = {}
        self._unchanged_since: dict[int, float] = {}

    def update(self, survey: Survey | None, mine: State, now: float) -> None:
        self._mine, self._now = mine, now
        if survey is None:
            return
        members, earlier = self._members, self._peers
        self._peers = {members[n]: state for n, state in survey.states.items() if members[n] != self._rank}
        self._unchanged_since |= {
            rank: now for rank, state in self._peers.items() if state != earlier.get(rank)
        }
        self._silent = [rank for rank in members.of(survey.silent) if rank != self._rank]
        self._heard = {*members.of(survey.heard), self._rank}
        # It is in a call to torch.distributed that this rank has not matched, and may be waiting for that.
        self._blocked_since = {
            rank: self._blocked_since.get(rank, now)
            for rank, state in self._peers.items()
            if state.collective and state.issued > mine.issued and state.rounds < mine.rounds
        }

    @property
    def _all_heard(self) -> bool:
        return len(self._heard) == len(self._members)

    def a_peer_went_on(self) -> bool:
        """Whether one began its backward in place of entering the round that this rank is in."""
        return any(state.backward_after == self._mine.rounds - 1 for state in self._peers.values())

    def has_passed(self, rank: int | None) -> bool:
        """Whether that rank has begun a round, a backward or a collective that this one has not."""
        if rank not in self._heard or rank not in self._peers:  # what the store holds may be old
            return False
        state, mine = self._peers[rank], self._mine
        # Gloo also counts sends and receives, so only the counts since the last round can be compared.
        has_issued_more = state.issued - state.issued_before > mine.issued - mine.issued_before
        is_stuck = state.collective is not None and self._unchanged_since[rank] < self._now - self._patience
        return (
            state.rounds > mine.rounds
            or state.backward_after > mine.backward_after
            or has_issued_more
            or is_stuck
        )

    def fault(self, departed: Farewells, neighbours: Mapping[int, int], broken: str | None) -> Fault | None:
        """Why the wait can never end, if that is certain.

        `neighbours` are the process ids of this host's ranks. `broken` is the error of a failed transfer.
        """
        missed = {
            rank: last for rank, last in departed.items() if broken or last["rounds"] < self._mine.rounds
        }
        for rank, last in missed.items():
            if last["error"]:
                message = f"rank {rank} failed {_when(last['steps'])} with {last['error']}"
                return Fault(RankLostError, message, [rank])
        if gone := [rank for rank, pid in neighbours.items() if rank not in departed and _is_gone(pid)]:
            return lost(gone, self._mine)
        for rank, last in missed.items():
            message = f"rank {rank} exited {_when(last['steps'])}, while rank {self._rank} is still training."
            return Fault(UnevenInputsError, f"{message} {JOIN_ADVICE}", [rank])
        if broken and self._silent:
            return lost(self._silent, self._mine)
        if broken and self._now - self.began > 3 * self._patience:
            return Fault(RankLostError, f"every rank is alive, but a connection failed: {broken}", [])
        return self._deadlock()

    def blocked(self) -> list[int]:
        """The peers that have been in such a call for some time."""
        long_ago = self._now - self._patience
        return [r for r, since in self._blocked_since.items() if since < long_ago and r not in self._silent]

    def _deadlock(self) -> Fault | None:
        """Certain only for a call of the whole group, and when no rank is left that could still end it."""
        blocked = [rank for rank in self.blocked() if self._peers[rank].collective not in _BETWEEN_TWO]
        behind = [rank for rank, state in self._peers.items() if state.rounds < self._mine.rounds]
        if not blocked or not self._all_heard or set(behind) != set(blocked):
            return None
        rank, state = blocked[0], self._peers[blocked[0]]
        advice = JOIN_ADVICE if has_left_the_loop(state.stack, self._mine.stack) else SAME_CALLS_ADVICE
        message = (
            f"rank {rank} waits in torch.distributed.{state.collective} at {state.line}, "
            f"{_when(state.steps)}, while rank {self._rank} waits for it to train. {advice}"
        )
        return Fault(UnevenInputsError, message, [rank])

    def missing(self) -> tuple[list[int], str]:
        """The ranks being waited for, and what is known about the first of them."""
        mine, peers = self._mine, self._peers
        if self._silent:
            seen = self._silent[0] in peers
            return self._silent, frozen(mine) if seen else "never reached gradhooks.DataParallel(...)"
        if not self._all_heard:  # what the store holds may be old
            return [], NO_ANSWER
        if behind := [rank for rank, state in peers.items() if state.rounds < mine.rounds]:
            behind.sort(key=self._blocked_since.__contains__)  # those may only be waiting for the others
            return behind, f"is alive, {_when(peers[behind[0]].steps)}, at {peers[behind[0]].line}"
        if mine.collective and (
            behind := [rank for rank, state in peers.items() if state.issued < mine.issued]
        ):
            return behind, f"is alive, {_when(peers[behind[0]].steps)}, at {peers[behind[0]].line}"
        most = max((state.backlog for state in peers.values()), default=0)
        if slow := [rank for rank, state in peers.items() if state.backlog == most > mine.backlog]:
            when = _when(peers[slow[0]].steps)
            return slow, f"has queued its work, {when}, but its device has not got there"
        return [], "every rank has arrived, so the link or a device is stuck"


def lost(ranks: list[int], mine: State) -> Fault:
    # No rank ends a step before all have reached its end, so this rank's count is the peer's too.
    return Fault(RankLostError, f"{name_ranks(ranks)} was killed or crashed {_when(mine.steps)}", ranks)


def frozen(mine: State) -> str:
    return f"does not answer, so it is frozen or cut off; it was last seen {_when(mine.steps)}"


def _when(steps: int) -> str:
    return f"after step {steps - 1}" if steps else "before its first step"


def _is_gone(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "ZX"
    except OSError:
        return os.path.exists("/proc/self")
