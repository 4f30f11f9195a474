"""An optimizer's state as if nothing were sharded: put together from the ranks' shares, and divided again."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from gradhooks._torch import dtensor
from gradhooks._torch.ddp import map_tensors, plain_torch
from gradhooks.buckets.layout import dense_strides
from gradhooks.hooks.optimizer_steps import parameters_of
from gradhooks.optim import fingerprints
from gradhooks.optim.entries import Path, Unavailable, map_leaves
from gradhooks.optim.partial_tensor import PartialTensor, whole
from gradhooks.optim.sharding import Sharding
from gradhooks.optim.share import Share, State
from gradhooks.optim.state import name_of
from gradhooks.optim.stepper import Stepper
from gradhooks.sharded.split import Split, owned_by
from gradhooks.sharded.tensor import ShardedTensor, copies_on_host


@contextmanager
def whole_state(stepper: Stepper, lazily: bool) -> Iterator[None]:
    """Inside, `optimizer.state` holds copies on the host. This asks nothing of the peers' loops.

    With `lazily`, which is for torch.distributed.checkpoint, it holds `PartialTensor`s instead.
    """
    optimizer, own = stepper.optimizer, stepper.optimizer.state
    tensors: dict[int, torch.Tensor] = {}  # those that are to be copied, by id

    def find(parameter: torch.Tensor, path: Path, leaf: Any) -> Any:
        if isinstance(leaf, Unavailable):
            leaf.refuse()
        share = stepper.shares.get(id(parameter))
        is_simple = len(path) == 1 and share is not None and not share.is_distributed
        if (
            lazily
            and share
            and is_simple
            and type(leaf) is ShardedTensor
            and leaf.shape == leaf.value.split.shape
        ):
            return PartialTensor.over(leaf.value, share.rank)
        if isinstance(leaf, torch.Tensor) and stepper.shardings and not dtensor.is_dtensor(leaf):
            tensors[id(leaf)] = leaf
        return leaf

    def finish(parameter: torch.Tensor, path: Path, leaf: Any) -> Any:
        leaf = copies.get(id(leaf), leaf)
        is_local = isinstance(leaf, torch.Tensor) and dtensor.is_dtensor(parameter)
        return _distributed(parameter, leaf) if is_local else leaf

    with plain_torch():
        found = {p: map_leaves(partial(find, p), dict(own[p])) for p in stepper.parameters if own.get(p)}
        copies = dict(zip(tensors, copies_on_host(list(tensors.values())), strict=True))
        shown = {id(p): map_leaves(partial(finish, p), entry) for p, entry in found.items()}
    ordered = {key: shown.get(id(key), own.get(key)) for key in (*parameters_of(optimizer), *own)}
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
    """`load` is torch's, with the whole state. Only this rank's share of that reaches the device."""
    optimizer = stepper.optimizer
    parts: dict[Share, State] = {}
    splits: dict[tuple[Share, Path], Split] = {}
    numbers: dict[Sharding, dict[str, float]] = defaultdict(dict)  # to compare with the peers' loads

    def cut(share: Share, path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if (split := _split_for(share, leaf)) is None:
            return dtensor.local(whole(leaf)).clone()
        splits[share, path] = split
        if not isinstance(leaf, PartialTensor):
            leaf = whole(leaf)
            numbers[stepper.sharding_of[share]][name_of(share, path)] = fingerprints.of_loaded(
                dtensor.local(leaf)
            )
        return _own_part(share, leaf, split)

    def divide(_: object, saved: dict[str, Any]) -> dict[str, Any]:
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        state = dict(saved["state"])
        for number, parameter in zip(keys, parameters_of(optimizer), strict=False):  # torch compares them
            if (share := stepper.shares.get(id(parameter))) is not None and state.get(number):
                state[number] = parts[share] = map_leaves(partial(cut, share), dict(state[number]))
        return saved | {"state": state}

    def show(share: Share, path: Path, leaf: Any) -> Any:
        split = splits.get((share, path))
        return (
            leaf if split is None else stepper.sharding_of[share].state.divide(share, path, split, leaf, None)
        )

    def finish(_: object) -> None:
        for sharding in stepper.shardings:
            sharding.state.start_again()
        for share, part in parts.items():
            entry = optimizer.state[share.parameter]
            if share.has_master:  # torch has rounded it to the parameter's dtype
                entry |= _widened(part, share.parameter.device)
            entry |= map_leaves(partial(show, share), dict(entry))
        for master in stepper.masters.values():
            master.was_loaded()
        for sharding in stepper.shardings:
            sharding.state_loaded(numbers[sharding])

    with (
        optimizer.register_load_state_dict_pre_hook(divide),
        optimizer.register_load_state_dict_post_hook(finish, prepend=True),
    ):
        load()


def _split_for(share: Share, saved: torch.Tensor) -> Split | None:
    """None for a tensor that every rank keeps whole."""
    if share.split is None:
        return None
    if (
        isinstance(saved, PartialTensor)
        and not share.is_even
        and saved.division.first_rank == share.split.first_rank
    ):
        return saved.division
    local = dtensor.local(saved)
    if share.is_even:
        return share.split if local.shape == share.split.shape else None
    return owned_by(share.split.first_rank, local.shape, dense_strides(local)) if local.dim() else None


def _own_part(share: Share, saved: torch.Tensor, split: Split) -> torch.Tensor:
    """In the shape that the optimizer knows, and in memory that does not keep the rest alive."""
    if (
        isinstance(saved, PartialTensor)
        and saved.fetched is None
        and (saved.division, saved.rank) == (split, share.rank)
    ):
        flat = saved.share
    elif share.is_stepped_here:
        flat = split.share_of(dtensor.local(whole(saved)).detach().to_dense(), share.rank).clone()
    else:
        flat = torch.empty(0, dtype=saved.dtype, device="cpu")
    if share.is_even:
        return flat.view(share.shape)
    return flat.as_strided(split.shape, split.strides) if share.is_stepped_here else flat


def _widened(state: State, device: torch.device) -> State:
    """Beside a master, state is float32 and on the parameter's device. torch places `step` itself."""

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, torch.float32 if tensor.is_floating_point() else None)

    return {key: map_tensors(widen, value) for key, value in state.items() if key != "step"}


def _distributed(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    is_shard = tensor.shape == dtensor.local(parameter).shape and not dtensor.is_dtensor(tensor)
    return dtensor.distributed_like(parameter, tensor) if is_shard else tensor
