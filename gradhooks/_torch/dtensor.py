"""A DTensor's local shard. Importing DTensor takes a second, so nothing here does until a model has one."""

import sys
from typing import Any

import torch


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Any:
    """The very tensor that a DTensor holds, where `to_local` may give a view. Anything else is as it was."""
    return tensor._local_tensor if type(tensor) is not torch.nn.Parameter and is_dtensor(tensor) else tensor


def distributed_like(parameter: Any, shard: torch.Tensor) -> torch.Tensor:
    """A DTensor that is placed as `parameter` is, and holds this very tensor."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    spec = parameter._spec
    if shard.dtype != parameter.dtype:
        spec = DTensorSpec(spec.mesh, spec.placements, TensorMeta(spec.shape, spec.stride, shard.dtype))
    return DTensor(shard, spec, requires_grad=False)


def placed_like(parameter: Any, grad: Any) -> torch.Tensor:
    """A gradient may come in another placement, such as a partial sum, or with its collective under way."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    if grad.placements != parameter.placements:
        grad = grad.redistribute(placements=parameter.placements)
    if isinstance(grad._local_tensor, AsyncCollectiveTensor):
        return distributed_like(parameter, grad._local_tensor.wait())
    return grad


def was_localised(parameter: torch.Tensor) -> bool:
    """Whether torch's `_pre_dp_module_transform` has put this plain parameter in a DTensor's place."""
    return "_st_info" in vars(parameter)
