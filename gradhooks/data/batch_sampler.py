"""Global batches that stay the same, whichever ranks share them."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Sampler

from gradhooks.data import balance, loop_events
from gradhooks.data.arguments import checked_lengths, rank_and_world, whole_number
from gradhooks.data.passes import Pass
from gradhooks.errors import ConfigError

_SETTINGS = ("size", "global_batch_size", "seed", "shuffle", "drop_last")


class Supervisor(Protocol):
    """What `elastic.run` needs to hear from a sampler. It counts the optimizer's steps itself."""

    def batch_wanted(self, sampler: "BatchSampler") -> None:
        """The loop asks for a batch. There may be none left."""

    def epoch_began(self, sampler: "BatchSampler") -> None: ...

    def epoch_ending(self, sampler: "BatchSampler") -> None:
        """The body of `each_epoch` has ended on this rank. The epoch counts as done if this call returns."""

    def epoch_ended(self, sampler: "BatchSampler") -> None: ...


class BatchSampler(Sampler[list[int]]):
    """A `DataLoader`'s `batch_sampler`, with the same global batches on any number of ranks.

    Each optimizer step has one global batch, of which this rank gets its share, in `accumulation`
    micro-batches. With `lengths`, the shares have about the same cost and not the same size. A micro-batch
    costs the sum of its lengths, or with `padded` its number of samples times its longest length.

    A pass begins at `step`, which moves on as the optimizer steps. Inside `each_epoch` a pass ends with the
    epoch, and elsewhere it runs through all `epochs`.
    """

    supervisor: ClassVar[Supervisor | None] = None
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
        lengths: Sequence[float] | np.ndarray | torch.Tensor | None = None,
        padded: bool = False,
    ) -> None:
        self.size = whole_number("BatchSampler: size", size)
        self.global_batch_size = whole_number("BatchSampler: global_batch_size", global_batch_size)
        self.epochs = whole_number("BatchSampler: epochs", epochs)
        self.accumulation = whole_number("BatchSampler: accumulation", accumulation)
        if drop_last and size < global_batch_size:
            raise ConfigError(f"BatchSampler: drop_last leaves no batch of {global_batch_size} in {size}")
        if padded and lengths is None:
            raise ConfigError("BatchSampler: padded=True needs the samples' lengths too")
        self.seed, self.shuffle, self.drop_last = int(seed), bool(shuffle), bool(drop_last)
        self.padded = bool(padded)
        self._lengths = None if lengths is None else checked_lengths(lengths, self.size)
        self.step = 0
        """How many global batches have been trained on."""
        self._body: object | None = None  # a token of the `each_epoch` whose body is running
        self._body_steps = range(0)  # of the latest body that has begun and not ended, also in a checkpoint
        self._has_stepped_schedule = False  # that body has stepped its per-epoch schedule
        self._was_loaded = False  # since the body or the latest pass began
        self._pass: Pass | None = None
        self._restart: dict[int, int] = {}  # from the current step to an earlier one at which a pass begins
        self._is_loader_fetching = False

    # The position.

    @property
    def steps_per_epoch(self) -> int:
        whole, rest = divmod(self.size, self.global_batch_size)
        return whole + bool(rest and not self.drop_last)

    @property
    def total_steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def epoch(self) -> int:
        """The epoch of the next step. An epoch of `each_epoch` lasts until its body has ended."""
        return self.step // self.steps_per_epoch - self.is_at_end_of_epoch

    @property
    def is_at_end_of_epoch(self) -> bool:
        """Whether an epoch of `each_epoch` has no steps left, while its body has yet to end."""
        return self.step == self._body_steps.stop > 0

    @property
    def is_exhausted(self) -> bool:
        """Whether the loop has asked the latest pass for a batch after its last one."""
        return self._pass is not None and self._pass.is_exhausted

    def advance(self) -> None:
        """Count a global batch as done. Call it, on every rank, where the loop skips the optimizer."""
        self.step += self._pass.batches_used_by_advance() if self._pass and not self.supervisor else 1
        if self._body is not None:
            self.step = min(self.step, self._body_steps.stop)

    def state_dict(self) -> dict[str, Any]:
        """`step` is a float if the epoch that ends at this step has the rest of its body still to run.

        That fact has no key of its own, because `torch.distributed.checkpoint` refuses to load a checkpoint
        that lacks one of the keys.
        """
        latest = None if self.supervisor else self._pass
        if latest is not None and latest.is_unaccounted and self.step == latest.first:
            warnings.warn(
                f"this BatchSampler is still at step {self.step}, because no optimizer has stepped on its "
                "batches. If your loop updates the weights itself, call sampler.advance() after each update.",
                stacklevel=2,
            )
        is_unfinished = self.is_at_end_of_epoch and not self._has_stepped_schedule
        step = float(self.step) if is_unfinished else self.step
        return {"step": step} | {name: getattr(self, name) for name in _SETTINGS}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The number of ranks, `epochs`, `accumulation`, `lengths` and `padded` may have changed since."""
        if missing := [name for name in ("step", *_SETTINGS) if name not in state]:
            raise ConfigError(f"this is not the state of a BatchSampler: it lacks {missing[0]}")
        for name in _SETTINGS:
            if state[name] != getattr(self, name):
                raise ConfigError(
                    f"this BatchSampler has {name}={getattr(self, name)}, and the state is of one with "
                    f"{state[name]}, so its position means other samples"
                )
        self.step = int(state["step"])
        self._body_steps = range(self.step, self.step) if isinstance(state["step"], float) else range(0)
        self._pass, self._restart = None, {}
        self._was_loaded, self._has_stepped_schedule = True, False
        if self._body is not None:
            self._body_steps = self._rest_of_epoch()

    # Epochs and passes.

    def each_epoch(self) -> Iterator[int]:
        """Yield the number of each epoch that is not done. An epoch is done when the loop's body has ended.

        Inside the body, a pass over the sampler gives what is left of that epoch. That is nothing if the job
        was interrupted after the epoch's last step.
        """
        loop_events.listen(self)
        if self._has_stepped_schedule:  # an earlier loop was left with `break`, when its epoch was complete
            self._body_steps = range(0)
        if self._pass is not None and self._pass.was_read_before_training:
            self.step = self._next_first_step()
        token = object()
        try:
            while self.epoch < self.epochs:
                self._body, self._body_steps, self._pass = token, self._rest_of_epoch(), None
                self._has_stepped_schedule = self._was_loaded = False
                self._restart = {}
                if self.supervisor is not None:
                    self.supervisor.epoch_began(self)
                yield self.epoch
                if not self._was_loaded:  # or else the body has moved the position, and the loop follows it
                    self._end_epoch()
        finally:
            if self._body is token:
                self._body = None

    def __len__(self) -> int:
        """The micro-batches in the pass that is running or that this epoch has had, or else in the next."""
        first, latest = self._next_first_step(), self._pass
        if latest is not None and (latest.is_open or (latest.is_exhausted and self._body is not None)):
            first = latest.first
        return max(self._last_step() - first, 0) * self.accumulation

    def __iter__(self) -> Iterator[list[int]]:
        loop_events.listen(self)
        return self._micro_batches()

    def __getstate__(self) -> dict[str, Any]:
        """A copy is in no loop."""
        return vars(self) | {"_body": None, "_pass": None, "_is_loader_fetching": False}

    # What `loop_events` reports.

    @contextmanager
    def loader_fetching(self) -> Iterator[None]:
        if self.supervisor is not None:
            self.supervisor.batch_wanted(self)
        self._is_loader_fetching, has_ended = True, False
        try:
            yield
        except StopIteration:
            has_ended = True
            raise
        finally:
            self._is_loader_fetching = False
            if self._pass is not None:  # the loader knows better, since its workers reach the end early
                self._pass.is_exhausted = has_ended
                self._count(self._pass, self._pass.batches_used_by_request())

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        current = self._pass
        if current is not None and self.supervisor is None and self.step < current.handed_out:
            self._count(current, current.batches_used_by_step(optimizer))

    def schedule_stepped(self, schedule: LRScheduler) -> None:
        """A checkpoint that holds an epoch's step of the schedule must not resume in that epoch again."""
        if self._body is not None and self.is_at_end_of_epoch and self.is_exhausted:
            counts_batches = schedule.last_epoch >= self.step and self.steps_per_epoch > 1
            # A schedule's constructor makes a step too, which leaves `last_epoch` at 0.
            self._has_stepped_schedule |= schedule.last_epoch > 0 and not counts_batches

    def _count(self, current: Pass, batches: int) -> None:
        if batches and self.supervisor is None and self.step < current.handed_out:
            self.step += batches
            if current.was_read_before_training:  # as in an evaluation, which must get the same batches again
                self._restart = {self.step: current.first}
            elif self._body is None and self.step == self.total_steps:
                self._restart = {self.step: 0}  # a finished sampler can be used again, as torch's can

    def _end_epoch(self) -> None:
        if self.supervisor is not None:
            self.supervisor.epoch_ending(self)
        self.step, self._body_steps, self._pass = self._body_steps.stop, range(0), None
        if self.supervisor is not None:
            self.supervisor.epoch_ended(self)

    def _rest_of_epoch(self) -> range:
        return range(self.step, (self.epoch + 1) * self.steps_per_epoch)

    def _next_first_step(self) -> int:
        return self._restart.get(self.step, self.step)

    def _last_step(self) -> int:
        """The step at which a pass ends."""
        return self.total_steps if self._body is None else self._body_steps.stop

    def _batch_wanted(self) -> None:
        if self._is_loader_fetching:  # the loader's own call has been reported
            return
        if self._pass is not None:
            self._count(self._pass, self._pass.batches_used_by_request())
        if self.supervisor is not None:
            self.supervisor.batch_wanted(self)

    def _micro_batches(self) -> Iterator[list[int]]:
        rank, world = rank_and_world()
        self.step, self._restart, self._was_loaded = self._next_first_step(), {}, False
        outer = self._pass  # which is still open if the script looks at a batch in the middle of training
        current = self._pass = Pass(self.step, self.accumulation)
        try:
            for step, batch in self._global_batches(range(self.step, self._last_step())):
                for micro_batch in self._share(batch, step, rank, world):
                    if self._pass not in (current, None):  # an inner pass has run since the last batch
                        self._pass = current
                    self._batch_wanted()
                    current.handed_out = step + 1
                    yield micro_batch
        except GeneratorExit:
            current.is_abandoned = True
            if self._pass is current and outer is not None and outer.is_open:
                self._pass = outer
            raise
        self._batch_wanted()
        current.is_exhausted = True

    def _global_batches(self, steps: range) -> Iterator[tuple[int, list[int]]]:
        for step in steps:
            epoch, number = divmod(step, self.steps_per_epoch)
            if step == steps.start or number == 0:
                order = self._order(epoch)
            yield step, order[number * self.global_batch_size :][: self.global_batch_size].tolist()

    def _order(self, epoch: int) -> torch.Tensor:
        if not self.shuffle:
            return torch.arange(self.size, device="cpu")
        generator = torch.Generator().manual_seed((self.seed * 1_000_003 + epoch) % 2**63)
        return torch.randperm(self.size, generator=generator, device="cpu")

    def _share(self, batch: list[int], step: int, rank: int, world: int) -> list[list[int]]:
        # A DataLoader cannot collate an empty list. Repeating all samples alike keeps their mean.
        batch = batch * -(-world * self.accumulation // len(batch))
        if self._lengths is None:
            share = balance.by_count(len(batch), world, self.accumulation)[rank]
        else:
            division = balance.by_cost(self._lengths[batch].tolist(), world, self.accumulation, self.padded)
            share = division[(rank + step) % world]  # the ranks take turns at the longest sample
        return [[batch[position] for position in sorted(micro_batch)] for micro_batch in share]
