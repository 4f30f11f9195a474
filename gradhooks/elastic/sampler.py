"""Batches that stay the same, whichever ranks share them."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch.utils.data import Sampler

from gradhooks.errors import ConfigError

_SETTINGS = ("size", "global_batch_size", "seed", "shuffle", "drop_last")


class BatchSampler(Sampler[list[int]]):
    """A `DataLoader`'s `batch_sampler`. One pass over it runs through all `epochs`.

    Each optimizer step has one global batch, of which this rank gets its share, in `accumulation`
    micro-batches. A pass begins at `step`, which `elastic.run` moves on as the optimizer steps.
    """

    on_batch: ClassVar[Callable[["BatchSampler"], None] | None] = None
    """`elastic.run` sets this while it runs."""

    def __init__(
        self,
        size: int,
        global_batch_size: int,
        epochs: int = 1,
        seed: int = 0,
        *,
        accumulation: int = 1,
        shuffle: bool = True,
        drop_last: bool = False,
    ) -> None:
        counts = dict(
            size=size, global_batch_size=global_batch_size, epochs=epochs, accumulation=accumulation
        )
        for name, value in counts.items():
            if not isinstance(value, Integral) or value < 1:
                given = value if isinstance(value, int | float) else f"a {type(value).__name__}"
                raise ConfigError(f"BatchSampler: {name} must be a whole number, 1 or more, and is {given}")
        if drop_last and size < global_batch_size:
            raise ConfigError(f"BatchSampler: drop_last leaves no batch of {global_batch_size} in {size}")
        self.size, self.global_batch_size, self.epochs = int(size), int(global_batch_size), int(epochs)
        self.seed, self.accumulation = int(seed), int(accumulation)
        self.shuffle, self.drop_last = bool(shuffle), bool(drop_last)
        self.step = 0
        """How many global batches have been trained on."""
        self._ran_unfollowed = False

    @property
    def steps_per_epoch(self) -> int:
        whole, rest = divmod(self.size, self.global_batch_size)
        return whole + bool(rest and not self.drop_last)

    @property
    def total_steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def epoch(self) -> int:
        """That of the next step."""
        return self.step // self.steps_per_epoch

    def advance(self) -> None:
        """Count a global batch as done. Call it, on every rank, only where the loop skips the optimizer."""
        self.step += 1
        self._ran_unfollowed = False

    def __len__(self) -> int:
        """The micro-batches that are left."""
        return max(self.total_steps - self.step, 0) * self.accumulation

    def __iter__(self) -> Iterator[list[int]]:
        rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        parts = world * self.accumulation
        for batch in self._global_batches(self.step):
            # A DataLoader cannot collate an empty list. Repeating all samples alike keeps their mean.
            batch *= -(-parts // len(batch))
            for micro in range(self.accumulation):
                if BatchSampler.on_batch is None:
                    self._ran_unfollowed = True
                else:
                    BatchSampler.on_batch(self)
                yield batch[micro * world + rank :: parts]

    def state_dict(self) -> dict[str, Any]:
        if self._ran_unfollowed:
            message = f"this BatchSampler is still at step {self.step}, as it has run outside elastic.run"
            warnings.warn(message, stacklevel=2)
        return {"step": self.step} | {name: getattr(self, name) for name in _SETTINGS}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The number of ranks, `epochs` and `accumulation` may have changed since."""
        if missing := [name for name in ("step", *_SETTINGS) if name not in state]:
            raise ConfigError(f"this is not the state of a BatchSampler: it lacks {missing[0]}")
        for name in _SETTINGS:
            if state[name] != getattr(self, name):
                raise ConfigError(
                    f"this BatchSampler has {name}={getattr(self, name)}, and the state is of one with "
                    f"{state[name]}, so its position means other samples"
                )
        self.step, self._ran_unfollowed = int(state["step"]), False

    def _global_batches(self, step: int) -> Iterator[list[int]]:
        first_epoch, first = divmod(step, self.steps_per_epoch)
        for epoch in range(first_epoch, self.epochs):
            generator = torch.Generator().manual_seed((self.seed * 1_000_003 + epoch) % 2**63)
            order = (
                torch.randperm(self.size, generator=generator, device="cpu")
                if self.shuffle
                else torch.arange(self.size, device="cpu")
            )
            for number in range(first if epoch == first_epoch else 0, self.steps_per_epoch):
                yield order[number * self.global_batch_size :][: self.global_batch_size].tolist()
