"""The modules' `training` flags, which a loss in the middle of an evaluation would leave switched off."""

from collections.abc import Sequence
from operator import attrgetter

import torch


class TrainingModes:
    """The modules go back to the modes that they had when the loop last asked the sampler for a batch.

    If a step has been completed since, a module gets the mode that it had in that step's backwards. If it had
    both, the loop sets modes itself, and it gets the one that it had when `elastic.run` was called.
    Like a schedule, this has a state that reaches ranks that join.
    """

    def __init__(self, models: Sequence[torch.nn.Module]) -> None:
        self._modules = [module for model in models for module in model.modules()]
        self._first = self._settled = self._now()
        self._seen: list[list[bool]] = []  # the different ones in this step

    def batch_wanted(self) -> None:
        self._settled = self._now()

    def backward_ended(self) -> None:
        if (modes := self._now()) not in self._seen:
            self._seen.append(modes)

    def step_ended(self) -> None:
        """A step ends with its first optimizer's, so the backwards of later ones count towards the next."""
        seen, self._seen = self._seen, []
        if len(seen) == 1:
            self._settled = seen[0]
        elif seen:
            columns = zip(self._first, *seen, strict=True)
            self._settled = [modes[0] if len(set(modes)) == 1 else first for first, *modes in columns]

    def restore(self) -> None:
        self._seen = []
        for module, is_training in zip(self._modules, self._settled, strict=True):
            module.training = is_training

    def state_dict(self) -> dict[str, list[bool]]:
        return {"modes": self._settled}

    def load_state_dict(self, state: dict[str, list[bool]]) -> None:
        self._settled = state["modes"]

    def _now(self) -> list[bool]:
        return list(map(attrgetter("training"), self._modules))
