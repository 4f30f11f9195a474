"""Finds the failure that came first, among the errors that it caused on other ranks."""

import json
import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .events import Failure

_SIGNALS = {each.value: each.name for each in signal.Signals}
# What a rank raises when a peer has failed: gradhooks's errors, then those of Gloo, NCCL and the store.
_FOLLOW_ON = re.compile(
    r"\b(RankLostError|BackwardError|UnevenInputsError|StallError|DistNetworkError|DistStoreError"
    r"|Connection closed by peer|gloo.*(Connection reset by peer|Broken pipe|Timed out waiting)"
    r"|ncclRemoteError|remote process exited|collective operation timeout)"
)


@dataclass(frozen=True)
class Exit:
    """How a rank ended."""

    rank: int
    host: str
    code: int  # negative for a signal
    time: float  # Unix time of its error, else of its exit
    error: str = ""  # the traceback in its error file
    stderr: str = ""  # the last lines
    stopped: bool = False  # by the launcher
    frozen: bool = False
    overdue: bool = False  # killed, because it outlasted the shutdown timeout
    result: bytes | None = None  # what its function returned

    @property
    def failed(self) -> bool:
        return self.frozen or (self.code != 0 and not self.stopped)

    @property
    def follows(self) -> bool:
        """Whether this rank only failed because another had."""
        aborted = self.code == -signal.SIGABRT  # as NCCL and Gloo do on a peer's failure
        return not self.frozen and (aborted or (self.code > 0 and _FOLLOW_ON.search(self.error) is not None))

    @property
    def how(self) -> str:
        if self.code >= 0:
            return f"exited with code {self.code}"
        hint = " (the kernel sends this when memory runs out)" if self.code == -signal.SIGKILL else ""
        return f"was killed by {_SIGNALS.get(-self.code, f'signal {-self.code}')}{hint}"

    def failure(self) -> Failure:
        who = f"rank {self.rank} on {self.host}"
        if self.frozen:
            return Failure(f"{who} was frozen (suspended by a signal)", 1, self.rank)
        output = "" if self.code == -signal.SIGKILL else self.error or self.stderr
        return Failure(
            f"{who} {self.how}", self.code if self.code > 0 else 128 - self.code, self.rank, output
        )


@dataclass(frozen=True)
class LostNode:
    """A node that died, stopped answering, or is being drained."""

    summary: str
    time: float  # when it was last heard from


def first_failure(exits: Iterable[Exit], lost: Iterable[LostNode] = ()) -> Failure | None:
    """The earliest failure that is not a follow-on error, else the earliest of all."""
    # An abort leaves no error file, and its peers see the sockets close before its exit is known.
    suspects = [(e.follows, e.time - (e.code == -signal.SIGABRT), e.failure()) for e in exits if e.failed]
    suspects += [(False, node.time, Failure(node.summary)) for node in lost]
    return min(suspects, key=lambda suspect: suspect[:2])[2] if suspects else None


def recorded_error(path: Path) -> tuple[str, float] | None:
    """The traceback in torchelastic's error file, and when it was written."""
    try:
        return json.loads(path.read_text())["message"]["extraInfo"]["py_callstack"], path.stat().st_mtime
    except (OSError, ValueError, KeyError, TypeError):
        return None
