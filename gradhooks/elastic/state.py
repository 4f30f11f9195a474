"""The objects that the user gives to `elastic.run`, and how one rank's reach the others."""

import io
import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from gradhooks._torch.capture import uncompiled
from gradhooks._torch.dtensor import is_dtensor
from gradhooks._torch.optim import forget_scaled_step
from gradhooks.comm.broadcast import broadcast, chunks
from gradhooks.comm.communicator import Communicator
from gradhooks.data import BatchSampler
from gradhooks.elastic.modes import TrainingModes
from gradhooks.errors import MismatchError, UnsupportedError
from gradhooks.parallel import DataParallel
from gradhooks.parallel.state import WrapperState

_Kind = TypeVar("_Kind")
_Form = tuple[torch.Size, tuple[int, ...], torch.dtype, bool]  # shape, strides, dtype, whether on a GPU
_TOPIC = "sharing the state of elastic.run"
_MODES = "the training modes"  # which is no keyword that a script could pass
_PICKLED_BYTES = 1024  # a CPU tensor up to this size travels inside the pickle
_STAGED_BYTES = 64 << 20
_FIXED_SIZE = "Give --nnodes one number, and resume from a checkpoint with --max-restarts."


class State:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        for name, each in objects.items():
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                raise UnsupportedError(
                    f"elastic.run: {name} is of type {type(each).__name__}, and needs both state_dict() and "
                    "load_state_dict() to reach a rank that joins"
                )
        self._objects = {
            name: uncompiled(each) if isinstance(each, torch.nn.Module) else each
            for name, each in sorted(objects.items())
        }
        self.optimizers = self.of_type(Optimizer)
        self.modes = TrainingModes(self.of_type(torch.nn.Module))
        if self.of_type(BatchSampler) and not self.optimizers:
            raise UnsupportedError("elastic.run needs the optimizer too, since the sampler follows its steps")

    def of_type(self, kind: type[_Kind]) -> list[_Kind]:
        found = {id(each): each for each in self._objects.values() if isinstance(each, kind)}
        return list(found.values())

    def check_can_move(self, wrappers: Sequence[WrapperState]) -> None:
        """Refuse whatever would be wrong after a change of ranks. `wrappers` are on the default group."""
        parts = [part for module in self.of_type(torch.nn.Module) for part in module.modules()]
        held = {id(p): p for part in parts for p in part.parameters(recurse=False)}
        stepped = [p for each in self.optimizers for group in each.param_groups for p in group["params"]]
        if not self.optimizers:
            raise UnsupportedError("elastic.run needs the optimizer, to tell which rank is furthest on")
        if (
            any(wrapper.config.optimizer.shard for wrapper in wrappers)
            or any(map(is_dtensor, held.values()))
            or any(hasattr(optimizer, "consolidate_state_dict") for optimizer in self.optimizers)
        ):
            raise UnsupportedError(
                "a sharded optimizer or model (optimizer.shard) cannot be elastic: a lost rank would take "
                f"its share with it. {_FIXED_SIZE}"
            )
        if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in self.optimizers):
            raise UnsupportedError(f"a lost rank could leave LBFGS in the middle of its step. {_FIXED_SIZE}")
        for part in parts:
            if isinstance(part, torch.nn.parallel.DistributedDataParallel) and not (
                isinstance(part, DataParallel) and part.process_group is dist.group.WORLD
            ):
                raise UnsupportedError(
                    "elastic.run needs gradhooks.DataParallel, on the default process group"
                )
            if isinstance(part, torch.nn.SyncBatchNorm) and part.process_group is not None:
                raise UnsupportedError(
                    "a SyncBatchNorm's process group would end with the first change of ranks. Give it none, "
                    "and it uses the default one."
                )
        for wrapper in wrappers:
            wrapper.check_can_move()
        if any(id(p) not in held for p in (*stepped, *(p for w in wrappers for p in w.module.parameters()))):
            raise UnsupportedError(
                "elastic.run was not given every model that is trained, so a rank that joins would not get "
                "its weights. Pass each one: elastic.run(train, model=model, ...)."
            )

    def drop_broken_step(self) -> None:
        for module in self.of_type(torch.nn.Module):  # which hold all that the optimizers step
            module.zero_grad(set_to_none=True)
        for scaler in self.of_type(torch.amp.GradScaler):
            forget_scaled_step(scaler)

    def share(self, comm: Communicator, source: int, behind: Sequence[int], device: torch.device) -> None:
        """Collective. Models and optimizers go to the ranks that are `behind`, and the rest to all.

        Nothing is loaded until all has come, so a failure leaves this rank with the state that it had.
        """
        kinds = [f"{name}: {type(each).__name__}" for name, each in self._objects.items()]
        everyone = comm.control.all_gather_object(_TOPIC, kinds)
        if any(theirs != kinds for theirs in everyone):
            raise MismatchError(f"elastic.run was given {comm.members.contrast(everyone)}")
        large = {
            n: each for n, each in self._objects.items() if isinstance(each, torch.nn.Module | Optimizer)
        }
        small = {name: each for name, each in self._objects.items() if name not in large}
        states = _send(comm, small | {_MODES: self.modes}, source, device, keeps_on=device)
        if behind:  # in the host's memory, since the device may have no room for a second copy
            keeps_on = torch.device("cpu") if comm.rank in behind else None
            states = _send(comm, large, source, device, keeps_on) | states
        if _MODES in states:
            self.modes.load_state_dict(states.pop(_MODES))
        self.modes.restore()
        for name in sorted(states, key=lambda name: not isinstance(self._objects[name], torch.nn.Module)):
            if isinstance(each := self._objects[name], Optimizer):
                each.state.clear()  # frees the device's memory for the new one
            each.load_state_dict(states[name])


def _send(
    comm: Communicator,
    objects: Mapping[str, Any],
    source: int,
    device: torch.device,
    keeps_on: torch.device | None,
) -> dict[str, Any]:
    """The source's state dicts, with their GPU tensors on `keeps_on`. Empty for a rank that keeps none."""
    if comm.world == 1:
        return {}
    packer = _Packer()
    if comm.rank == source:
        packer.dump({name: each.state_dict() for name, each in objects.items()})
    forms, skeleton = pickle.loads(_send_bytes(comm, packer.pickled(), source, device))
    outlines = [torch.empty_strided(*form[:2], dtype=form[2], device="meta") for form in forms]
    received: dict[int, torch.Tensor] = {}
    for numbers in _in_stages(outlines):
        if comm.rank == source:
            broadcast(comm, [_on(device, packer.tensors[number]) for number in numbers], source)
            continue
        stage = {n: torch.empty_like(outlines[n], device=device if forms[n][3] else "cpu") for n in numbers}
        broadcast(comm, stage.values(), source)
        if keeps_on is not None:
            received |= {n: tensor if tensor.is_cpu else tensor.to(keeps_on) for n, tensor in stage.items()}
    if comm.rank == source or keeps_on is None:
        return {}
    return _Unpacker(skeleton, received).load()


def _on(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_cpu else tensor.to(device)


def _send_bytes(comm: Communicator, data: bytes, source: int, device: torch.device) -> bytes:
    size = comm.control.all_reduce_object(_TOPIC, len(data) * (comm.rank == source), max)
    tensor = torch.frombuffer(bytearray(data if comm.rank == source else size), dtype=torch.uint8).to(device)
    broadcast(comm, [tensor], source)
    return tensor.cpu().numpy().tobytes()


def _in_stages(outlines: Sequence[torch.Tensor]) -> Iterable[list[int]]:
    numbers = {id(outline): number for number, outline in enumerate(outlines)}
    return ([numbers[id(outline)] for outline in chunk] for chunk in chunks(outlines, _STAGED_BYTES))


class _Packer(pickle.Pickler):
    """Leaves the tensors out of the pickle."""

    def __init__(self) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer)
        self.tensors: list[torch.Tensor] = []

    def persistent_id(self, value: Any) -> int | None:
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
            return None
        if value.is_quantized or value.nbytes <= (_PICKLED_BYTES if value.is_cpu else 0):
            return None
        self.tensors.append(value.detach())
        return len(self.tensors) - 1

    def pickled(self) -> bytes:
        """The strides go along: a fused optimizer needs its state laid out as the parameter is."""
        forms: list[_Form] = [
            (each.shape, torch.empty_like(each, device="meta").stride(), each.dtype, not each.is_cpu)
            for each in self.tensors
        ]
        return pickle.dumps((forms, self._buffer.getvalue()))


class _Unpacker(pickle.Unpickler):
    def __init__(self, skeleton: bytes, tensors: Mapping[int, torch.Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._tensors = tensors

    def persistent_load(self, number: int) -> torch.Tensor:
        return self._tensors[number]
