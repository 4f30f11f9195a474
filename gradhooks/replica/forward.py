"""What a replica does before and after its module's forward."""

import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from gradhooks._torch.autograd import current_node, queue_callback
from gradhooks._torch.capture import hidden_from_dynamo
from gradhooks._torch.ddp import map_tensors, plain_torch
from gradhooks.observe import loop
from gradhooks.reducer.backward_end import accumulates_below
from gradhooks.reducer.fast_paths import OwnHook
from gradhooks.reducer.weighting import WeightedTensor
from gradhooks.replica.capture import check_capturable
from gradhooks.replica.replica import Replica

_BYPASSED = (
    "They were updated {} times with no synchronised backward. Gradients from autograd.grad are not reduced: "
    "use backward(), or all-reduce them yourself."
)


def before_forward(replica: Replica, sync_buffers: bool, synchronised: bool, joining: bool) -> None:
    """Catch up with changes to the model, and take rank 0's buffers."""
    replica.comm.waits.raise_fault()
    loop.wrappers_passes += 1
    follows_a_forward, replica.sync_pending = replica.sync_pending, False
    replica.reclaim()
    with plain_torch():
        replica.refresh()
        buffers = replica.synced_buffers() if sync_buffers else []
        capturing = replica.comm.is_capturing()
        if replica.number is not None:
            replica.reducer.accumulators.before_forward(capturing)
        if capturing:
            check_capturable(replica, joining)
            replica.buffer_sync.broadcast(buffers)  # every rank captures the same step
            return
        if replica.number is not None:
            replica.log.forward_began()
        # Inside `join`, some ranks run no forward.
        if joining:
            _follow_root(replica, buffers)
            return
        if buffers or replica.is_stale:
            _sync_with_peers(replica, buffers, follows_a_forward)
            replica.buffer_sync.take_copy(buffers)  # which is still there only if the peers were elsewhere
        if not replica.is_stale:
            _watch_weights(replica, synchronised)


def before_evaluation(replica: Replica) -> None:
    """One rank may evaluate alone, so this makes no collective call."""
    if not replica.comm.is_capturing():
        with plain_torch():
            _follow_root(replica, replica.synced_buffers())


def after_forward(replica: Replica, output: Any, training: bool) -> Any:
    """Hook the output, so that a backward that reaches no parameter still meets its peers."""
    if replica.inventory is None or next(replica.inventory.trainable(), None) is None:
        return output
    tensors = list(_tensors_in(output))
    if not any(tensor.grad_fn for tensor in tensors) and (training or any(t.requires_grad for t in tensors)):
        output = map_tensors(_anchored, output)
        tensors = list(_tensors_in(output))
    roots = {tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None}
    replica.await_weights(roots)
    # A loss that was weighted inside the forward begins the pass itself, and must be the first to.
    for root in {each.grad_fn for each in tensors if each.grad_fn and not isinstance(each, WeightedTensor)}:
        root.register_prehook(OwnHook(_output_reached, weakref.ref(replica)))
    if not replica.is_stale:
        replica.reducer.look_for_checkpoints(roots)
        replica.reducer.fast_paths.after_forward(roots, observing=replica.reducer.planner.profiling)
    return output


def forward_ended(replica: Replica, synchronised: bool) -> None:
    replica.sync_pending = synchronised
    if replica.number is not None and not replica.comm.is_capturing():
        replica.log.timeline.forward_ended()


def _follow_root(replica: Replica, buffers: list[torch.Tensor]) -> None:
    if replica.number is not None:  # or else it is a copy that the peers do not know of
        replica.buffer_sync.follow_root(buffers, f"buffers/{replica.number}")


def _sync_with_peers(replica: Replica, buffers: list[torch.Tensor], follows_a_forward: bool) -> None:
    """Agree and broadcast, if the peers are at the same point."""

    is_at_once = not replica.is_stale and not follows_a_forward

    def together() -> None:
        if replica.is_stale:
            replica.agree()
        with plain_torch():
            if is_at_once:
                replica.buffer_sync.broadcast_at_once(buffers)
            else:
                replica.buffer_sync.broadcast(buffers, spare_saved=follows_a_forward or replica.sync_pending)

    terms = [replica.number, replica.is_stale, replica.buffer_sync.announce(buffers)]
    if replica.is_stale:
        replica.comm.control.start_optional_round(terms, together)
    else:
        with replica.log.timeline.waiting_in_forward():
            replica.comm.control.start_optional_round(terms, together)
    is_at_once = False  # the peers may complete the round after this forward has ended


def _watch_weights(replica: Replica, synchronised: bool) -> None:
    drift, reducer, every = replica.drift, replica.reducer, replica.checks_weights_every()
    if not every or not drift.was_updated(reducer.parameters):
        return
    if drift.needs_weights():
        replica.await_weights()
        drift.read_weights(reducer.weights, replica.log.timeline.clock)
    drift.lone_updates += synchronised
    if drift.lone_updates > every:
        drift.lone_updates = 0
        replica.await_weights()
        check = partial(drift.check_now, reducer.weights, replica.next_step, _BYPASSED.format(every))
        replica.comm.control.start_optional_round([replica.number, "checking weights"], check)


@hidden_from_dynamo
def _output_reached(reference: "weakref.ref[Replica]", grads: object) -> None:
    replica, node = reference(), current_node()
    if replica is not None and node is not None and accumulates_below(node) and not replica.begin():
        queue_callback(_local_backward_ended)


@hidden_from_dynamo
def _local_backward_ended() -> None:
    if current_node() is None:  # or else it was a checkpoint's, inside another
        loop.announce("before_forward")


def _anchored(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, with a history: this forward used no parameter, but a backward may be run on it.

    A sum saves no tensor, so any number of later backwards may pass through it.
    """
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.layout != torch.strided:
        return tensor
    return tensor + torch.full((), -0.0, dtype=tensor.dtype, device=tensor.device, requires_grad=True)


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
