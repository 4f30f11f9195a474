"""Before a sharded step: make sure that all ranks are about to take the same one.

Each rank steps its share for all, so a difference between ranks would never show in the weights. What the
host knows, such as the hyperparameters and which gradients there are, is compared at once. What lies on a
device goes to the `StepCheck`, as one number for each tensor.
"""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, NamedTuple

import torch

from gradhooks.comm.communicator import Communicator
from gradhooks.errors import MismatchError
from gradhooks.optim import fingerprints
from gradhooks.optim.entries import is_plain_data
from gradhooks.reducer.reports import field_by_field, union
from gradhooks.replica.drift import WAY_OUT
from gradhooks.replica.replica import Replica
from gradhooks.replica.step_check import merge_digests, step_check_of
from gradhooks.sharded.edits import CLAMPS, Edits
from gradhooks.sharded.tensor import ShardedTensor, value_of

TOPIC = "the optimizer's step"
_GRADIENT, _STATE = "the gradient of {}", "the optimizer's state {}"
_WHY = "With optimizer.shard each rank steps its share for all"
_SAME_EDITS = f"{_WHY}, so all must make the same changes to gradients, weights and the optimizer. {WAY_OUT}"
_UNSYNCHRONISED = f"{_WHY}, so step only after a synchronised backward."


class _Proposal(NamedTuple):
    """What a rank says in the step's control round. A list that merges by union holds different digests."""

    facts: Annotated[list[int], union]
    forms: Annotated[list[int], union]
    has_edited_weights: Annotated[bool, max]
    doubts_gradients: Annotated[bool, max]
    checked: Annotated[list[int], merge_digests]


merge_proposals = field_by_field(_Proposal)


def digest(value: object) -> int:
    return zlib.crc32(repr(value).encode())


class StepInputs:
    """All that goes into one step on this rank."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        parameters: Mapping[str, torch.Tensor],
        weights: fingerprints.Weights,
        changed_state: dict[str, Any],
        origin: Mapping[str, str],
        replicas: Collection[Replica],
    ) -> None:
        """`changed_state` has what the script has edited or replaced, and None for what it has deleted."""
        self.optimizer, self.parameters = optimizer, parameters
        self.weights, self.replicas = weights, replicas
        grads = {name: grad for name, p in parameters.items() if (grad := p.grad) is not None}
        self.tensors: dict[str, dict[str, Any]] = {_GRADIENT: grads, _STATE: changed_state}
        self.settings = dict(sorted(_hyperparameters(optimizer), key=lambda pair: pair[0]))
        rates = (_in_words(group.get("lr")) for group in optimizer.param_groups)
        self.facts = {
            "the optimizer is": type(optimizer).__name__,
            **origin,
            "the gradients are": f"{len(grads)} tensors (set {digest(list(grads)):08x})",
            "the learning rates are": ", ".join(rates),
            **{f"the optimizer's {name} is": _in_words(value) for name, value in self.settings.items()},
        }

    def forms(self) -> dict[str, dict[str, str]]:
        """How this rank holds each tensor. The ranks' numbers can be compared only where that is the same."""
        known: dict[Edits, str] = {}

        def form(tensor: Any) -> str:
            if (value := value_of(tensor)) is None:
                return "whole" if isinstance(tensor, torch.Tensor) else _in_words(tensor)
            if value.edits not in known:
                words = (
                    f"{name} {operand}" if name in CLAMPS else "scale" for name, operand in value.edits.steps
                )
                steps = [word for word, _ in groupby(words)]
                known[value.edits] = f"sharded, after {steps}" if value.edits.clamps else "sharded"
            return known[value.edits]

        return {
            what: {name: form(t) for name, t in tensors.items()} for what, tensors in self.tensors.items()
        }


class StepAgreement:
    def __init__(self, comm: Communicator) -> None:
        self._comm, self._check = comm, step_check_of(comm)
        self.loaded: dict[str, float] = {}  # a number for each tensor of state that is newly loaded

    def propose(self, inputs: StepInputs, has_edited_weights: bool, doubts_gradients: bool) -> Sequence[Any]:
        """Local. Returns this rank's part of the control round. A captured step compares no values."""
        facts = [digest(inputs.facts)]
        if self._comm.is_capturing():
            return _Proposal(facts, [], False, False, [])
        forms = []
        if self._is_checked(inputs):
            self._take_numbers(inputs, has_edited_weights, _SAME_EDITS)
            forms = [digest([inputs.forms(), has_edited_weights])]
        return _Proposal(facts, forms, has_edited_weights, doubts_gradients, self._check.digests())

    def conclude(
        self, inputs: StepInputs, merged: Sequence[Any], state: Callable[[], dict[str, Any]]
    ) -> None:
        """Collective, with the merge of all proposals. `state` gives all its divided tensors by name."""
        all_said = _Proposal(*merged)
        is_unusual = len(all_said.facts) > 1 or len(all_said.forms) > 1 or all_said.doubts_gradients
        if is_unusual and self._is_checked(inputs):
            self._check.drop_latest()
        if len(all_said.facts) > 1:
            self._name_difference(inputs.facts)
        self._check.review(all_said.checked)
        if is_unusual:
            self._hold_alike(inputs, state())
            advice = _UNSYNCHRONISED if all_said.doubts_gradients else _SAME_EDITS
            self._take_numbers(inputs, all_said.has_edited_weights, advice)
            self._check.compare_all()
        self.loaded = {}

    def _is_checked(self, inputs: StepInputs) -> bool:
        is_wanted = any(replica.config.watchdog.check_weights_every for replica in inputs.replicas)
        return is_wanted and not self._comm.is_capturing()

    def _take_numbers(self, inputs: StepInputs, has_edited_weights: bool, advice: str) -> None:
        numbers = list(fingerprints.of_tensors(_GRADIENT, inputs.tensors[_GRADIENT]))
        if self._is_checked(inputs):
            state, settings = inputs.optimizer.state, inputs.settings
            counts = {name: state.get(p, {}).get("step") for name, p in inputs.parameters.items()}
            numbers = [
                *inputs.weights.numbers(in_full=has_edited_weights),
                *fingerprints.of_scalars(
                    "the optimizer's {}", {n: v for n, v in settings.items() if torch.is_tensor(v)}
                ),
                *fingerprints.of_scalars("the optimizer's count of steps for {}", counts),
                *fingerprints.of_scalars("the loaded state {}", self.loaded),
                *fingerprints.of_tensors(_STATE, inputs.tensors[_STATE]),
                *numbers,
            ]
        clocks = {d: each.stream.clock for r in inputs.replicas for d, each in r.reducer.channels.items()}
        self._check.add(max(r.latest_step for r in inputs.replicas), numbers, clocks, advice)

    def _hold_alike(self, inputs: StepInputs, state: Mapping[str, Any]) -> None:
        """Fetch each tensor that the ranks hold differently, as when only one of them has written it."""
        everyone = self._comm.control.all_gather_object(TOPIC, inputs.forms())
        for what, tensors in inputs.tensors.items():
            for name in sorted({name for theirs in everyone for name in theirs[what]}):
                tensor = tensors[name] = tensors.pop(name) if name in tensors else state.get(name)
                if len({theirs[what].get(name) for theirs in everyone}) > 1 and type(tensor) is ShardedTensor:
                    tensor.value.let_go()

    def _name_difference(self, facts: Mapping[str, str]) -> None:
        everyone = self._comm.control.all_gather_object(TOPIC, facts)
        keys = (key for theirs in everyone for key in theirs)
        subject = next(key for key in keys if len({theirs.get(key) for theirs in everyone}) > 1)
        contrast = self._comm.members.contrast([theirs.get(subject, "unset") for theirs in everyone])
        raise MismatchError(
            f"with optimizer.shard all ranks must take the same step, and {subject} {contrast}"
        )


def _hyperparameters(optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, Any]]:
    """Each one's name and value. A script may keep notes of its own in a group, which do not count."""
    for number, group in enumerate(optimizer.param_groups):
        for key in optimizer.defaults or group.keys() - {"params", "param_names"}:
            name = f"{key} of group {number}" if len(optimizer.param_groups) > 1 else key
            if isinstance(values := group.get(key), list | tuple):
                yield from ((f"{name}[{index}]", value) for index, value in enumerate(values))
            else:
                yield name, values


def _in_words(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return repr(value) if is_plain_data(value) else f"a {type(value).__name__}"
