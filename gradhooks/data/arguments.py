"""Check the samplers' arguments, and find the rank that they sample for."""

from numbers import Integral
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from gradhooks.errors import ConfigError


def rank_and_world() -> tuple[int, int]:
    """A sampler reads these at the start of each pass, because they change in an elastic job."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def whole_number(name: str, value: object, least: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        given = value if isinstance(value, int | float) else f"a {type(value).__name__}"
        raise ConfigError(f"{name} must be a whole number, {least} or more, and is {given}")
    return int(value)


def checked_lengths(lengths: Any, size: int) -> np.ndarray:
    """Returns a copy, so that a later edit on one rank cannot make the ranks divide a batch differently."""
    expected = "BatchSampler: lengths must be a list, an array or a tensor with one number for each sample"
    try:
        array = np.array(lengths.numpy(force=True) if isinstance(lengths, torch.Tensor) else lengths)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{expected}: {error}") from error
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise ConfigError(
            f"{expected}, and is a {type(lengths).__name__} with shape {array.shape} and dtype {array.dtype}"
        )
    if len(array) != size:
        raise ConfigError(f"BatchSampler: there are {len(array)} lengths for {size} samples")
    if len(bad := np.flatnonzero(~np.isfinite(array) | (array < 0))):
        raise ConfigError(
            f"BatchSampler: lengths must be finite and 0 or more, and lengths[{bad[0]}] is {array[bad[0]]}"
        )
    return array
