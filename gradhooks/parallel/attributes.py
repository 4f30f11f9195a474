"""Descriptors for the wrapper's attributes."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

_Value = TypeVar("_Value")


class Shared:
    """One of DDP's attributes that the reducer reads. It lives in the wrapper's state."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: Any, owner: type) -> Any:
        return self if wrapper is None else getattr(wrapper._gradhooks, self._name)

    def __set__(self, wrapper: Any, value: object) -> None:
        setattr(wrapper._gradhooks, self._name, value)


class Yielding(Generic[_Value]):
    """A property that DDP lacks, under a name that models use too, such as `config`.

    It gives way to a value that is assigned to the wrapper, and in a subclass that forwards attributes, to
    the model's own.
    """

    def __init__(self, getter: Callable[[Any], _Value]) -> None:
        self._getter, self._name, self.__doc__ = getter, getter.__name__, getter.__doc__

    def __get__(self, wrapper: Any, owner: Any) -> _Value:
        if wrapper is None:
            return self  # type: ignore[return-value]
        forwards = owner.__getattr__ is not torch.nn.Module.__getattr__
        if "_gradhooks" not in vars(wrapper) or (forwards and hasattr(wrapper._gradhooks.module, self._name)):
            raise AttributeError(self._name)  # Python asks `__getattr__` next
        return self._getter(wrapper)
