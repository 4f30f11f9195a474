"""Gives each rank a GPU, and says what the ranks run on."""

import os
import platform
from collections.abc import Mapping

import torch

import gradhooks
from gradhooks.comm.startup import nccl_as_own_host

_SHARED = "gradhooks-selftest-"


def gpu_settings(environ: Mapping[str, str], gpus: int) -> dict[str, str]:
    """NCCL refuses two ranks on one GPU of one host, so ranks that must share one pose as separate hosts."""
    local_ranks = int(environ.get("LOCAL_WORLD_SIZE", "1"))
    if local_ranks <= gpus:
        return {}
    one_node = local_ranks == int(environ["WORLD_SIZE"])
    return {
        "LOCAL_RANK": str(int(environ["LOCAL_RANK"]) % gpus),
        **nccl_as_own_host(_SHARED + environ["RANK"]),
        **({"NCCL_SOCKET_IFNAME": "lo"} if one_node else {}),
    }


def shares_a_gpu() -> bool:
    return os.environ.get("NCCL_HOSTID", "").startswith(_SHARED)


def describe(device: torch.device) -> str:
    """This rank's versions and hardware."""
    parts = [
        f"gradhooks {gradhooks.__version__}",
        f"torch {torch.__version__}",
        f"Python {platform.python_version()}",
    ]
    if device.type != "cuda":
        return ", ".join([*parts, f"Gloo on {platform.machine()} CPU"])
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return ", ".join(
        [*parts, f"CUDA {torch.version.cuda}", f"NCCL {nccl}", torch.cuda.get_device_name(device)]
    )
