"""A local copy of the job's state, to which a rank can go back after it has lost a peer."""

import io
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gradhooks._torch.autograd import flatten
from gradhooks.comm.broadcast import chunks, is_resident, unpack
from gradhooks.data import BatchSampler
from gradhooks.elastic.state import State

SMALL_BYTES = 1 << 20
"""An object's state, or a module's buffer, up to this size is copied at every step."""

Restore = Callable[[], object]
_Place = tuple[nn.Module, str]  # of a parameter or a buffer


class Copier:
    """Copies the state, and returns the calls that put the copy back. It leaves out the samplers."""

    def __init__(self, state: State) -> None:
        self._models, self._optimizers = state.of_type(nn.Module), state.optimizers
        own = nn.Module | Optimizer | BatchSampler
        self._objects: list[Any] = [each for each in state.of_type(object) if not isinstance(each, own)]
        # A scaler changes only after the optimizer's step, and reading its state waits for the device.
        self._small: list[Any] = [e for e in self._objects if not isinstance(e, torch.amp.GradScaler)]
        self.find_buffers()

    def find_buffers(self) -> None:
        """Walking a model's modules takes too long to do at every step."""
        self._modules = list(dict.fromkeys(part for model in self._models for part in model.modules()))
        self._buffers = [
            (module, name)
            for module in self._modules
            for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)
        ]
        self._with_extra_state = [
            each for each in self._modules if type(each).get_extra_state is not nn.Module.get_extra_state
        ]

    def copy_small_state(self) -> list[Restore]:
        restores = [*map(_copy_settings, self._optimizers), _copy_small_buffers(self._buffers)]
        for each in self._small.copy():
            try:
                restores.append(_copy_state(each.state_dict(), each.load_state_dict, SMALL_BYTES))
            except _TooLarge:
                self._small = [other for other in self._small if other is not each]
        for module in self._with_extra_state.copy():
            try:
                restores.append(_copy_state(module.get_extra_state(), module.set_extra_state, SMALL_BYTES))
            except _TooLarge:
                self._with_extra_state.remove(module)
        return restores

    def copy_all_state(self) -> list[Restore]:
        """Large tensors are copied to the host's memory. No optimizer may step while this copy is in use."""
        self.find_buffers()
        weights = [(m, name) for m in self._modules for name, _ in m.named_parameters(recurse=False)]
        return [
            *map(_copy_to_host, [*weights, *self._buffers]),
            *map(_copy_settings, self._optimizers),
            *map(_keep_optimizer_state, self._optimizers),
            *(_copy_state(each.state_dict(), each.load_state_dict) for each in self._objects),
            *(_copy_state(each.get_extra_state(), each.set_extra_state) for each in self._with_extra_state),
        ]


def _copy_settings(optimizer: Optimizer) -> Restore:
    """The parameter groups hold the learning rate, which a schedule changes."""
    groups = [(group, dict(group)) for group in optimizer.param_groups]
    tensors = [(v, v.clone()) for _, group in groups for v in group.values() if isinstance(v, torch.Tensor)]

    @torch.no_grad()
    def restore() -> None:
        optimizer.param_groups[:] = [group for group, _ in groups]
        for group, settings in groups:
            group.clear()
            group.update(settings)
        for tensor, values in tensors:
            tensor.copy_(values)

    return restore


def _keep_optimizer_state(optimizer: Optimizer) -> Restore:
    """Only a step writes to these tensors. Loading or clearing the state just replaces them."""
    kept = {parameter: dict(state) for parameter, state in optimizer.state.items()}

    def restore() -> None:
        optimizer.state.clear()
        optimizer.state.update({parameter: dict(state) for parameter, state in kept.items()})

    return restore


@torch.no_grad()
def _copy_small_buffers(places: Sequence[_Place]) -> Restore:
    found: list[tuple[nn.Module, str, Any]] = [(*place, getattr(*place, None)) for place in places]
    found = [each for each in found if _is_dense(each[2]) and each[2].nbytes <= SMALL_BYTES]
    copies = [(chunk, flatten(chunk)) for chunk in chunks([buffer for *_, buffer in found], float("inf"))]

    @torch.no_grad()
    def restore() -> None:
        for module, name, buffer in found:
            if getattr(module, name, None) is not buffer:
                setattr(module, name, buffer)
        for chunk, values in copies:
            unpack(values, chunk)

    return restore


def _copy_to_host(place: _Place) -> Restore:
    tensor = getattr(*place)
    values = tensor.detach().to("cpu", copy=True) if _is_dense(tensor) else None

    @torch.no_grad()
    def restore() -> None:
        if getattr(*place, None) is not tensor:
            setattr(*place, tensor)
        # Writing to an unchanged weight would make its float32 master take the rounded value.
        if values is not None and not torch.equal(tensor.cpu(), values):
            tensor.copy_(values)

    return restore


def _is_dense(tensor: Any) -> bool:
    is_made = isinstance(tensor, torch.Tensor) and not nn.parameter.is_lazy(tensor)
    return is_made and tensor.layout == torch.strided and is_resident(tensor)


class _TooLarge(Exception):
    """An object's state exceeds the limit that it was to be copied under."""


def _copy_state(state: Any, load: Callable[[Any], object], limit: float = float("inf")) -> Restore:
    pickler = _Pickler(limit)
    pickler.dump(state)
    return partial(_load_copy, load, pickler.file.getvalue(), pickler.tensors)


def _load_copy(load: Callable[[Any], object], pickled: bytes, tensors: list[Any]) -> None:
    load(_Unpickler(pickled, tensors).load())


def _tensor_number(number: int) -> torch.Tensor:
    """The name under which a pickle refers to a tensor that `_Pickler` has set aside."""
    raise pickle.UnpicklingError(f"tensor {number} can be restored only by the snapshot that holds it")


class _Pickler(pickle.Pickler):
    """Sets tensors aside. A small one stays on its device, so that copying it does not make the host wait."""

    def __init__(self, limit: float) -> None:
        self.file, self._room = io.BytesIO(), limit
        super().__init__(self.file)
        self.tensors: list[tuple[torch.Tensor, torch.device]] = []

    def dump(self, state: Any) -> None:
        super().dump(state)
        self._take_room(self.file.tell())

    def reducer_override(self, value: Any) -> Any:
        if type(value) not in (torch.Tensor, nn.Parameter) or value.layout != torch.strided:
            return NotImplemented
        self._take_room(value.nbytes)
        copy = value.detach().to(value.device if value.nbytes <= SMALL_BYTES else "cpu", copy=True)
        self.tensors.append((copy, value.device))
        return _tensor_number, (len(self.tensors) - 1,)

    def _take_room(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise _TooLarge


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: list[tuple[torch.Tensor, torch.device]]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _tensor_number.__name__):
            return self._tensor
        return super().find_class(module, name)

    def _tensor(self, number: int) -> torch.Tensor:
        """Another copy, because the object may keep the tensor, and the snapshot may be restored again."""
        copy, device = self._tensors[number]
        return copy.to(device, copy=True)
