"""Finds the failure that came first, among the errors that it caused on other ranks."""

import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass

from .events import Failure
from .output import TRACEBACK, Output

RECENT_SECONDS = 30.0  # a traceback printed longer before the exit was one that the script handled
LAST_LINES = 10

# What a rank says when a peer has failed: gradhooks's errors, then those of Gloo, NCCL and the store.
_FOLLOW_ON = re.compile(
    r"\b(RankLostError|BackwardError|UnevenInputsError|StallError|DistNetworkError|DistStoreError"
    r"|Connection closed by peer|gloo.*(Connection reset by peer|Broken pipe|Timed out waiting)"
    r"|ncclRemoteError|remote process exited|collective operation timeout)"
)
_CHAINED = ("another exception occurred:", "direct cause of the following exception:")


@dataclass(frozen=True)
class Exit:
    """How a rank ended."""

    rank: int
    host: str
    code: int  # negative for a signal
    time: float  # Unix time of its traceback, else of its exit
    output: str = ""
    stopped: bool = False  # by the launcher
    frozen: bool = False

    @classmethod
    def of(
        cls,
        rank: int,
        host: str,
        code: int,
        stderr: Output,
        *,
        when: float,
        stopped: bool,
        frozen: bool = False,
    ) -> "Exit":
        lines = stderr.tail.decode(errors="replace").splitlines()
        start = _traceback_start(lines)
        printed = stderr.traceback_time
        if start is None or printed is None or when - printed > RECENT_SECONDS or code == -signal.SIGKILL:
            start = _fatal_error_start(lines)
        else:
            when = printed
        return cls(rank, host, code, when, "\n".join(lines[start:]).strip("\n"), stopped, frozen)

    @property
    def failed(self) -> bool:
        return self.frozen or (self.code != 0 and not self.stopped)

    @property
    def follows(self) -> bool:
        """Whether this rank only failed because another had."""
        killed = self.code < 0 and self.code != -signal.SIGABRT  # NCCL and Gloo abort on a peer's failure
        return not (self.frozen or killed) and _FOLLOW_ON.search(self.output) is not None

    def failure(self) -> Failure:
        who = f"rank {self.rank} on {self.host}"
        if self.frozen:
            return Failure(f"{who} was frozen (suspended by a signal)", 1, self.rank)
        if self.code > 0:
            return Failure(f"{who} exited with code {self.code}", self.code, self.rank, self.output)
        summary = f"{who} was killed by {signal_name(-self.code)}"
        if self.code == -signal.SIGKILL:
            summary += " (the kernel sends this when memory runs out)"
        output = self.output if self.output.startswith("Fatal") or self.code == -signal.SIGABRT else ""
        return Failure(summary, 128 - self.code, self.rank, output)


@dataclass(frozen=True)
class LostNode:
    """A node that died, or stopped answering."""

    summary: str
    time: float  # when it was last heard from


def first_failure(exits: Iterable[Exit], lost: Iterable[LostNode] = ()) -> Failure | None:
    """The earliest failure that is not a follow-on error, else the earliest of all."""
    suspects = [(ended.follows, ended.time, ended.failure()) for ended in exits if ended.failed]
    suspects += [(False, node.time, Failure(node.summary)) for node in lost]
    return min(suspects, key=lambda suspect: suspect[:2])[2] if suspects else None


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def _traceback_start(lines: list[str]) -> int | None:
    """Where the last traceback begins, with those that it is chained to."""
    starts = [number for number, line in enumerate(lines) if TRACEBACK.decode() in line]
    while len(starts) > 1 and lines[starts[-1] - 2].endswith(_CHAINED):
        starts.pop()
    return starts[-1] if starts else None


def _fatal_error_start(lines: list[str]) -> int:
    """Where faulthandler's dump begins, or else the last few lines."""
    for number in reversed(range(len(lines))):
        if lines[number].startswith("Fatal Python error"):
            aborted = "Aborted" in lines[number]  # the reason for an abort stands before the dump
            return max(number - 3 * LAST_LINES, 0) if aborted else number
    return -LAST_LINES
