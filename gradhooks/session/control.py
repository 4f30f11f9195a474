"""Control rounds: how ranks learn what the others are doing.

Every round has the same shape, so ranks that are at different points find out instead of hanging.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from gradhooks import errors
from gradhooks._torch import distributed as backends
from gradhooks.errors import GradhooksError, MismatchError, name_ranks
from gradhooks.session.exchange import Exchange, GlooExchange, MeshExchange
from gradhooks.transport.mesh import Mesh
from gradhooks.watchdog import Watchdog
from gradhooks.watchdog.diagnosis import Fault

_OFFER = "a forward"
_Value = TypeVar("_Value")


@dataclass
class Round:
    """A round that this rank has entered."""

    topic: str
    body: Any
    encoded: bytes
    exchange: Exchange


class Control:
    def __init__(self, backend: backends.Backend, watchdog: Watchdog) -> None:
        self.rank, self.world = backend.rank(), backend.size()
        self._start: Callable[[bytes], Exchange] = partial(GlooExchange, backend)
        self._watchdog = watchdog
        self._open_offer: tuple[Round, Callable[[], None]] | None = None
        self._given_up_at: int | None = None
        self.busy = False  # a round was entered and not seen to its end

    def move_to(self, mesh: Mesh) -> None:
        """Hold all further rounds on this mesh. Every rank calls it at the same point."""
        self._start = partial(MeshExchange, mesh)

    def meet(self, topic: str, body: Any) -> list[Any]:
        """Every rank's `body`, which must survive JSON unchanged. `topic` says in words what is going on."""
        self.close_offer()
        while True:
            messages = self._finish(self._enter(topic, body))
            topics = [theirs for theirs, _ in messages]
            if _OFFER in topics:  # a rank made an extra forward; it will come here next
                continue
            if len(set(topics)) > 1:
                self._refuse(topics)
            return [theirs for _, theirs in messages]

    def from_rank_0(self, topic: str, compute: Callable[[], _Value]) -> _Value:
        """What `compute` returns on rank 0. If it raises there, every rank raises."""
        body: dict[str, Any] = {}
        cause = None
        try:
            body = {"value": compute()} if self.rank == 0 else {}
        except Exception as error:
            body, cause = {"error": describe_error(error)}, error
        answer = self.meet(topic, body)[0]
        if "error" in answer:
            raise rebuild_error(answer["error"]) from cause
        return answer["value"]

    def offer(self, body: Any, action: Callable[[], None]) -> None:
        """Run the collective `action` if every rank's next round is this same offer.

        Forwards use this, since a rank may run one alone. If the peers are known to be waiting for this rank
        somewhere else, the offer stays open, and is dealt with before the next round.
        """
        if self._given_up_at == self._watchdog.issued() or not self.close_offer(optional=True):
            return
        self._open_offer = self._enter(_OFFER, body), action
        self.close_offer(optional=True)

    def close_offer(self, optional: bool = False) -> bool:
        if self._open_offer is None:
            return True
        entered, action = self._open_offer
        if not self._watchdog.wait(entered.exchange.done, "the peers' forward", optional):
            self._given_up_at = self._watchdog.issued()  # they stay blocked until this rank's next collective
            return False
        self._open_offer = self._given_up_at = None
        if all(message == [_OFFER, entered.body] for message in self._finish(entered)):
            action()
        return True

    def _enter(self, topic: str, body: Any) -> Round:
        self._watchdog.raise_fault()
        if self.busy:
            self._watchdog.fail(
                Fault(GradhooksError, f"rank {self.rank} was interrupted inside a step", [self.rank])
            )
            self._watchdog.raise_fault()
        encoded = json.dumps([topic, body], separators=(",", ":")).encode()
        self.busy = True
        self._watchdog.rounds += 1
        return Round(topic, body, encoded, self._start(encoded))

    def _finish(self, entered: Round) -> list[Any]:
        self._watchdog.wait(entered.exchange.done, entered.topic)
        self.busy = False
        mine = [entered.topic, entered.body]
        return [mine if each == entered.encoded else json.loads(each) for each in entered.exchange.messages]

    def _refuse(self, topics: list[str]) -> None:
        places = {topic: [rank for rank, theirs in enumerate(topics) if theirs == topic] for topic in topics}
        listed = "; ".join(f"{name_ranks(ranks)} at {topic}" for topic, ranks in places.items())
        message = f"ranks are out of step, and all must make the same calls in the same order: {listed}"
        self._watchdog.fail(Fault(MismatchError, message, min(places.values(), key=len)))
        self._watchdog.raise_fault()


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
