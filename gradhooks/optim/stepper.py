"""Step only this rank's share with the user's optimizer, and then gather the new weights.

Between steps the optimizer is as the user made it, but its `state` holds only this rank's share.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd.graph import increment_version

from gradhooks._torch import dtensor
from gradhooks._torch.autograd import current_node
from gradhooks.comm.communicator import Communicator
from gradhooks.errors import UnsupportedError
from gradhooks.hooks.optimizer_steps import parameters_of
from gradhooks.hooks.reduce_hooks import find_wrapper_hook
from gradhooks.optim.kinds import Grain, grain_of
from gradhooks.optim.partition import Piece
from gradhooks.optim.sharding import Sharding
from gradhooks.optim.share import Share, size_of, values_of
from gradhooks.reducer.precision import is_16_bit, scale_all
from gradhooks.reducer.replica import Replica


class Stepper:
    """Of one optimizer. A parameter with no `Share` is stepped by every rank, as it is under DDP."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.shares: dict[int, Share] = {}  # by the parameter's id
        self._shardings: dict[Communicator, Sharding] = {}
        self._untrimmed: list[Share] = []  # whose state is still whole
        self._has_stepped = False

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    @property
    def shardings(self) -> Sequence[Sharding]:
        """In an order that all ranks share."""
        return sorted(self._shardings.values(), key=lambda sharding: sharding.comm.members)

    def adopt(self) -> None:
        """Local: find owners for parameters that have none, such as a new group's, or thawed ones."""
        found: dict[Replica, dict[int, torch.Tensor]] = {}
        for parameter in parameters_of(self.optimizer):
            hook = None if id(parameter) in self.shares else find_wrapper_hook(parameter)
            if hook and isinstance(replica := hook.owner, Replica) and parameter.requires_grad:
                config = replica.config.optimizer
                if config.shard or (config.master_weights and is_16_bit(parameter.dtype)):
                    found.setdefault(replica, {})[id(parameter)] = parameter
        grains = {replica: grain_of(self.optimizer, replica.config.optimizer) for replica in found}
        for replica in sorted(found, key=lambda replica: replica.sort_key):
            weights = list(zip(replica.reducer.names, replica.reducer.parameters, strict=True))
            own = {n: p for n, p in weights if id(p) in found[replica] and _can_share(p, grains[replica])}
            if own:
                first = next(place for place, (name, _) in enumerate(weights) if name in own)
                self.shares |= {
                    id(s.parameter): s for s in self._divide(replica, own, grains[replica], first)
                }

    def state_replaced(self) -> None:
        """The optimizer has been given a state that is this rank's share."""
        self._untrimmed = []
        for sharding in self.shardings:
            sharding.state_replaced(self.optimizer)

    def step(self, step: Callable[[], Any]) -> Any:
        """`step` is the optimizer's own, which has no closure left to run."""
        if current_node() is not None:
            raise UnsupportedError("a sharded optimizer cannot step inside backward, before the mean is in")
        optimizer, shardings = self.optimizer, self.shardings
        for sharding in shardings:
            sharding.catch_up()
            for share in sharding.shares:
                share.check_form()
        rates = [group.get("lr") for group in optimizer.param_groups]
        only_makes_state = all(map(_is_zero, rates)) and not any(s.has_new_gradients() for s in shardings)
        for sharding in () if only_makes_state else shardings:
            named = [f"{rate:.6g}" for rate in rates if isinstance(rate, int | float)]
            sharding.begin_step(type(optimizer).__name__, named)
        try:
            self._keep_own_state()
            with _unscaled(optimizer), self._own_share():
                result = step()
            self._mark_changed()
        except BaseException as error:
            for sharding in shardings:
                sharding.comm.fail(error, "stepping its share of the optimizer")
            raise
        for sharding in shardings:
            if not only_makes_state:
                sharding.end_step(optimizer)
            elif not self._has_stepped:
                sharding.state_replaced(optimizer)
        self._has_stepped |= not only_makes_state
        return result

    def _divide(
        self, replica: Replica, parameters: dict[str, torch.Tensor], grain: Grain, first: int
    ) -> list[Share]:
        config, comm = replica.config.optimizer, replica.comm
        if config.shard and comm.world > 1:
            sharding = self._shardings.setdefault(comm, Sharding(comm, first))
            shares = sharding.add(replica, parameters, grain)
        else:
            shares = [
                Share(parameter, name, [Piece(0, 0, size_of(parameter).rows)], 0, config.master_weights)
                for name, parameter in parameters.items()
            ]
        self._untrimmed += shares
        return shares

    def _keep_own_state(self) -> None:
        """Drop the rest of what was made with the optimizer, or before a parameter had an owner."""
        state = self.optimizer.state
        while self._untrimmed:
            share = self._untrimmed.pop()
            if (whole := state.pop(share.parameter, None)) and share.mine:
                part = share.own_part(whole)
                state[share.parameter] = part | share.widened(part) if share.has_master else part

    @contextmanager
    def _own_share(self) -> Iterator[None]:
        """Inside, the groups and the state name the tensors that this rank steps."""
        state, groups = self.optimizer.state, self.optimizer.param_groups
        originals: list[dict[str, Any]] = [
            {key: group[key] for key in ("params", "param_names") if key in group} for group in groups
        ]
        swapped: dict[Share, torch.Tensor] = {}

        def stand_in(parameter: torch.Tensor) -> torch.Tensor | None:
            share = self.shares.get(id(parameter))
            if share is None:
                return parameter
            if share.mine is None or parameter.grad is None:
                return None
            if share not in swapped:  # a group may list it twice
                swapped[share] = share.stand_in(own := state.pop(parameter, {}))
                if own:
                    state[swapped[share]] = own
            return swapped[share]

        try:
            for group, original in zip(groups, originals, strict=True):
                with torch.no_grad():
                    tensors = list(map(stand_in, group["params"]))
                for key, items in (original | {"params": tensors}).items():
                    group[key] = [item for item, t in zip(items, tensors, strict=True) if t is not None]
            yield
        finally:
            for group, original in zip(groups, originals, strict=True):
                group.update(original)
            for share, tensor in swapped.items():
                share.take_back(tensor, own := state.pop(tensor, {}))
                if own:
                    state[share.parameter] = own

    def _mark_changed(self) -> None:
        """So that a graph that saved the old weights raises on every rank. Fused optimizers never do that."""
        for group in self.optimizer.param_groups:
            if not group.get("fused"):
                increment_version([p for p in group["params"] if p.grad is not None])


def _can_share(parameter: torch.Tensor, grain: Grain) -> bool:
    """A subclass, such as a quantised weight, has no plain memory to gather into."""
    whole_or_divisible = grain is Grain.ELEMENT or not dtensor.is_dtensor(parameter)
    return whole_or_divisible and type(values := values_of(parameter)) is torch.Tensor and values.numel() > 0


def _is_zero(rate: object) -> bool:
    """torch.distributed.checkpoint makes an optimizer's state by a step at this rate, perhaps on one rank."""
    return bool(rate == 0) if not isinstance(rate, torch.Tensor) or rate.is_cpu else False


@contextmanager
def _unscaled(optimizer: Any) -> Iterator[None]:
    """A GradScaler leaves a fused optimizer to unscale `.grad`, which it would do for its share alone."""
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
