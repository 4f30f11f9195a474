"""What a replica does before and after its module's forward."""

import weakref
from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import Any

import torch

from gradhooks._torch.autograd import current_node
from gradhooks._torch.ddp import map_tensors, plain_torch
from gradhooks.backward_end import accumulates_below
from gradhooks.matrix_hook import OwnHook
from gradhooks.reducer.broadcast import broadcast, signature
from gradhooks.reducer.replica import Replica
from gradhooks.taps import tap


def before_forward(replica: Replica, sync_buffers: bool, may_call_peers: bool) -> None:
    """Catch up with changes to the model, and take rank 0's buffers, if the peers are at the same point."""
    replica.session.watchdog.raise_fault()
    with plain_torch():
        replica.look()
    if replica.timeline is not None:
        replica.timeline.forward_began()
    buffers = _buffers(replica) if sync_buffers and replica.session.world > 1 else []

    def together() -> None:
        if replica.stale:
            replica.agree()
        replica.stash.drop()
        with plain_torch():
            broadcast(replica.session, buffers)

    if may_call_peers and (replica.stale or buffers):
        began = perf_counter()
        replica.session.control.offer([replica.number, replica.stale, signature(buffers)], together)
        if replica.timeline is not None:
            replica.timeline.forward_began()
            replica.timeline.stamps.forward_wait += perf_counter() - began
    if buffers:
        use_stashed_buffers(replica)


def use_stashed_buffers(replica: Replica) -> None:
    with plain_torch():
        replica.stash.apply(_buffers(replica))


def after_forward(replica: Replica, output: Any, training: bool) -> Any:
    """Hook the output, so that a backward that reaches no parameter still meets its peers."""
    if replica.inventory is None or not replica.inventory.trainable:
        return output
    tensors = list(_tensors_in(output))
    if not any(tensor.grad_fn for tensor in tensors) and (training or any(t.requires_grad for t in tensors)):
        output = map_tensors(_anchored, output)
        tensors = list(_tensors_in(output))
    roots = {tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None}
    for root in roots:
        root.register_prehook(OwnHook(_output_reached, weakref.ref(replica)))
    gradients = replica.gradients
    if (gradients.matrices or gradients.tables) and not replica.stale:
        observing = replica.planner.age == 0 or replica.planner.profiling
        matrices = [matrix for matrix in gradients.matrices if observing or matrix.multiplied]
        tap(matrices, [table for table in gradients.tables if observing or table.bucket.split], roots)
    return output


def _buffers(replica: Replica) -> list[torch.Tensor]:
    return list(replica.inventory.buffers().values()) if replica.inventory else []


def _output_reached(reference: "weakref.ref[Replica]", grads: object) -> None:
    replica, node = reference(), current_node()
    if replica is not None and replica.clock is None and node is not None and accumulates_below(node):
        replica.begin()


def _anchored(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, with a history. This forward used no parameter, but a backward will be run on it."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.layout != torch.strided:
        return tensor
    return tensor * torch.ones((), dtype=tensor.dtype, device=tensor.device, requires_grad=True)


def _tensors_in(value: Any, depth: int = 6) -> Iterator[torch.Tensor]:
    """Tensors in containers, dataclasses and other plain objects."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and not isinstance(value, torch.nn.Module | type | str):
        if isinstance(value, Mapping):
            parts = list(value.values())
        elif isinstance(value, list | tuple | set):
            parts = list(value)
        else:
            parts = [*getattr(value, "__dict__", {}).values()]
            parts += [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
            depth = min(depth, 3)
        for part in parts:
            yield from _tensors_in(part, depth - 1)
