"""Uneven inputs, through torch's `Join`.

One round of `Join` is one synchronised backward, not one forward as under DDP. So accumulation, extra
forwards and several wrappers need no special care: a joined rank stands in for each backward as it comes.
"""

import torch
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from gradhooks._torch.ddp import join_settings, plain_torch
from gradhooks.comm.broadcast import broadcast
from gradhooks.errors import UnsupportedError
from gradhooks.replica.group import GroupReducer
from gradhooks.replica.replica import Replica


class StandInHook(JoinHook):
    def __init__(
        self, wrapper: Joinable, replica: Replica, reducer: GroupReducer, divide_by_active: bool
    ) -> None:
        super().__init__()
        self.divide_by_active = divide_by_active
        self._wrapper, self._replica, self._reducer = wrapper, replica, reducer
        self._own_gradients: list[tuple[torch.Tensor, torch.Tensor | None]] = []  # as the loop left them
        reducer.open_join(self)

    @property
    def enabled(self) -> bool:
        return join_settings(self._wrapper)[0]

    def announce_forward(self) -> None:
        """If a joined rank is to end the loop, that must happen before the forward's own collectives."""
        if join_settings(self._wrapper)[1]:
            Join.notify_join_context(self._wrapper)
        else:
            self._refuse_sharding()

    def announce_step(self) -> None:
        if not join_settings(self._wrapper)[1]:
            self._notice = Join.notify_join_context(self._wrapper)

    def main_hook(self) -> None:
        self._refuse_sharding()
        if self._reducer.join is self:  # the first of several wrappers stands in for all
            self._own_gradients = self._own_gradients or [(p, p.grad) for p in self._reducer.parameters()]
            self._reducer.stand_in()

    def post_hook(self, is_last_joiner: bool) -> None:
        """Give every rank the weights of one that trained to the end, and this one its own gradients back."""
        for parameter, grad in self._own_gradients:
            parameter.grad = grad
        self._own_gradients = []
        replica, comm = self._replica, self._replica.comm
        self._reducer.close_join(self)
        root = comm.control.all_reduce_object("the end of join", comm.rank if is_last_joiner else -1, max)
        vars(self._wrapper)["_authoritative_rank"] = root  # the highest, as in DDP
        replica.refresh()
        assert replica.inventory is not None
        replica.drift.cancel()
        replica.drift.restart_count(replica.reducer.parameters)
        with plain_torch():
            broadcast(comm, [*replica.inventory.parameters.values(), *replica.synced_buffers()], root)
            replica.buffer_sync.forget()

    def _refuse_sharding(self) -> None:
        if self._replica.config.optimizer.shard and self._replica.comm.world > 1:
            raise UnsupportedError(
                "with optimizer.shard, a rank that has joined would not step its share. Give all ranks as "
                "many steps, with model.weighted(loss, 0) in a spare one, or pass "
                "throw_on_early_termination=True."
            )
