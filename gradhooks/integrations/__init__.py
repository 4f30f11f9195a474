"""gradhooks under scripts and frameworks that were written for DDP. docs/frameworks.md shows each."""

from collections.abc import Mapping
from os import PathLike
from typing import Any, TypeAlias

from gradhooks.config import Config

ConfigSource: TypeAlias = Config | Mapping[str, Any] | str | PathLike[str] | None
