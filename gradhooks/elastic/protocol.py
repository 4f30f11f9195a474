"""What the driver and the ranks of an elastic job tell each other, through the driver's store.

A member is one process. It keeps its number for life, while its rank may change. A generation is one
process group. The driver publishes one `View`, and each member publishes its `Status`.
Whoever writes then notifies the reader.

A change takes three rounds. All members stop, then all abort, and then the next generation forms. An aborted
NCCL collective can hand garbage to a peer, so none aborts until all have promised to use no more results.
"""

import json
from collections.abc import Sequence
from enum import StrEnum, auto
from typing import NamedTuple

STORE_VARIABLE = "GRADHOOKS_ELASTIC_STORE"  # host:port
MEMBER_VARIABLE = "GRADHOOKS_ELASTIC_MEMBER"
VIEW_KEY = "view"
DRIVERS_NOTIFIER_KEY = "notifier/driver"
NO_STATE = -1
"""In place of the steps of a member that has yet to get the job's state."""


class Order(StrEnum):
    TRAIN = auto()
    PAUSE = auto()
    """Agree on a step, and stop after it."""
    STOP = auto()
    """At once. Use no further result of a collective."""
    ABORT = auto()
    """Give up the process group, and wait for the next."""
    FINISH = auto()
    FAIL = auto()


class Stage(StrEnum):
    STARTING = auto()
    """It has yet to reach `elastic.run`."""
    WAITING = auto()
    FORMING = auto()
    TRAINING = auto()
    STOPPED = auto()
    FINISHED = auto()


class Verdict(StrEnum):
    """The driver's word to one member."""

    STAY = auto()
    LEAVE = auto()
    OUT = auto()


class Cause(StrEnum):
    """Of a member's error."""

    PEER = auto()
    """A peer is lost or late, or a connection has failed."""
    UNCLEAR = auto()
    """A `RuntimeError`, which torch raises both for a lost peer and for a mistake in the script."""
    OWN = auto()


class View(NamedTuple):
    generation: int = 0
    order: Order = Order.ABORT
    members: Sequence[int] = ()  # in order of rank
    source: int = 0  # the rank whose state the others take
    behind: Sequence[int] = ()  # the ranks whose weights may differ from the source's
    reason: str = ""  # why the job fails


class Status(NamedTuple):
    generation: int = 0
    stage: Stage = Stage.STARTING
    steps: int = NO_STATE
    settled: bool = False  # the loop's body ran to its end after the last of those steps
    has_stepped: bool = False  # this process has, ever
    error: str = ""
    cause: Cause = Cause.PEER
    blames: Sequence[int] = ()  # ranks
    sampled: int = 0  # batches and epochs done; of members with the same steps, it shows who is further on


def connect_seconds(world: int) -> float:
    """Gloo's time to connect a generation. A peer that dies at the wrong moment holds a rank that long."""
    return 15 + world / 5


def status_key(member: int) -> str:
    return f"status/{member}"


def verdict_key(member: int) -> str:
    return f"verdict/{member}"


def notifier_key(member: int) -> str:
    return f"notifier/{member}"


def encode(message: View | Status) -> str:
    return json.dumps(message)


def read_view(data: bytes) -> View:
    view = View(*json.loads(data))
    return view._replace(order=Order(view.order))


def read_status(data: bytes) -> Status:
    status = Status(*json.loads(data))
    return status._replace(stage=Stage(status.stage), cause=Cause(status.cause))
