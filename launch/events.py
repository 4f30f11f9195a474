"""What a launcher tells the process that shows the job."""

from dataclasses import dataclass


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

    def __str__(self) -> str:
        return f"{self.summary}:\n{self.output}" if self.output else self.summary


@dataclass(frozen=True)
class Finished:
    """The last event of a job."""

    failure: Failure | None = None
    restarts: int = 0
    results: tuple[bytes | None, ...] = ()  # of a function, pickled, in order of rank


Event = Lines | Notice | Started | Finished
