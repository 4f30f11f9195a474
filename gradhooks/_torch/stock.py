"""The places at which autograd, stock DDP and FSDP2 can be timed, and what DDP knows of its buckets."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel.distributed import DistributedDataParallel

from gradhooks._torch.names import needs
from gradhooks._torch.patches import Decorator, Patch

_FSDP2 = "torch.distributed.fsdp._fully_shard"


@needs("torch.autograd:_engine_run_backward")
def decorate_backward(changes: Patch, decorator: Decorator) -> None:
    """`backward` and `grad` both call this function, and only `backward` sets its `accumulate_grad`."""
    changes.wrap(torch.autograd, "_engine_run_backward", decorator)


@needs("torch.nn.parallel.distributed:DistributedDataParallel._distributed_broadcast_coalesced")
def decorate_ddp(changes: Patch, forward_ended: Decorator, broadcast: Decorator) -> None:
    """The second is the broadcast of buffers, in which a forward waits for the peers."""
    changes.wrap(DistributedDataParallel, "_post_forward", forward_ended)
    changes.wrap(DistributedDataParallel, "_distributed_broadcast_coalesced", broadcast)


def decorate_fsdp2(changes: Patch, gather: Decorator, wait: Decorator, reduce: Decorator) -> bool:
    """Returns False if the script has not imported FSDP2, which takes too long to import for nothing."""
    module = sys.modules.get(f"{_FSDP2}._fsdp_param_group")
    if not hasattr(module, "FSDPParamGroup"):
        return False
    for name, decorator in {"unshard": gather, "wait_for_unshard": wait, "post_backward": reduce}.items():
        changes.wrap(module.FSDPParamGroup, name, decorator)  # type: ignore[union-attr]
    return True


def is_fully_sharded(model: torch.nn.Module | None) -> bool:
    kind = sys.modules[f"{_FSDP2}._fully_shard"].FSDPModule
    return model is not None and any(isinstance(each, kind) for each in model.modules())


def data_parallel_ranks(ddp: DistributedDataParallel | None, model: Any) -> list[int]:
    """The ranks that should each have a batch of their own, this one among them. Empty if that is unknown."""
    if ddp is not None:
        return dist.get_process_group_ranks(ddp.process_group)
    if model is None:
        return []
    if f"{_FSDP2}._fully_shard" in sys.modules and is_fully_sharded(model):
        states = (each._get_fsdp_state() for each in model.modules() if hasattr(each, "_get_fsdp_state"))
        groups = (group for each in states for group in _parameter_groups(each))
        return next((group.mesh_info.mesh.mesh.flatten().tolist() for group in groups), [])
    # A hand-written loop may be parallel in any way. It is taken to be data-parallel only in the plain case.
    has_other_groups = dist.get_pg_count() > 1
    is_divided = any(type(each) is not torch.nn.Parameter for each in model.parameters())
    return [] if has_other_groups or is_divided else list(range(dist.get_world_size()))


def _parameter_groups(state: Any) -> list[Any]:
    """Earlier releases of torch have one group at most."""
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group] if groups is None else groups))


def has_gather_pending(group: Any) -> bool:
    return getattr(group, "_all_gather_result", True) is not None


def reduces_plainly(ddp: DistributedDataParallel) -> bool:
    """Whether this DDP all-reduces all its gradients as they are, among all ranks, during backward."""
    is_special = any(getattr(ddp, name, None) for name in ("_comm_hooks", "_delay_all_reduce_params"))
    return not is_special and ddp.process_group.size() == dist.get_world_size()


def reduced_parameters(ddp: DistributedDataParallel) -> dict[str, torch.Tensor]:
    ignored = ddp.parameters_to_ignore
    named = ((name, p) for name, p in ddp.module.named_parameters() if name not in ignored)
    return {name.replace("_orig_mod.", ""): p for name, p in named if p.requires_grad and p.numel()}


@needs(
    "torch.distributed:_compute_bucket_assignment_by_size", "torch.distributed:_DEFAULT_FIRST_BUCKET_BYTES"
)
def ddps_buckets(ddp: DistributedDataParallel, by_readiness: Sequence[str]) -> list[list[str]]:
    """The parameters' names in each bucket, in the order of launch.

    DDP sorts its buckets by readiness after the first step, unless it has to search for unused parameters.
    """
    parameters, is_sorted = reduced_parameters(ddp), ddp.static_graph or not ddp.find_unused_parameters
    names = list(by_readiness if is_sorted else parameters)
    first = [dist._DEFAULT_FIRST_BUCKET_BYTES] if getattr(ddp, "bucket_bytes_cap_default", True) else []
    tensors, limits = [parameters[name] for name in names], [*first, ddp.bucket_bytes_cap]
    buckets, _ = dist._compute_bucket_assignment_by_size(tensors, limits)
    return [[names[index] for index in bucket] for bucket in (buckets if is_sorted else buckets[::-1])]
