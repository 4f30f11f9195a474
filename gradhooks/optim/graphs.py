"""A sharded optimizer beside CUDA graphs. A replay runs none of our code, so torch's methods are wrapped."""

import weakref
from collections import deque
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from gradhooks._torch.optim import no_longer_before_compiling
from gradhooks._torch.patches import Patch, patch
from gradhooks.comm.communicator import Communicator
from gradhooks.optim import guard, stand_in
from gradhooks.optim.state import DividedState

_MOST_AHEAD = 4096  # replays that a host can have queued beyond the one that a peer is still reading
_capturable: weakref.WeakSet["ReplayedState"] = weakref.WeakSet()
_captured_in: weakref.WeakKeyDictionary[Any, weakref.WeakSet["ReplayedState"]] = weakref.WeakKeyDictionary()
_latest_capture: Callable[[], Any] = lambda: None  # noqa: E731


class ReplayedState:
    """A graph steps the shares in place. This keeps what the script sees in step with that."""

    def __init__(self, comm: Communicator, state: DividedState) -> None:
        self._comm, self._state = comm, state
        self._keys: deque[str] = deque()  # under which the latest replays' shares are published
        self._name, self._replays = "", 0

    def expect_capture(self) -> None:
        _capturable.add(self)

    def is_being_captured(self, name: str) -> None:
        """All ranks give the same `name`, and no two captures have one."""
        self._name, self._replays = name, 0
        self.expect_capture()
        if (graph := _latest_capture()) is not None:
            _captured_in.setdefault(graph, weakref.WeakSet()).add(self)

    def settle(self) -> None:
        """Before a capture or a replay. It is collective if the script has edited the state."""
        if self._state.has_edits():
            self._comm.control.all_reduce_object("an edit of the optimizer's state", 0, max)
        self._state.write_back()

    def replayed(self) -> None:
        """The earlier keys stay, since this host may be far ahead of a peer that has yet to read them."""
        if (key := self._state.publication.key) is not None:
            self._keys.append(key)
        self.forget_earlier(kept=_MOST_AHEAD)
        self._replays += 1
        self._state.publish(f"{self._name}, replay {self._replays}")
        self._state.update_aliases()

    def forget_earlier(self, kept: int = 0) -> None:
        assert self._comm.state_server is not None
        while len(self._keys) > kept:
            self._comm.state_server.published.pop(self._keys.popleft(), None)


@patch("graphs beside a sharded optimizer")
def captures_and_replays(changes: Patch) -> None:
    """A capture cannot wait for an earlier gather, and no guard sees a replay read a weight."""
    changes.wrap(torch.cuda.CUDAGraph, "capture_begin", _settling_before_capture)
    changes.wrap(torch.cuda.CUDAGraph, "replay", _settling_around_replay)
    changes.on_removal(lambda: no_longer_before_compiling(guard.lift_all))


def _settling_before_capture(capture_begin: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(capture_begin)
    def begin_settled(graph: Any, *args: Any, **kwargs: Any) -> Any:
        global _latest_capture
        guard.lift_all()
        for stand_ins in stand_in.every:
            stand_ins.clear()
        for state in _capturable:
            state.settle()
        _latest_capture = weakref.ref(graph)
        return capture_begin(graph, *args, **kwargs)

    return begin_settled


def _settling_around_replay(replay: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(replay)
    def replay_settled(graph: Any, *args: Any, **kwargs: Any) -> Any:
        guard.lift_all()
        states = list(_captured_in.get(graph, ()))
        for state in states:
            state.settle()
        result = replay(graph, *args, **kwargs)
        for state in states:
            state.replayed()
        return result

    return replay_settled
