"""Uneven inputs, through torch's `Join`.

One round of `Join` is one synchronised backward, not one forward as under DDP. So accumulation, extra
forwards and several wrappers need no special care: a joined rank stands in for each backward as it comes.
"""

import weakref

from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from gradhooks._torch.ddp import join_settings, plain_torch
from gradhooks.reducer import Reducer
from gradhooks.reducer.broadcast import broadcast
from gradhooks.reducer.replica import Replica


class StandInHook(JoinHook):
    def __init__(self, wrapper: Joinable, replica: Replica, reducer: Reducer, divide_by_active: bool) -> None:
        super().__init__()
        self.divide_by_active = divide_by_active
        self._wrapper, self._replica, self._reducer = wrapper, replica, reducer
        # `Join` owns this hook, so the context ends with it even if an exception skips post_hook.
        reducer.join_hooks.append(weakref.ref(self))

    @property
    def enabled(self) -> bool:
        return join_settings(self._wrapper)[0]

    def announce_forward(self) -> None:
        """If a joined rank is to end the loop, that must happen before the forward's own collectives."""
        if join_settings(self._wrapper)[1]:
            Join.notify_join_context(self._wrapper)

    def announce_step(self) -> None:
        if not join_settings(self._wrapper)[1]:
            self._notice = Join.notify_join_context(self._wrapper)

    def main_hook(self) -> None:
        if self._reducer.join is self:  # the first of several wrappers stands in for all
            self._reducer.stand_in()

    def post_hook(self, is_last_joiner: bool) -> None:
        """Give every rank the weights of one that trained to the end."""
        replica, session = self._replica, self._replica.session
        self._reducer.join_hooks = [hook for hook in self._reducer.join_hooks if hook() not in (None, self)]
        root = session.control.meet("the end of join", is_last_joiner).index(True)
        replica.look()
        assert replica.inventory is not None
        buffers = replica.inventory.buffers() if replica.wrapper.forward_sync_buffers else {}
        replica.stash.drop()
        replica.drift.cancel()
        replica.drift.optimizer_steps.clear()
        with plain_torch():
            broadcast(session, [*replica.inventory.parameters.values(), *buffers.values()], root)
