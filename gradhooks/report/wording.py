"""The names that the verdict and the page give to parts of a run, to phases and to what a rank was doing."""

from typing import NamedTuple

from gradhooks.report.pauses import Blame
from gradhooks.report.text import printable

PARTS = {
    "compute": "compute",
    "optimizer": "optimizer",
    "input": "input",
    "communication": "exposed communication",
    "late_rank": "waiting for a late rank",
    "pauses": "pauses",
    "evaluation": "evaluation",
    "start_up": "start-up",
    "restarts": "restarts",
    "membership": "ranks leaving and joining",
}
WATCHED = {"ddp": "watched under stock DDP", "fsdp2": "watched under FSDP2", "other": "watched"}
PHASES = {
    "before_forward": "before forward",
    "optimizer": "in the optimizer",
    "forward": "in forward",
    "backward": "in backward",
    "communication": "in communication",
}
_DOING = {
    "gc": "in Python's collector",
    "data_loader": "in the data loader",
    "checkpoint": "saving or loading a checkpoint",
    "compiling": "compiling",
}


class Line(NamedTuple):
    """One line of the verdict, under its headline."""

    label: str
    text: str


def doing(blame: Blame) -> str:
    """As in "in the data loader, at train.py:31 in main". Empty if it is not known."""
    line = None if blame.line in (None, "library code") else f"at {printable(blame.line, 200)}"
    return ", ".join(filter(None, [_DOING.get(blame.doing or ""), line]))


def where(blame: Blame) -> str:
    return ", ".join(filter(None, [PHASES[blame.phase], doing(blame)]))
