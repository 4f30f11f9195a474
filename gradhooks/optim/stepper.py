"""Step only this rank's share with the user's optimizer, and then gather the new weights.

Between steps the optimizer is as the user made it. During one, its groups and its state name other tensors:
this rank's shares of the parameters, or their float32 masters.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd.graph import increment_version

from gradhooks._torch import dtensor
from gradhooks._torch.autograd import current_node, version
from gradhooks._torch.ddp import map_tensors, plain_torch
from gradhooks.comm.communicator import Communicator
from gradhooks.errors import UnsupportedError
from gradhooks.hooks.optimizer_steps import parameters_of
from gradhooks.hooks.reduce_hooks import find_wrapper_hook
from gradhooks.optim import early_load
from gradhooks.optim.kinds import Grain, grain_of, is_torchs
from gradhooks.optim.masters import Master
from gradhooks.optim.memory import is_dense, overlapping
from gradhooks.optim.sharding import Sharding, WrittenGradients
from gradhooks.optim.share import Share, State, gradients_of, values_of
from gradhooks.optim.state import Loan
from gradhooks.reducer.precision import is_16_bit, scale_all
from gradhooks.reducer.replica import Replica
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
        self._addresses: list[int] = []  # of the parameters, when they were last known to share no memory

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
            hook = None if id(parameter) in self._adopted else find_wrapper_hook(parameter)
            if hook and isinstance(replica := hook.owner, Replica) and parameter.requires_grad:
                config = replica.config.optimizer
                if config.shard or (config.master_weights and is_16_bit(parameter.dtype)):
                    found.setdefault(replica, set()).add(id(parameter))
        grains = {replica: grain_of(self.optimizer, replica.config.optimizer) for replica in found}
        for replica in sorted(found, key=lambda replica: replica.sort_key):
            replica.await_weights()
            self._divide(replica, found[replica], grains[replica])

    def step(self, step: Callable[[], Any]) -> Any:
        """`step` is the optimizer's own, which has no closure left to run."""
        if current_node() is not None:
            raise UnsupportedError("a sharded optimizer cannot step inside backward, before the mean is in")
        optimizer, shardings = self.optimizer, self.shardings
        for sharding in shardings:
            sharding.catch_up()
        with plain_torch():
            self._check_parameters()
            only_makes_state = self._only_makes_state()
            for sharding in () if only_makes_state else shardings:
                sharding.begin_step(optimizer)
        try:
            with _unscaled(optimizer), self._own_shares() as (used, written):
                result = step()
            with plain_torch():
                self._mark_changed()
                for sharding in shardings:
                    own = {s: grad for s, grad in written.items() if self.sharding_of[s] is sharding}
                    if only_makes_state:
                        sharding.tell_peers(optimizer.state, used, {}, _with_gradients(sharding.shares))
                        sharding.state_loaded()
                    else:
                        sharding.end_step(optimizer.state, used, own)
                used.clear()
                for sharding in shardings:
                    if early_load.was_loaded(
                        optimizer
                    ):  # its tensors may be the checkpoint's, which need no update
                        sharding.state.forget_aliases()
                    sharding.after_step()
        except BaseException as error:
            for sharding in shardings:
                sharding.comm.fail(error, "stepping its share of the optimizer")
            raise
        early_load.forget(optimizer)
        return result

    # Dividing.

    def _divide(self, replica: Replica, ids: set[int], grain: Grain) -> None:
        config, comm, reducer = replica.config.optimizer, replica.comm, replica.reducer
        new = {name: p for name, p in zip(reducer.names, reducer.parameters, strict=True) if id(p) in ids}
        self._adopted |= {id(parameter): parameter for parameter in new.values()}
        sets = overlapping(parameters_of(self.optimizer))
        sharers = {id(parameter): group for group in sets for parameter in group}
        plain = {name: p for name, p in new.items() if _has_plain_memory(p, grain)}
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
            for share in sharding.add(replica, divided, grain, by_rows=sparse):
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
            early_load.restore_float32(self.optimizer, share.parameter, entry)
            if share.split is None:
                entry |= {
                    key: map_tensors(_local_and_wide, item) for key, item in entry.items() if key != "step"
                }

    def _check_parameters(self) -> None:
        for share in self.sharding_of:
            share.check_form()
        addresses = [dtensor.local(share.parameter).data_ptr() for share in self.sharding_of]
        if addresses == self._addresses:
            return
        sharers = {id(p) for group in overlapping(parameters_of(self.optimizer)) for p in group}
        for share in self.sharding_of:
            if id(share.parameter) in sharers:
                raise UnsupportedError(
                    f"{share.name!r} has come to share memory with another parameter since optimizer.shard "
                    "divided it among the ranks. Make a new optimizer."
                )
        self._addresses = addresses

    # Stepping.

    def _only_makes_state(self) -> bool:
        """torch.distributed.checkpoint makes an optimizer's state by a step at rate 0, perhaps on one rank."""
        optimizer = self.optimizer
        rates = (group.get("lr") for group in optimizer.param_groups)
        has_new_gradients = any(sharding.has_new_gradients() for sharding in self._shardings.values())
        return not any(optimizer.state.values()) and all(map(_is_zero, rates)) and not has_new_gradients

    @contextmanager
    def _own_shares(self) -> Iterator[tuple[dict[Share, State], WrittenGradients]]:
        """Inside, the groups and the state name the tensors that this rank steps.

        It gives two dicts that are filled at the end: the items of each entry that the optimizer has used,
        and the gradients that it has written.
        """
        optimizer, used, written = self.optimizer, dict[Share, State](), WrittenGradients()
        state, groups = optimizer.state, optimizer.param_groups
        originals: list[dict[str, Any]] = [
            {key: group[key] for key in ("params", "param_names") if key in group} for group in groups
        ]
        inner: dict[Any, State] = defaultdict(
            dict, {k: v for k, v in state.items() if id(k) not in self.shares}
        )
        with plain_torch():
            swapped, loans = self._lend(state, inner)
        given = {} if is_torchs(optimizer) else {s: (t.grad, version(t.grad)) for s, t in swapped.items()}  # type: ignore[arg-type]
        try:
            for group, original in zip(groups, originals, strict=True):
                shares = map(self.shares.get, map(id, group["params"]))
                tensors = [swapped.get(s) if s else p for s, p in zip(shares, group["params"], strict=True)]
                for key, items in (original | {"params": tensors}).items():
                    group[key] = [item for item, t in zip(items, tensors, strict=True) if t is not None]
            optimizer.state = inner  # type: ignore[assignment]
            yield used, written
        finally:
            optimizer.state = state
            for group, original in zip(groups, originals, strict=True):
                group.update(original)
        with plain_torch():
            for share, tensor in swapped.items():
                own = inner.pop(tensor, {})
                used[share] = self._take_back(share, tensor, own, loans.get(share), state)
                if share in given and (
                    tensor.grad is not given[share][0] or version(tensor.grad) != given[share][1]
                ):  # type: ignore[arg-type]
                    self._note_written(share, tensor.grad, written)
            state.update(inner)

    def _lend(
        self, state: dict[Any, State], inner: dict[Any, State]
    ) -> tuple[dict[Share, torch.Tensor], dict[Share, Loan]]:
        """Make the tensors that this rank steps, with their gradients, and put their entries into `inner`."""
        for parameter in self._adopted.values():
            if id(parameter) not in self.shares and type(parameter.grad) is ShardedTensor:
                parameter.grad = parameter.grad.value.to_alias()
        shares = [share for share in _with_gradients(self.shares.values()) if share.is_stepped_here]
        swapped, loans = {}, {}
        for share, grad in zip(shares, gradients_of(shares), strict=True):
            own = state.get(share.parameter, {})
            if sharding := self.sharding_of.get(share):
                loans[share] = sharding.state.lend(share, own)
                own = loans[share].state
            tensor = self.masters[share].begin_step(own) if share.has_master else share.weights()
            if grad.dtype != tensor.dtype or not (
                grad.is_sparse or share.is_even or grad.stride() == tensor.stride()
            ):
                # Fused optimizers assume that the strides match.
                grad = grad.to(tensor.dtype) if grad.is_sparse else torch.empty_like(tensor).copy_(grad)
            tensor.requires_grad_().grad = grad
            swapped[share], inner[tensor] = tensor, own
        return swapped, loans

    def _take_back(
        self, share: Share, tensor: torch.Tensor, own: State, loan: Loan | None, state: dict[Any, State]
    ) -> State:
        if share.has_master:
            self.masters[share].end_step(tensor, own)
        elif tensor.data_ptr() != share.address():  # the optimizer has assigned to its `.data`
            share.weights().copy_(tensor)
        if loan is None:
            state[share.parameter] = own
            return own
        entry = state.get(share.parameter, {})
        used = self.sharding_of[share].state.take_back(share, loan._replace(state=own), entry)
        if entry:
            state[share.parameter] = entry
        return used

    def _note_written(self, share: Share, grad: torch.Tensor | None, written: WrittenGradients) -> None:
        if share in self.sharding_of:
            written[share] = grad if grad is None else grad.to_dense()
        elif grad is None:
            share.parameter.grad = None
        else:
            dtensor.local(share.parameter.grad).copy_(grad)

    def _mark_changed(self) -> None:
        """So that a graph that saved the old weights raises on every rank. Fused optimizers never do that."""
        for group in self.optimizer.param_groups:
            if not group.get("fused"):
                increment_version([p for p in group["params"] if p.grad is not None])


def _with_gradients(shares: Any) -> list[Share]:
    return [share for share in shares if share.parameter.grad is not None]


def _has_plain_memory(parameter: torch.Tensor, grain: Grain) -> bool:
    """A subclass, such as a quantised weight, has none to gather into."""
    whole_or_divisible = grain is Grain.ELEMENT or not dtensor.is_dtensor(parameter)
    return whole_or_divisible and type(values := values_of(parameter)) is torch.Tensor and values.numel() > 0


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
