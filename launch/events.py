"""What a launcher tells the process that shows the job."""

import re
from dataclasses import dataclass
from itertools import dropwhile

_LOG_PREFIX = re.compile(r"^\[rank\d+\]: ?(\[[EW]\d+ [^\]]*\] )?")
_BACKENDS_ERROR = re.compile(
    r"Watchdog caught|nccl\w*Error|NCCL error|CUDA error|gloo.*(rror|fail)|what\(\):"
)
_LONGEST_MESSAGE = 2000


@dataclass(frozen=True)
class Lines:
    """Whole lines of one stream, each ending in a newline."""

    rank: int
    stderr: bool
    data: bytes


@dataclass(frozen=True)
class Notice:
    """Something that the launcher itself has to say."""

    text: str


@dataclass(frozen=True)
class Started:
    """Whether there are ranks now, which must be given time to end on Ctrl-C."""

    running: bool


@dataclass(frozen=True)
class Failure:
    """What ended an attempt. Without a rank, it was a node or the launcher."""

    summary: str
    exit_code: int = 1
    rank: int | None = None
    output: str = ""  # the rank's traceback, else the end of its stderr

    @property
    def cause(self) -> str:
        """The summary, with the error's own message but without its traceback."""
        lines = [_LOG_PREFIX.sub("", line) for line in self.output.splitlines()]
        starts = [number for number, line in enumerate(lines) if line.startswith("Traceback (most recent")]
        if starts:
            found = list(dropwhile(lambda line: line.startswith(" "), lines[starts[-1] + 1 :]))
        else:  # NCCL's watchdog and Gloo abort the process, after a line in the log
            found = [line for line in lines if _BACKENDS_ERROR.search(line)][:1]
        message = " ".join(" ".join(found).split())[:_LONGEST_MESSAGE]
        return f"{self.summary}: {message}" if message else self.summary

    def __str__(self) -> str:
        return f"{self.summary}:\n{self.output}" if self.output else self.summary


@dataclass(frozen=True)
class Finished:
    """The last event of a job."""

    failure: Failure | None = None
    restarts: int = 0
    results: tuple[bytes | None, ...] = ()  # of a function, pickled, in order of rank


Event = Lines | Notice | Started | Finished
