"""The wrapper's forward, around the module's own. Dynamo sees none of it."""

from typing import Any

import torch

from gradhooks._torch import ddp
from gradhooks._torch.autograd import in_backward
from gradhooks._torch.capture import never_compiled
from gradhooks.errors import UnsupportedError
from gradhooks.observe.findings import same_data
from gradhooks.parallel.arguments import WRAPPED_TWICE, is_reduced_by
from gradhooks.parallel.ddp_surface import DDPSurface
from gradhooks.replica.forward import after_forward, before_evaluation, before_forward, forward_ended
from gradhooks.replica.group import refuse_compiled_autograd
from gradhooks.tracing import trace


@never_compiled
def enter(wrapper: DDPSurface, inputs: Any, kwargs: Any) -> tuple[Any, Any, Any, trace]:
    """With `leave` and `fail`, the parts of a `with` block."""
    outer = ddp.active_ddp()
    if outer is not None and not isinstance(outer, DDPSurface) and is_reduced_by(outer.module, wrapper):
        raise UnsupportedError(WRAPPED_TWICE)
    inputs, kwargs = wrapper._pre_forward(*inputs, **kwargs)
    span = trace("gradhooks.forward")
    span.__enter__()
    return inputs, kwargs, ddp.set_active_ddp(wrapper), span


def call(module: torch.nn.Module, inputs: Any, kwargs: Any) -> Any:
    """Under torch.compile(wrapper), this is the frame that Dynamo compiles."""
    return module(*inputs, **kwargs)


@never_compiled
def leave(wrapper: DDPSurface, outer: Any, span: trace, output: Any) -> Any:
    ddp.set_active_ddp(outer)
    span.__exit__()
    return wrapper._post_forward(output)


@never_compiled
def fail(outer: Any, span: trace, error: BaseException) -> None:
    ddp.set_active_ddp(outer)
    span.__exit__(type(error), error, error.__traceback__)


def before(wrapper: DDPSurface, inputs: Any, kwargs: Any) -> tuple[Any, Any]:
    state = wrapper._gradhooks
    state.module = wrapper.module  # which may have been replaced
    if wrapper.device_ids:
        device = torch.device(wrapper.device_type, wrapper.device_ids[0])
        inputs, kwargs = ddp.inputs_to_device(inputs, kwargs, device)
    if in_backward():  # a checkpoint is recomputing it
        return inputs, kwargs
    if state.local is not None and not (torch.is_grad_enabled() and state.module.training):
        state.local.await_weights()  # it may take a way that no training forward has shown to be guarded
    sync_buffers = state.forward_sync_buffers and wrapper.require_forward_param_sync
    if torch.is_grad_enabled():
        refuse_compiled_autograd()
        replica = state.local_replica()
        state.adopt_optimizers_in_backward()
        state.group_reducer.forward_began()
        join = state.group_reducer.join
        if join is not None:
            join.announce_forward()
        if same_data.collecting:
            same_data.note_inputs((inputs, kwargs))
        before_forward(replica, sync_buffers, state.require_backward_grad_sync, joining=join is not None)
    elif state.local is not None and sync_buffers:
        before_evaluation(state.local)
    if state.has_buffer_hook and wrapper._check_sync_bufs_pre_fwd():
        wrapper._sync_buffers()
    return inputs, kwargs


def after(wrapper: DDPSurface, output: Any) -> Any:
    state, training, recomputing = wrapper._gradhooks, torch.is_grad_enabled(), in_backward()
    if state.has_buffer_hook and not recomputing:
        if wrapper._check_sync_bufs_post_fwd():
            wrapper._sync_buffers()
        if not training:  # as in DDP, so that one rank may go on evaluating alone
            wrapper.require_forward_param_sync = False
    if not training:
        return output
    replica = state.local_replica()
    if recomputing:
        replica.refresh_for_backward()
    else:
        if wrapper.require_forward_param_sync != state.require_backward_grad_sync:
            wrapper.require_forward_param_sync = state.require_backward_grad_sync
        forward_ended(replica, state.require_backward_grad_sync)
    return after_forward(replica, output, state.module.training)
