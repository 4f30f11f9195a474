"""What `optimizer.state` holds between steps, and what the optimizer is given in its place during one.

Between steps, each tensor that is divided among the ranks is a `ShardedTensor`, so the script may read, edit,
replace or delete any entry. For a step, the optimizer is lent this rank's share of whatever is there. A whole
tensor that the optimizer never asks for, such as Lookahead's slow weights, is left as it is.
"""

import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from gradhooks._torch import dtensor
from gradhooks.buckets.layout import dense_strides
from gradhooks.comm.communicator import Communicator
from gradhooks.errors import UnsupportedError
from gradhooks.optim.entries import (
    Outline,
    Path,
    Snapshot,
    Unavailable,
    WatchedState,
    has_same_items,
    is_plain_data,
    leaf_at,
    map_leaves,
)
from gradhooks.optim.share import Share, State
from gradhooks.sharded.edits import UNEDITED
from gradhooks.sharded.publication import Publication
from gradhooks.sharded.split import Split, owned_by
from gradhooks.sharded.tensor import ShardedTensor, value_of
from gradhooks.sharded.value import ShardedValue, edited_shares, fetch_to_host


@dataclass(slots=True, eq=False)
class _Part:
    """One divided tensor."""

    value: ShardedValue
    own: torch.Tensor  # this rank's share, in the shape that the optimizer knows
    flat: torch.Tensor  # the same memory, as it is published


class Loan(NamedTuple):
    """One parameter's state during a step."""

    state: State  # what the optimizer sees
    lent: State  # what that held at first
    watched: set[Any]  # the keys of items that may be the script's own, such as whole tensors


class _Alias(NamedTuple):
    """The memory of a whole tensor that has just been divided, which the script may still hold."""

    value: ShardedValue
    storage: "weakref.ref[torch.UntypedStorage]"
    offset: int
    strides: tuple[int, ...]


class DividedState:
    """Of one optimizer's parameters in one process group."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self.publication = comm, _new_publication(comm)
        self._parts: dict[Share, dict[Path, _Part]] = {}
        self._aliases: list[_Alias] = []
        # In the usual step neither the script nor the optimizer has changed any entry, and little is to do.
        self._snapshot: Snapshot | None = None  # of the entries after the last step
        self._steady: dict[Share, Loan] = {}  # what can be lent again while that holds
        self._published: tuple[dict[str, torch.Tensor], set[torch.device]] | None = None
        self.replaced: set[str] = set()  # the tensors that the running step has made anew, by name

    def start_again(self) -> None:
        """Before a load. Tensors that the script has kept still read as the earlier state."""
        self.publication, self._parts = _new_publication(self._comm), {}
        self._snapshot, self._steady, self._published = None, {}, None

    def publish(self, key: str) -> None:
        if self._published is None:
            parts = [part for parts in self._parts.values() for part in parts.values()]
            self._published = {p.value.name: p.flat for p in parts}, {p.value.device for p in parts}
        self.publication.publish(key, *self._published)

    # Before a step.

    def changes(self, state: dict[Any, State]) -> dict[str, Any]:
        """By name: what the script has put in the place of a divided tensor, or made of it. None if nothing.

        A tensor that has left its place, and that the script still holds, is fetched while it can be.
        """
        changed: dict[str, Any] = {}
        if self._snapshot is not None and not self.publication.is_touched and self._snapshot.matches(state):
            return changed
        self._snapshot, self._steady, self._published = None, {}, None
        for share, parts in self._parts.items():
            entry, departed = state.get(share.parameter), []
            for path, part in parts.items():
                leaf, value = leaf_at(entry, path), part.value
                is_in_place = type(leaf) is ShardedTensor and leaf.value is value
                # It has another publication if another optimizer has stepped it.
                if not is_in_place or value.publication not in (self.publication, None):
                    departed.append(path)
                elif value.edits is UNEDITED and (value.whole is None or not value.is_overwritten()):
                    continue
                changed[value.name] = leaf
            part = value = None  # type: ignore[assignment]
            for reference in [weakref.ref(parts.pop(path).value) for path in departed]:
                if (held := reference()) is not None:
                    held.let_go()
        return changed

    def not_yet_divided(self, shares: Collection[Share], state: dict[Any, State]) -> dict[str, torch.Tensor]:
        """By name, the tensors of entries that come from elsewhere, as from another optimizer."""
        found: dict[str, torch.Tensor] = {}

        def note(share: Share, path: Path, leaf: Any) -> None:
            if isinstance(leaf, torch.Tensor):
                found[name_of(share, path)] = leaf

        for share in shares:
            if not self._parts.get(share):
                map_leaves(partial(note, share), dict(state.get(share.parameter, {})))
        return found

    def named(self, state: dict[Any, State]) -> dict[str, Any]:
        """What stands in the place of each divided tensor."""
        return {
            part.value.name: leaf_at(state.get(share.parameter), path)
            for share, parts in self._parts.items()
            for path, part in parts.items()
        }

    # During a step, once no peer is reading the shares.

    def lend(self, share: Share, state: dict[Any, State]) -> Loan:
        if (loan := self._steady.get(share)) is not None and not self.publication.is_touched:
            return loan
        parts, lent, watched = self._parts.get(share, {}), {}, set[Any]()

        def own(path: Path, leaf: Any) -> Any:
            part = parts.get(path)
            if part is not None and value_of(leaf) is part.value:
                return part.own if part.value.edits is UNEDITED else self._edited(part)
            if isinstance(leaf, Unavailable):
                return leaf.own
            if is_plain_data(leaf) or (share.is_even and torch.is_tensor(leaf) and leaf.numel() == 1):
                return leaf
            watched.add(path[0])
            if not isinstance(leaf, torch.Tensor):
                return leaf
            whole = leaf.value.to_write() if type(leaf) is ShardedTensor else dtensor.local(leaf)
            return self._own_part(share, whole.detach())

        for key, item in state.get(share.parameter, {}).items():
            lent[key] = map_leaves(own, item, (key,))
            watched.update([key] if type(item) in (list, tuple, dict) else ())
        return Loan(WatchedState(lent) if watched else lent.copy(), lent, watched)

    def take_back(self, share: Share, loan: Loan, own: State, state: dict[Any, State]) -> State:
        """Bring `state` up to `own`, which the optimizer has left. Returns the items that it has used."""
        if own is loan.state and self._steady.get(share) is loan and has_same_items(own, loan.lent):
            return own
        self._snapshot = None
        unused = loan.watched - own.used if isinstance(own, WatchedState) else ()
        used, entry = (
            {key: item for key, item in dict.items(own) if key not in unused},
            state.get(share.parameter, {}),
        )
        self.show(share, used, loan.lent.keys() - dict.keys(own), entry, loan)
        if entry:
            state[share.parameter] = entry
        self._steady.pop(share, None)
        if not loan.watched and not any(
            type(item) in (list, tuple, dict, Unavailable) for item in entry.values()
        ):
            parts = self._parts[share]
            lent = {key: parts[key,].own if (key,) in parts else item for key, item in entry.items()}
            self._steady[share] = Loan(lent.copy(), lent, set())
        return used

    def show(self, share: Share, items: State, removed: Any, entry: State, loan: Loan | None = None) -> None:
        """Put these items of the optimizer's into `entry`, as the script is to see them.

        On a rank that does not own the parameter, an `Outline` stands for each tensor.
        """
        parts, self._snapshot, self._published = self._parts.setdefault(share, {}), None, None

        def shown(path: Path, leaf: Any) -> Any:
            part = parts.get(path)
            if (
                part is not None
                and part.own is leaf
                and part.value.whole is None
                and part.value.edits is UNEDITED
            ):
                return leaf_at(entry, path)
            if isinstance(leaf, Outline):
                return self.divide(
                    share, path, leaf.split, leaf.empty(), None if leaf.is_new else leaf_at(entry, path)
                )
            if not isinstance(leaf, torch.Tensor):
                return leaf if is_plain_data(leaf) else Unavailable(share.name, leaf)
            if (split := self._split_of(share, leaf)) is None:
                return leaf
            own = leaf.detach().to_dense() if leaf.is_sparse or leaf.requires_grad else leaf
            if (loan and path[0] in loan.watched) or not (
                own.is_contiguous() if share.is_even else own.stride() == split.strides
            ):
                own = own.clone(memory_format=torch.contiguous_format if share.is_even else None)
            is_new = loan is None or leaf is not leaf_at(loan.lent, path)
            return self.divide(share, path, split, own, None if is_new else leaf_at(entry, path))

        for key, item in items.items():
            entry[key] = map_leaves(shown, item, (key,))
        for key in removed:
            entry.pop(key, None)
            for path in [path for path in parts if path[0] == key]:
                self._expire(parts.pop(path).value)

    def divide(self, share: Share, path: Path, split: Split, own: torch.Tensor, before: Any) -> ShardedTensor:
        """A tensor that reads as the whole, of which this rank has `own`. It is `before`, if that can be."""
        parts, flat = self._parts.setdefault(share, {}), own.as_strided((own.numel(),), (1,))
        name, earlier = name_of(share, path), parts.get(path)
        form = torch.strided, split.shape, own.dtype, own.device
        if type(before) is ShardedTensor and _form(before) == form and before.stride() == split.strides:
            tensor, whole = before, before.value.whole
            tensor.value.restart(self.publication, flat)
            tensor.value.name, tensor.value.split, tensor.value.norms = name, split, None
            if whole is not None:
                tensor.give_up_memory()
        else:
            tensor = ShardedTensor.of(ShardedValue(self.publication, name, split, flat))
            whole = before.value.whole if type(before) is ShardedTensor else before
            if earlier is not None:
                self._expire(earlier.value)
            if before is None:
                self.replaced.add(name)
        if type(whole) is torch.Tensor and _form(whole) == form:
            self._note_alias(tensor.value, whole)
        parts[path] = _Part(tensor.value, own, flat)
        return tensor

    # After a step.

    def step_ended(self, state: dict[Any, State]) -> None:
        self.update_aliases()
        if self._snapshot is None:
            self._snapshot = Snapshot([share.parameter for share in self._parts], state)
            self.publication.is_touched = next(self._touched(), None) is not None

    def update_aliases(self) -> None:
        """Under DDP, the step would have changed a whole tensor that the script still holds. So fetch it."""
        aliases, self._aliases, self.replaced = self._aliases, [], set()
        for value, reference, offset, strides in aliases:
            if (storage := reference()) is not None:
                whole = torch.empty(0, dtype=value.dtype, device=value.device)
                whole.set_(storage, offset, value.split.shape, strides).copy_(fetch_to_host([value])[0])
                value.whole, self.publication.is_touched = whole, True
                value.to_alias()

    def forget_aliases(self) -> None:
        self._aliases, self.replaced = [], set()

    def write_back(self) -> None:
        """A CUDA graph steps the shares in place, and runs no host code. So put the edits into those."""
        for part in self._touched() if self.publication.is_touched else ():
            value = part.value
            if value.is_overwritten():
                part.flat.copy_(value.split.share_of(value.to_read(), self._comm.rank))
            elif value.edits is not UNEDITED:
                part.flat.copy_(edited_shares([value], self._comm.rank)[0])
            if value.whole is not None:
                self._note_alias(value, value.whole)
            value.restart(self.publication, part.flat)
        self.publication.is_touched, self._snapshot = False, None

    def _note_alias(self, value: ShardedValue, whole: torch.Tensor) -> None:
        storage = weakref.ref(whole.untyped_storage())
        self._aliases.append(_Alias(value, storage, int(whole.storage_offset()), whole.stride()))

    def has_edits(self) -> bool:
        touched = self._touched() if self.publication.is_touched else ()
        return any(part.value.edits is not UNEDITED or part.value.is_overwritten() for part in touched)

    def divided_keys(self, share: Share) -> set[Any]:
        return {path[0] for path in self._parts.get(share, ())}

    def _touched(self) -> Iterator[_Part]:
        """The parts that the script has edited, or of which a whole copy is kept."""
        for parts in self._parts.values():
            yield from (
                p for p in parts.values() if p.value.whole is not None or p.value.edits is not UNEDITED
            )

    def _expire(self, value: ShardedValue) -> None:
        """The optimizer has replaced or deleted this tensor. If the script still holds it, a read raises."""
        if value.needs_peers:
            value.publication = Publication(self._comm, "an earlier step's state", keeps_copies=False)
        else:
            value.let_go()

    def _edited(self, part: _Part) -> torch.Tensor:
        [flat] = edited_shares([part.value], self._comm.rank)
        return flat.as_strided(part.own.shape, part.own.stride())

    def _own_part(self, share: Share, whole: torch.Tensor) -> torch.Tensor:
        assert share.split is not None
        if share.is_even and whole.shape != share.split.shape:
            return whole  # it is no concern of ours, unless the optimizer uses it
        own = share.part_of(whole.to_dense())
        return own.float() if share.has_master and own.is_floating_point() and own.itemsize < 4 else own

    def _split_of(self, share: Share, tensor: torch.Tensor) -> Split | None:
        """That of a tensor which the optimizer has made, or None for a counter that all ranks have alike."""
        if not share.is_even:
            return owned_by(share.rank, tensor.shape, dense_strides(tensor))
        if tensor.shape == share.shape:
            return share.split
        if tensor.numel() != 1:
            raise wrong_shape(share, tensor)
        return None


def _new_publication(comm: Communicator) -> Publication:
    return Publication(comm, "the optimizer's state", keeps_copies=False)


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.layout, tensor.shape, tensor.dtype, tensor.device


def name_of(share: Share, path: Path) -> str:
    return "/".join([share.name, *map(str, path)])


def wrong_shape(share: Share, tensor: torch.Tensor) -> UnsupportedError:
    return UnsupportedError(
        f"optimizer.shard cannot divide the state of {share.name!r}, which has a tensor of shape "
        f"{tuple(tensor.shape)}. It belongs to another model, or the optimizer does not work value by value."
    )
