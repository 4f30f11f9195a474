"""An optimizer's state as if nothing were sharded: put together from the ranks' shares, and divided again."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch

from gradhooks._torch import dtensor
from gradhooks._torch.ddp import map_tensors
from gradhooks.errors import GradhooksError, MismatchError
from gradhooks.optim.partition import Piece
from gradhooks.optim.published import converter
from gradhooks.optim.sharding import Sharding
from gradhooks.optim.share import Share, State
from gradhooks.optim.stepper import Stepper, parameters_of

States = dict[str, State]
"""By the name of a `Share`."""


@contextmanager
def whole_state(stepper: Stepper, lazily: bool) -> Iterator[None]:
    """Inside, `optimizer.state` is that of all ranks. This asks nothing of the peers' loops."""
    optimizer, own = stepper.optimizer, stepper.optimizer.state
    whole: dict[int, State | None] = {}
    for sharding in stepper.shardings:
        if sharding.versions:  # or else nothing has been divided yet
            sharding.notice_replacement(optimizer)
            source = _Source(sharding, optimizer)
            states = source.partial_states() if lazily else source.states
            whole |= {id(share.parameter): states.get(share.name) for share in source.shares}
    for share in stepper.shares.values():
        if share.is_distributed and (state := whole.get(id(share.parameter), own.get(share.parameter))):
            whole[id(share.parameter)] = map_tensors(partial(_distributed, share), state)
    ordered = {key: whole.get(id(key), own.get(key)) for key in (*parameters_of(optimizer), *own)}
    optimizer.state = defaultdict(dict, {key: state for key, state in ordered.items() if state is not None})
    try:
        yield
    finally:
        optimizer.state = own


def on_their_devices(attributes: dict[str, Any]) -> dict[str, Any]:
    """What `__getstate__` gave, with the state where a copy of the optimizer needs it."""
    state = attributes["state"]
    for group in attributes["param_groups"]:
        on_host = () if group.get("fused") or group.get("capturable") else ("step",)
        for parameter in filter(state.__contains__, group["params"]):
            move = partial(torch.Tensor.to, device=parameter.device)
            state[parameter] = {
                k: v if k in on_host else map_tensors(move, v) for k, v in state[parameter].items()
            }
    return attributes


def load_own_share(stepper: Stepper, load: Callable[[], None]) -> None:
    """`load` is torch's, with the whole state. The user's pre-hooks see that, and post-hooks the share."""
    optimizer = stepper.optimizer
    parts: dict[Share, State] = {}

    def divide(_: object, saved: dict[str, Any]) -> dict[str, Any]:
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        state = dict(saved["state"])
        for number, parameter in zip(numbers, parameters_of(optimizer), strict=False):  # torch compares them
            share = stepper.shares.get(id(parameter))
            if share is not None and (whole := state.pop(number, None)) and share.mine:
                state[number] = parts[share] = share.own_part(whole)
        return saved | {"state": state}

    def finish(_: object) -> None:
        for share, part in parts.items():
            if share.has_master:  # torch has rounded it to the parameter's dtype
                optimizer.state[share.parameter] |= share.widened(part)
        stepper.state_replaced()

    with (
        optimizer.register_load_state_dict_pre_hook(divide),
        optimizer.register_load_state_dict_post_hook(finish, prepend=True),
    ):
        load()


class _Source:
    """One version of the state in one process group."""

    def __init__(self, sharding: Sharding, optimizer: torch.optim.Optimizer) -> None:
        self._sharding, self._version, self.shares = sharding, sharding.versions[-1], sharding.divided
        self._own = {s.name: state for s in self.shares if (state := optimizer.state.get(s.parameter))}

    @cached_property
    def states(self) -> States:
        """In host memory."""
        if self._version != self._sharding.versions[-1]:
            raise GradhooksError(
                "this state came from torch.distributed.checkpoint, and holds only this rank's share of it. "
                "The optimizer has gone on since, so the rest is no longer there. To keep a copy, use "
                "optimizer.state_dict()."
            )
        return self._collect(with_values=True)

    def partial_states(self) -> States:
        """Tensors that know their whole shape, and hold this rank's part."""
        states = self._collect(with_values=False)
        for share in self.shares:
            state = states.get(share.name, {})
            is_flat = all(isinstance(v, torch.Tensor | int | float | None) for v in state.values())
            if share.is_distributed or not is_flat:
                states[share.name] = self.states.get(share.name, {})
                continue
            for key, value in state.items():
                if isinstance(value, torch.Tensor) and value.is_meta:
                    own = self._own[share.name][key] if share.mine else None
                    state[key] = share.as_partial(value, own, partial(self._value, share.name, key))
        return {name: state for name, state in states.items() if state}

    def _value(self, name: str, key: object) -> torch.Tensor:
        return self.states[name][key]

    def _collect(self, with_values: bool) -> States:
        comm, shares = self._sharding.comm, {share.name: share for share in self.shares}
        assert comm.state_server is not None
        self._sharding.await_peers_kernels()
        states: States = {}
        holders: dict[str, list[int]] = {}
        owners = {piece.rank for share in self.shares for piece in share.pieces}
        # Ranks that all save start at different peers.
        for rank in sorted(owners, key=lambda rank: (rank - comm.rank) % comm.world):
            if rank == comm.rank:
                own = self._own.items()
                parts: Any = ((name, map_tensors(converter(with_values), state)) for name, state in own)
            else:
                parts = comm.state_server.read(rank, self._version, with_values)
            for name, part in parts:
                holders.setdefault(name, []).append(rank)
                _place(shares[name], rank, part, states.setdefault(name, {}))
        for name, ranks in holders.items():
            if lacking := [piece.rank for piece in shares[name].pieces if piece.rank not in ranks]:
                raise MismatchError(
                    f"the optimizer has no state for {name!r} on {comm.members.name(*lacking)}"
                )
        return states


def _place(share: Share, rank: int, part: State, whole: State) -> None:
    """Of a counter, which all owners have alike, the first stands."""
    piece = next(piece for piece in share.pieces if piece.rank == rank)
    for key, value in part.items():
        whole[key] = _merged(share, piece, value, whole.get(key)) if share.is_split else value


def _merged(share: Share, piece: Piece, value: Any, so_far: Any) -> Any:
    if isinstance(value, list | tuple):
        earlier: Sequence[Any] = so_far or [None] * len(value)
        return type(value)(_merged(share, piece, *pair) for pair in zip(value, earlier, strict=True))
    if isinstance(value, dict):
        return {key: _merged(share, piece, each, (so_far or {}).get(key)) for key, each in value.items()}
    if not isinstance(value, torch.Tensor) or (value.numel() == 1 and value.shape != share.shape_of(piece)):
        return value if so_far is None else so_far
    share.require_shape(value, share.shape_of(piece))
    whole = share.empty_whole(value) if so_far is None else so_far
    share.cut(whole, piece).copy_(value)
    return whole


def _distributed(share: Share, tensor: torch.Tensor) -> torch.Tensor:
    is_shard = tensor.shape == share.shape and not dtensor.is_dtensor(tensor)
    return dtensor.distributed_like(share.parameter, tensor) if is_shard else tensor
