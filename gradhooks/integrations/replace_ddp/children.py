"""Replaces DDP in this process and in all that `multiprocessing` starts from it, as `mp.spawn` does."""

import multiprocessing
from multiprocessing import spawn
from typing import Any

import torch.nn.parallel

from gradhooks.integrations.replace_ddp import replace_ddp
from gradhooks.parallel import DataParallel


class Inherited:
    """A child unpickles one of these before it imports the script, and so gets the replacement too."""

    def __init__(self, used: Any = None) -> None:
        self._used = multiprocessing.RawValue("b", False) if used is None else used
        replace_ddp(announce=True, on_wrapper=lambda: setattr(self._used, "value", True))
        # For the scripts that ask `type(model) is DistributedDataParallel`.
        torch.nn.parallel.DistributedDataParallel = DataParallel  # type: ignore[misc]
        usual = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: {**usual(name), "gradhooks": self}

    def __reduce__(self) -> tuple[Any, ...]:
        return Inherited, (self._used,)

    @property
    def used(self) -> bool:
        """Whether any of the processes has built a wrapper."""
        return bool(self._used.value)
