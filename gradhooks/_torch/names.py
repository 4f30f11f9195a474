"""What happens when this torch lacks a private name. Names are looked up once, so a call costs no more."""

from collections.abc import Callable
from functools import wraps
from pkgutil import resolve_name
from typing import Any, TypeVar, cast

import torch

from gradhooks.errors import UnsupportedError

F = TypeVar("F", bound=Callable[..., Any])

missing: set[str] = set()
"""The names that were asked for and that this torch lacks."""


def find(name: str, default: Any = None) -> Any:
    """What a name such as "torch:Tensor._version" stands for, or `default` if this torch lacks it."""
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        return default


def lacking(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"gradhooks needs {name.replace(':', '.')}, which torch {torch.__version__} does not have. "
        "Upgrade gradhooks, or install a torch from 2.11 to 2.16."
    )


def needs(*names: str, otherwise: Callable[..., Any] | None = None) -> Callable[[F], F]:
    """Marks a function that uses these private names.

    If one is missing, `otherwise` takes the function's place: a slower way, or the answer that makes a fast
    path fall back. With no `otherwise`, a call raises `UnsupportedError`.
    """
    absent = [name for name in names if find(name, missing) is missing]
    missing.update(absent)

    def decorate(function: F) -> F:
        @wraps(function)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            if otherwise is None:
                raise lacking(absent[0])
            return otherwise(*args, **kwargs)

        return cast(F, replacement) if absent else function

    return decorate


def private(name: str, otherwise: Callable[..., Any] | None = None) -> Any:
    """A private function of torch itself, or what `needs` puts in its place."""
    return needs(name, otherwise=otherwise)(find(name))
