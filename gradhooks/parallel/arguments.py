"""Check and interpret the arguments that `DataParallel` shares with DDP."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradhooks.comm.startup import init
from gradhooks.config import Config
from gradhooks.errors import GradhooksError, UnsupportedError
from gradhooks.replica.inventory import own_parameters

WRAPPED_TWICE = (
    "this module is already wrapped in DataParallel or DistributedDataParallel, and wrapping it twice would "
    "reduce its gradients twice. If a framework wraps it for you, pass it the plain module."
)


def device_indices(
    devices: Sequence[torch.device], device_ids: Sequence[Any] | None, output_device: Any
) -> tuple[list[int] | None, int | None]:
    """`device_ids` and `output_device` as numbers, for a module whose parameters are on `devices`."""
    if not device_ids:
        return None, None
    if len(device_ids) > 1 or len(devices) > 1 or devices[0].type == "cpu":
        raise ValueError(f"device_ids is for a module on one GPU, and is {device_ids} for one on {devices}")
    return [_index(device_ids[0])], _index(device_ids[0] if output_device is None else output_device)


def _index(device: int | torch.device | str) -> int:
    index = device if isinstance(device, int) else torch.device(device).index
    return torch.cuda.current_device() if index is None else index


def choose_group(group: dist.ProcessGroup | None, device_mesh: Any) -> dist.ProcessGroup:
    if device_mesh is not None:
        # These are worded as in DDP, for programs that match on them.
        if group is not None:
            raise UnsupportedError("Cannot specify both process_group and device_mesh arguments.")
        if device_mesh.ndim != 1:
            raise UnsupportedError("Only 1D device mesh is supported, so pass the slice that holds replicas.")
        group = device_mesh.get_group(mesh_dim=0)
    if group is None:
        if not dist.is_initialized():
            init()
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise GradhooksError(f"rank {dist.get_rank()} is not a member of the process_group that it passed")
    return group


def is_reduced_by(module: torch.nn.Module, inner: torch.nn.Module) -> bool:
    """Whether a wrapper around `module` would reduce parameters of `inner`, which is a wrapper itself."""
    if inner not in module.modules():
        return False
    outer = set(map(id, own_parameters(module).values()))
    return any(
        id(p) in outer and p.requires_grad for p in own_parameters(inner.get_submodule("module")).values()
    )


def check_module(module: torch.nn.Module, mixed_precision: object, config: Config) -> None:
    wrappers = (part for part in module.modules() if isinstance(part, DistributedDataParallel))
    if any(is_reduced_by(module, inner) for inner in wrappers):
        raise UnsupportedError(WRAPPED_TWICE)
    parameters = own_parameters(module).values()
    own = set(map(id, parameters))
    for part in module.modules():
        if hasattr(part, "reshard") and hasattr(part, "unshard") and own & set(map(id, part.parameters())):
            raise UnsupportedError(
                "fully_shard reduces its own gradients, so its modules cannot be wrapped. To replicate them, "
                "give it a mesh of two dimensions."
            )
    if not any(parameter.requires_grad for parameter in parameters):
        raise GradhooksError(
            "DataParallel is not needed for a module with no parameter that requires a gradient"
        )
    if mixed_precision is not None:
        raise UnsupportedError("DDP's experimental mixed_precision is not supported. Use torch.autocast.")
    if config.overlap and any(isinstance(part, torch.nn.SyncBatchNorm) for part in module.modules()):
        warnings.warn(
            "SyncBatchNorm runs collectives during backward, beside gradhooks' own. NCCL needs all ranks to "
            "start them in one order. If ranks take different paths through the model, set overlap = false.",
            stacklevel=5,
        )
