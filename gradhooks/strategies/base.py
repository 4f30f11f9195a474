"""What a strategy is given and what it returns. Strategies are pure, and import no torch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from gradhooks.config.schema import StrategyConfig
from gradhooks.strategies.cost import Link


@dataclass(frozen=True)
class ParameterInfo:
    """One trainable parameter, as a strategy sees it."""

    name: str
    nbytes: int
    dtype: str = "float32"
    device: str = "cpu"
    ready_ms: float | None = None
    """When its gradient is ready after backward begins, once that has been measured."""
    split: str | None = None
    """Set for an embedding that travels in parts, which gets a bucket of its own. See `BucketPlan.split`."""
    compact: str | None = None
    """Set by `auto` for a gradient that makes its first hop in 16 bits. See `BucketPlan.compact`."""


class Strategy(ABC):
    """Decides which gradients travel together. Subclass it to write a plugin."""

    def __init__(self, config: StrategyConfig) -> None:
        self.config = config

    @abstractmethod
    def buckets(self, parameters: Sequence[ParameterInfo], link: Link | None) -> Sequence[Sequence[str]]:
        """Return the names in each bucket, in launch order, with every parameter once.

        `parameters` come in the order their gradients are expected. `link` is None until measured.
        A bucket that mixes dtypes or devices is divided afterwards.
        """
