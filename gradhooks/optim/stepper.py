"""Step only this rank's share with the user's optimizer, and then gather the new weights."""

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch.autograd.graph import increment_version

from gradhooks._torch import dtensor
from gradhooks._torch.autograd import current_node
from gradhooks._torch.ddp import map_tensors, plain_torch
from gradhooks._torch.patches import Holder
from gradhooks.buckets.layout import is_dense
from gradhooks.comm.communicator import Communicator
from gradhooks.errors import UnsupportedError
from gradhooks.hooks.optimizer_kinds import Divisibility, divisibility_of
from gradhooks.hooks.optimizer_steps import parameters_of
from gradhooks.optim import early_load
from gradhooks.optim.masters import Master
from gradhooks.optim.memory import overlapping
from gradhooks.optim.own_shares import OwnShares
from gradhooks.optim.sharding import Sharding
from gradhooks.optim.share import Share, values_of
from gradhooks.reducer.precision import is_16_bit, scale_all
from gradhooks.replica.replica import Replica, replica_of
from gradhooks.sharded.tensor import ShardedTensor


class Stepper:
    """Of one optimizer. A parameter with no `Share` is stepped by every rank, as it is under DDP."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.shares: dict[int, Share] = {}  # by the parameter's id
        self.masters: dict[Share, Master] = {}
        self.sharding_of: dict[Share, Sharding] = {}  # for those that are divided
        self._shardings: dict[Communicator, Sharding] = {}
        self._adopted: dict[int, torch.Tensor] = {}  # the parameters that have been dealt with, by id
        self.patches = Holder()
        self._places: list[Any] | None = None  # their addresses and forms, as of the last step

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    @property
    def is_needed(self) -> bool:
        return bool(self.shares or self._shardings)

    @property
    def parameters(self) -> Collection[torch.Tensor]:
        """Those of the optimizer's that a wrapper's config concerns, divided or not."""
        return self._adopted.values()

    @property
    def shardings(self) -> Sequence[Sharding]:
        """In an order that all ranks share."""
        return sorted(self._shardings.values(), key=lambda sharding: sharding.comm.members)

    def adopt(self) -> None:
        """Local: divide the parameters that are new, such as a new group's, or thawed ones."""
        found: dict[Replica, set[int]] = {}
        for parameter in parameters_of(self.optimizer):
            replica = None if id(parameter) in self._adopted else replica_of(parameter)
            if replica is not None and parameter.requires_grad:
                config = replica.config.optimizer
                if config.shard or (config.master_weights and is_16_bit(parameter.dtype)):
                    found.setdefault(replica, set()).add(id(parameter))
        divisibilities = {
            replica: divisibility_of(self.optimizer, replica.config.optimizer) for replica in found
        }
        for replica in sorted(found, key=lambda replica: replica.sort_key):
            replica.await_weights()
            self._divide(replica, found[replica], divisibilities[replica])

    def step(self, step: Callable[[], Any]) -> Any:
        """`step` is the optimizer's own, which has no closure left to run."""
        if current_node() is not None:
            raise UnsupportedError("a sharded optimizer cannot step inside backward, before the mean is in")
        optimizer, shardings = self.optimizer, self.shardings
        for sharding in shardings:
            sharding.catch_up()
        with plain_torch():
            self._follow_memory()
            only_makes_state = self._only_makes_state()
            for sharding in shardings:
                sharding.state.start_again() if only_makes_state else sharding.begin_step(optimizer)
        try:
            with _unscaled(optimizer):
                self._fetch_undivided_gradients()
                with OwnShares(optimizer, self.shares, self.sharding_of, self.masters) as own:
                    result = step()
            with plain_torch():
                self._end_step(own, only_makes_state)
        except BaseException as error:
            for sharding in shardings:
                sharding.comm.fail(error, "stepping its share of the optimizer")
            raise
        early_load.forget(optimizer)
        return result

    # Dividing.

    def _divide(self, replica: Replica, ids: set[int], divisibility: Divisibility) -> None:
        config, comm, reducer = replica.config.optimizer, replica.comm, replica.reducer
        new = {name: p for name, p in zip(reducer.names, reducer.parameters, strict=True) if id(p) in ids}
        self._adopted |= {id(parameter): parameter for parameter in new.values()}
        sets = overlapping(parameters_of(self.optimizer))
        sharers = {id(parameter): group for group in sets for parameter in group}
        plain = {name: p for name, p in new.items() if _has_plain_memory(p, divisibility)}
        divided: dict[str, torch.Tensor] = {}
        if new and config.shard and comm.world > 1:
            sparse = {name for name, p in plain.items() if self._has_sparse_gradient(replica, p)}
            keeps_dense_state = isinstance(self.optimizer, torch.optim.SparseAdam | torch.optim.Adagrad)
            divided = {
                name: p
                for name, p in plain.items()
                if id(p) not in sharers and _can_divide(p) and (keeps_dense_state or name not in sparse)
            }
            sharding = self._shardings.setdefault(comm, Sharding(comm, reducer.names.index(next(iter(new)))))
            sharding.leave_whole(replica, {name: p for name, p in new.items() if name not in divided})
            for share in sharding.add(replica, divided, divisibility, by_rows=sparse):
                self.shares[id(share.parameter)], self.sharding_of[share] = share, sharding
        for name, parameter in plain.items():
            if name not in divided and config.master_weights and is_16_bit(parameter.dtype):
                self.shares[id(parameter)] = Share(parameter, name, comm.rank, wants_master=True)
            if config.master_weights and id(parameter) in self.shares:
                self._give_master(self.shares[id(parameter)], sharers.get(id(parameter), [parameter]))

    def _has_sparse_gradient(self, replica: Replica, parameter: torch.Tensor) -> bool:
        """It goes by the model alone, since a rank that loads a checkpoint has no gradient to look at."""
        is_declared = replica.inventory is not None and id(parameter) in replica.inventory.sparse
        return is_declared or isinstance(self.optimizer, torch.optim.SparseAdam)

    def _give_master(self, share: Share, sharers: Sequence[torch.Tensor]) -> None:
        if share.has_master and not all(values_of(p).is_set_to(values_of(sharers[0])) for p in sharers):
            raise UnsupportedError(
                f"{share.name!r} shares a part of its memory with another parameter, so "
                "optimizer.master_weights cannot keep one float32 copy of each value."
            )
        self.masters[share] = Master(share, sharers[0])
        if share.has_master and (entry := self.optimizer.state.get(share.parameter)):
            early_load.restore_float32(self.optimizer, share.name, share.parameter, entry)
            if share.split is None:
                entry |= {
                    key: map_tensors(_local_and_wide, item) for key, item in entry.items() if key != "step"
                }

    def _follow_memory(self) -> None:
        """Views of the parameters are kept from step to step, so a script that moves one must be noticed."""
        tensors = [t for t in map(dtensor.local, self._adopted.values()) if _has_address(t)]
        reads = torch.Tensor.data_ptr, torch.Tensor.stride, attrgetter("shape", "dtype")
        places = [list(map(read, tensors)) for read in reads]
        if places == self._places:
            return
        sharers = {id(p) for group in overlapping(parameters_of(self.optimizer)) for p in group}
        for share in self.shares.values():
            share.follow_memory()
            if share in self.sharding_of and id(share.parameter) in sharers:
                raise UnsupportedError(
                    f"{share.name!r} has come to share memory with another parameter since optimizer.shard "
                    "divided it among the ranks. Make a new optimizer."
                )
        for sharding in self._shardings.values():
            sharding.follow_memory()
        self._places = places

    # Stepping.

    def _only_makes_state(self) -> bool:
        """torch.distributed.checkpoint makes the state by a step at rate 0, perhaps on one rank."""
        optimizer = self.optimizer
        rates = (group.get("lr") for group in optimizer.param_groups)
        has_new_gradients = any(sharding.has_new_gradients() for sharding in self._shardings.values())
        return not any(optimizer.state.values()) and all(map(_is_zero, rates)) and not has_new_gradients

    def _fetch_undivided_gradients(self) -> None:
        """Only the first step finds any. The reducer then knows that they are needed whole."""
        for parameter in self._adopted.values() if len(self._adopted) > len(self.shares) else ():
            if id(parameter) not in self.shares and type(parameter.grad) is ShardedTensor:
                parameter.grad = parameter.grad.value.to_alias()

    def _end_step(self, own: OwnShares, only_makes_state: bool) -> None:
        optimizer, shardings = self.optimizer, self.shardings
        self._mark_changed()
        for sharding in shardings:
            if only_makes_state:
                stepped = [share for share in sharding.shares if share.parameter.grad is not None]
                sharding.tell_peers(optimizer.state, own.used, {}, stepped)
                sharding.state_loaded({})
            else:
                written = {s: grad for s, grad in own.written.items() if self.sharding_of[s] is sharding}
                sharding.end_step(optimizer.state, own.used, written)
        own.used.clear()
        for sharding in shardings:
            if early_load.was_loaded(optimizer):  # its tensors may be a checkpoint's, which needs no update
                sharding.state.forget_aliases()
            sharding.after_step(optimizer.state)

    def _mark_changed(self) -> None:
        """So that a graph that saved the old weights raises on every rank. Fused optimizers never do that."""
        for group in self.optimizer.param_groups:
            if not group.get("fused"):
                increment_version([p for p in group["params"] if p.grad is not None])


def _has_plain_memory(parameter: torch.Tensor, divisibility: Divisibility) -> bool:
    """A subclass, such as a quantised weight, has none to gather into."""
    whole_or_divisible = divisibility is Divisibility.ELEMENT or not dtensor.is_dtensor(parameter)
    return whole_or_divisible and type(values := values_of(parameter)) is torch.Tensor and values.numel() > 0


def _has_address(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.nn.Parameter or type(tensor.data) is torch.Tensor


def _can_divide(parameter: torch.Tensor) -> bool:
    """The state of a parameter with one value could not be told from a counter."""
    return (values := values_of(parameter)).numel() > 1 and is_dense(values)


def _local_and_wide(tensor: torch.Tensor) -> torch.Tensor:
    return dtensor.local(tensor).float() if is_16_bit(tensor.dtype) else dtensor.local(tensor)


def _is_zero(rate: object) -> bool:
    return bool(rate == 0) if not isinstance(rate, torch.Tensor) or rate.is_cpu else False


@contextmanager
def _unscaled(optimizer: Any) -> Iterator[None]:
    """A GradScaler leaves a fused optimizer to unscale `.grad`, which it would do for its copies alone."""
    scale = getattr(optimizer, "grad_scale", None)
    if scale is None:
        yield
        return
    scale_all([p.grad for p in parameters_of(optimizer) if p.grad is not None], scale.reciprocal())
    optimizer.grad_scale = None
    try:
        yield
    finally:
        optimizer.grad_scale = scale
