"""One number for each tensor that goes into a step, which is equal on ranks whose tensors are."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from gradhooks._torch import dtensor
from gradhooks._torch.autograd import foreach_norm
from gradhooks._torch.optim import borrowed_view
from gradhooks.buckets.layout import is_dense
from gradhooks.optim.share import values_of
from gradhooks.replica.step_check import Numbers
from gradhooks.sharded.edits import Edits
from gradhooks.sharded.tensor import plain, value_of

_Group = tuple[list[str], list[torch.Tensor]]  # of one dtype and device, with their names
# How many values of all weights together are read in a step before which no edit has been seen.
_SAMPLED_VALUES = {"cpu": 2 << 20, "cuda": 16 << 20}


def of_tensors(what: str, tensors: Mapping[str, Any]) -> Iterator[Numbers]:
    """Of a tensor that is still sharded, only the edits can differ, so its number is their factor."""
    factors: dict[str, torch.Tensor] = {}
    known: dict[tuple[Edits, torch.device], torch.Tensor] = {}
    wholes = {}
    for name, tensor in tensors.items():
        if (value := value_of(tensor)) is not None:
            if (key := (value.edits, value.device)) not in known:
                known[key] = torch.ones((), dtype=torch.float32, device=value.device).mul_(value.edits.factor)
            factors[name] = known[key]
        elif isinstance(tensor, torch.Tensor):
            whole = plain(dtensor.local(tensor)).detach()
            wholes[name] = whole.coalesce().values() if whole.is_sparse else whole
    for names, group in _by_kind(factors):
        yield Numbers(what, names, group[0].repeat(len(names)) if len(known) == 1 else torch.stack(group))
    yield from _norms(what, _by_kind(_readable(wholes)), signed=True)


class Weights:
    """To read all weights in every step would take too long, so a large tensor is judged by its beginning."""

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        """It is valid for as long as they have the same memory."""
        named = zip(parameters, map(values_of, parameters.values()), strict=True)
        self._wholes = {name: borrowed_view(each) for name, each in named if type(each) is torch.Tensor}
        samples = {}
        for name, whole in self._wholes.items():
            most = _SAMPLED_VALUES[whole.device.type] // len(parameters)
            samples[name] = (
                whole.as_strided((most,), (1,)) if whole.numel() > most and is_dense(whole) else whole
            )
        self._samples = list(_by_kind(_readable(samples)))

    def numbers(self, in_full: bool) -> Iterator[Numbers]:
        groups = _by_kind(_readable(self._wholes)) if in_full else self._samples
        return _norms("the weight {}", groups, signed=in_full)


def of_scalars(what: str, values: Mapping[str, Any]) -> Iterator[Numbers]:
    """Those that are numbers, or ordinary tensors with one value."""
    tensors = {name: v for name, v in values.items() if type(v) is torch.Tensor and v.numel() == 1}
    for names, group in _by_kind(tensors):
        yield Numbers(what, names, torch.stack([each.view(()) if each.dim() else each for each in group]))
    if numbers := {name: value for name, value in values.items() if isinstance(value, int | float)}:
        yield Numbers(
            what, list(numbers), torch.tensor(list(numbers.values()), dtype=torch.float64, device="cpu")
        )


def of_loaded(tensor: torch.Tensor) -> float:
    """This waits for the device. It adds in float64, since ranks may load onto different ones."""
    values = tensor.detach().to_dense()
    if not values.numel():
        return 0.0
    values = values if values.is_floating_point() or values.is_complex() else values.double()
    norm = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float64))
    return norm.item() + values[(0,) * values.dim()].real.item() / 2


def _norms(what: str, groups: Iterable[_Group], signed: bool) -> Iterator[Numbers]:
    """Each tensor's norm. If it is to be `signed`, half of its first value is added to that."""
    for names, group in groups:
        if not (group[0].is_floating_point() or group[0].is_complex()) or group[0].itemsize < 2:
            group = [tensor.float() for tensor in group]
        wide = torch.promote_types(group[0].dtype, torch.float32)
        numbers = torch.stack(list(foreach_norm(group, ord=2, dtype=wide)))
        if signed:
            numbers.add_(torch.stack([tensor.as_strided((), ()) for tensor in group]).real, alpha=0.5)
        yield Numbers(what, names, numbers)


def _readable(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: each for name, each in tensors.items() if type(each) is torch.Tensor and each.numel()}


def _by_kind(tensors: Mapping[str, torch.Tensor]) -> Iterator[_Group]:
    kinds: dict[object, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        kinds[tensor.dtype, tensor.device][name] = tensor
    return ((list(each), list(each.values())) for each in kinds.values())
