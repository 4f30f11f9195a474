"""The control plane: rounds in which the ranks' hosts tell each other small things, as JSON.

Every round has the same shape and carries its topic, so ranks at different points find out and do not hang.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from gradhooks import errors
from gradhooks.comm.exchange import Exchange, Traffic, hops
from gradhooks.comm.sockets import Mesh
from gradhooks.comm.waits import Excuse, Fault, Waits
from gradhooks.errors import GradhooksError, Members, MismatchError

Merge = Callable[[Any, Any], Any]
_Value = TypeVar("_Value")
_OPTIONAL_TOPIC = "a forward"
_ABSENCES = Excuse.ELSEWHERE, Excuse.WENT_ON
_encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass
class _OptionalRound:
    exchange: Exchange
    action: Callable[[], None] | None  # None once it is known that a peer will not enter this round


class ControlPlane:
    def __init__(
        self,
        mesh: Mesh,
        rank: int,
        members: Members,
        waits: Waits,
        traffic: Traffic,
        issued: Callable[[], int],
    ) -> None:
        """`issued` counts the collectives that the user has called on their own group."""
        self.members = members
        self._mesh, self._rank, self._world, self._waits = mesh, rank, len(members), waits
        self._route, self._traffic, self._issued = hops(rank, self._world), traffic, issued
        self._optional: _OptionalRound | None = None  # entered, and not yet answered
        self._excused_at: int | None = None
        self._in_round = False

    def all_reduce_object(self, topic: str, value: Any, merge: Merge) -> Any:
        """The merge of every rank's `value`. `topic` says in words what is going on.

        Values must survive JSON unchanged. `merge` must not depend on order, or on meeting a value twice.
        """
        if self._world == 1:
            return value
        self._settle_optional_round(accepts=())
        while True:
            topics, merged = self._finish(self._enter(topic, value, merge), topic)
            if topics == [topic]:
                self._traffic.issued_before = self._issued()
                return merged
            if _OPTIONAL_TOPIC not in topics:  # or else a rank made an extra forward, and will come here next
                self._refuse(topic)

    def all_gather_object(self, topic: str, value: Any) -> list[Any]:
        """Every rank's `value`. One that several ranks share travels once."""
        holders = self.all_reduce_object(topic, {_encode(value): f"{1 << self._rank:x}"}, _merge_holders)
        values = [None] * self._world
        for encoded, mask in holders.items():
            decoded = json.loads(encoded)
            for rank in set_bits(int(mask, 16)):
                values[rank] = decoded
        return values

    def from_rank_0(self, topic: str, compute: Callable[[], _Value]) -> _Value:
        """What `compute` returns on rank 0. If it raises there, every rank raises."""
        answer: dict[str, Any] = {}
        cause = None
        try:
            answer = {"value": compute()} if self._rank == 0 else {}
        except Exception as error:
            answer, cause = {"error": describe_error(error)}, error
        answer = self.all_reduce_object(topic, answer, lambda one, other: one or other)
        if "error" in answer:
            raise rebuild_error(answer["error"]) from cause
        return answer["value"]

    def start_optional_round(self, terms: Any, action: Callable[[], None]) -> None:
        """Run the collective `action` if every rank's next round is an optional one with the same terms.

        A forward uses this, since a rank may run one alone. If the peers turn out to be somewhere else, the
        call returns and the round stays open. It is settled before this rank's next round or backward.
        """
        if self._excused_at == self._issued() or not self._settle_optional_round(_ABSENCES):
            return
        self._optional = _OptionalRound(self._enter(_OPTIONAL_TOPIC, terms, _same_or_none), action)
        self._settle_optional_round(_ABSENCES)

    def before_backward(self) -> None:
        """If the peers complete an open optional round, its collectives must precede this backward's."""
        self._settle_optional_round(accepts=(Excuse.WENT_ON,))
        self._traffic.backward_after = self._traffic.rounds

    def close(self) -> None:
        self._mesh.close()

    def _settle_optional_round(self, accepts: tuple[Excuse, ...]) -> bool:
        """Returns False if the round is still open."""
        optional = self._optional
        if optional is None:
            return True
        if optional.action is None and accepts:
            return False
        excuse = self._waits.until(optional.exchange.done, "the peers' forward", accepts)
        if excuse is Excuse.WENT_ON:
            optional.action = None
        elif excuse is Excuse.ELSEWHERE:
            self._excused_at = self._issued()  # they stay there until this rank's next collective
        else:
            self._optional = self._excused_at = None
            topics, terms = self._finish(optional.exchange, _OPTIONAL_TOPIC)
            if topics == [_OPTIONAL_TOPIC] and terms is not None and optional.action is not None:
                optional.action()
        return excuse is None

    def _enter(self, topic: str, value: Any, merge: Merge) -> Exchange:
        if self._in_round:
            message = f"{self.members.name(self._rank)} was interrupted inside a step"
            self._waits.fail(Fault(GradhooksError, message, [self.members[self._rank]]))
        self._waits.raise_fault()
        message = _encode([[topic], value])
        self._in_round = True
        return Exchange(self._mesh, self._route, message.encode(), partial(_merge, merge), self._traffic)

    def _finish(self, exchange: Exchange, topic: str) -> tuple[list[str], Any]:
        self._waits.until(exchange.done, topic)
        self._in_round = False
        return json.loads(exchange.message)

    def _refuse(self, topic: str) -> None:
        topics = self.all_gather_object("being out of step", topic)
        places = {each: [rank for rank, theirs in enumerate(topics) if theirs == each] for each in topics}
        listed = "; ".join(f"{self.members.name(*ranks)} at {each}" for each, ranks in places.items())
        message = f"ranks are out of step, and all must make the same calls in the same order: {listed}"
        fewest = min(places.values(), key=len)
        self._waits.fail(Fault(MismatchError, message, self.members.of(fewest)))
        self._waits.raise_fault()


def _merge(merge: Merge, mine: bytes, theirs: bytes) -> bytes:
    """Values mean nothing once there are two topics."""
    (my_topics, my_value), (their_topics, their_value) = json.loads(mine), json.loads(theirs)
    topics = sorted({*my_topics, *their_topics})
    return _encode([topics, merge(my_value, their_value) if len(topics) == 1 else None]).encode()


def _merge_holders(one: dict[str, str], other: dict[str, str]) -> dict[str, str]:
    return one | {value: f"{int(mask, 16) | int(one.get(value, '0'), 16):x}" for value, mask in other.items()}


def _same_or_none(one: Any, other: Any) -> Any:
    return one if one == other else None


def set_bits(mask: int) -> list[int]:
    """The positions of the ones, lowest first."""
    return [position for position, digit in enumerate(bin(mask)[:1:-1]) if digit == "1"]


def describe_error(error: BaseException) -> list[str]:
    """An error in a form that a round can carry."""
    name = type(error).__name__
    return (
        [name, str(error)]
        if getattr(errors, name, None) is type(error)
        else ["GradhooksError", f"{name}: {error}"]
    )


def rebuild_error(described: list[str], prefix: str = "") -> GradhooksError:
    kind: type[GradhooksError] = getattr(errors, described[0])
    return kind(prefix + described[1])
