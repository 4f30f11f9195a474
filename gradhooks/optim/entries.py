"""One parameter's entry in `optimizer.state`: a dict whose items may be nested lists, tuples and dicts."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, repeat
from operator import is_, methodcaller
from typing import Any, NamedTuple, NoReturn

import torch

from gradhooks.errors import UnsupportedError
from gradhooks.optim.share import State
from gradhooks.sharded.split import Split, owned_by
from gradhooks.sharded.tensor import ShardedTensor

Path = tuple[Any, ...]
"""The keys and indices that lead from an entry to one of its leaves."""
_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple}


def map_leaves(function: Callable[[Path, Any], Any], item: Any, path: Path = ()) -> Any:
    kind = type(item)
    if kind is dict:
        return {key: map_leaves(function, each, (*path, key)) for key, each in item.items()}
    if kind is list or kind is tuple:
        return kind(map_leaves(function, each, (*path, index)) for index, each in enumerate(item))
    return function(path, item)


def leaf_at(entry: Any, path: Path) -> Any:
    """None if there is none."""
    for key in path:
        if isinstance(entry, dict):
            entry = entry.get(key)
        elif isinstance(entry, list | tuple) and isinstance(key, int) and key < len(entry):
            entry = entry[key]
        else:
            return None
    return entry


def is_plain_data(leaf: object) -> bool:
    """Whether it can travel in a control round, and so cannot hide a tensor."""
    return leaf is None or isinstance(leaf, int | float | str)


def has_same_items(one: State, other: State) -> bool:
    return len(one) == len(other) and all(map(is_, map(one.get, other), other.values()))


class Snapshot:
    """Tells at little cost whether the entries of some parameters still hold the very same objects."""

    def __init__(self, parameters: Sequence[torch.Tensor], state: dict[Any, State]) -> None:
        self._parameters = parameters
        self._items = self._items_in(state)
        self._is_flat = not any(type(item) in (list, tuple, dict) for item in self._items)

    def matches(self, state: dict[Any, State]) -> bool:
        items = self._items_in(state)
        return self._is_flat and len(items) == len(self._items) and all(map(is_, items, self._items))

    def _items_in(self, state: dict[Any, State]) -> list[Any]:
        """Each entry's length, and then all keys and all values."""
        entries = list(map(state.get, self._parameters, repeat({})))
        values = chain.from_iterable(map(methodcaller("values"), entries))
        return [*map(len, entries), *chain.from_iterable(entries), *values]


class WatchedState(State):
    """Notes which keys the optimizer uses."""

    def __init__(self, items: State) -> None:
        super().__init__(items)
        self.used: set[Any] = set()

    def __iter__(self) -> Iterator[Any]:
        self.used.update(self.keys())
        return super().__iter__()


def _using_one(name: str) -> Callable[..., Any]:
    def method(self: WatchedState, key: Any, *args: Any) -> Any:
        self.used.add(key)
        return getattr(dict, name)(self, key, *args)

    return method


def _using_all(name: str) -> Callable[..., Any]:
    def method(self: WatchedState, *args: Any, **kwargs: Any) -> Any:
        self.used.update(self.keys())
        return getattr(dict, name)(self, *args, **kwargs)

    return method


for _name in ("__getitem__", "__setitem__", "get", "pop", "setdefault"):
    setattr(WatchedState, _name, _using_one(_name))
for _name in ("items", "values", "copy", "update", "popitem"):
    setattr(WatchedState, _name, _using_all(_name))


class Unavailable:
    """Stands for an object of the optimizer's that may hold shares, and that cannot be sent to a peer."""

    def __init__(self, parameter_name: str, own: object) -> None:
        self.parameter_name, self.own = parameter_name, own

    def refuse(self, *_: object) -> NoReturn:
        raise UnsupportedError(
            f"the optimizer keeps an object in its state for {self.parameter_name!r}. With optimizer.shard, "
            "only tensors, numbers, strings, and lists and dicts of those can be read or saved."
        )

    __getattr__ = __reduce_ex__ = __bool__ = __eq__ = refuse
    __hash__ = object.__hash__


# Where one rank steps a whole tensor, it tells the others what the entry holds, and they make the same.


class Outline(NamedTuple):
    """A tensor that another rank owns."""

    split: Split
    dtype: torch.dtype
    device: torch.device
    is_new: bool  # the step has made it, and has not changed an earlier one in place

    def empty(self) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device=self.device)


def describe(item: Any, new: Collection[str]) -> list[Any]:
    """An item of an entry, as the script sees it, in a form that a control round can carry.

    `new` names the tensors that the step has made.
    """
    if type(item) is dict:
        return ["dict", [[key, describe(each, new)] for key, each in item.items()]]
    if type(item) in (list, tuple):
        return [type(item).__name__, [describe(each, new) for each in item]]
    if type(item) is ShardedTensor:
        dtype = str(item.dtype).removeprefix("torch.")
        return [
            "tensor",
            [list(item.shape), list(item.value.split.strides), dtype, item.is_cpu, item.value.name in new],
        ]
    return ["data", item] if is_plain_data(item) else ["object", None]


def from_description(description: list[Any], owner: int, device: torch.device) -> Any:
    """`device` is this rank's for the parameter."""
    kind, content = description
    if kind == "dict":
        return {key: from_description(each, owner, device) for key, each in content}
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](from_description(each, owner, device) for each in content)
    if kind == "tensor":
        shape, strides, dtype, is_cpu, is_new = content
        split = owned_by(owner, torch.Size(shape), tuple(strides))
        return Outline(split, getattr(torch, dtype), torch.device("cpu") if is_cpu else device, is_new)
    return content if kind == "data" else object()
