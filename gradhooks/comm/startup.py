"""Start torch.distributed from a launcher's variables."""

import os

import torch
import torch.distributed as dist

from gradhooks._torch.nccl import group_arguments
from gradhooks.comm import attempt, launchers
from gradhooks.errors import GradhooksError
from gradhooks.telemetry.events import report


def init(backend: str | None = None) -> torch.device:
    """Join the job that torchrun, `gradhooks run`, srun or mpirun started, and return this rank's device.

    The backend is NCCL with CUDA and Gloo without. With no launcher, the job is this one process. A process
    group that is already running is kept.
    """
    if dist.is_initialized():
        backend = (
            dist.get_backend_config()
        )  # a group that was started with no backend has one for each device
    job = None if dist.is_initialized() else launchers.set_torchruns_variables()
    backend = backend or _default_backend()
    device = _claim_gpu() if "nccl" in backend.lower() and torch.cuda.is_available() else torch.device("cpu")
    if not dist.is_initialized():
        store, rank, world = _rendezvous(job)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world, **group_arguments(backend, device)
        )
    return device


def nccl_as_own_host(name: str) -> dict[str, str]:
    """Variables that make NCCL treat this rank as a separate host, which it reaches only by sockets."""
    off = dict.fromkeys(("NCCL_IB_DISABLE", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"), "1")
    return {"NCCL_HOSTID": name, "NCCL_NET": "Socket", **off}


def _default_backend() -> str:
    if torch.cuda.is_available():
        return "nccl"
    if assigned := launchers.assigned_gpus():
        build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        raise GradhooksError(
            f"this rank was given GPUs ({assigned}), and torch {torch.__version__}, which is built {build}, "
            "cannot use them. Install a build that fits this host's driver. To train on CPU, set "
            "CUDA_VISIBLE_DEVICES to nothing, or call gradhooks.init('gloo')."
        )
    return "gloo"


def _claim_gpu() -> torch.device:
    index, count = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())), torch.cuda.device_count()
    if count == 1:  # a scheduler may show each rank only its own GPU
        if index == 0 and launchers.hides_neighbours_gpus():
            report(
                "warning",
                "srun --gpus-per-task shows each rank only its own GPU. NCCL then cannot reach the other "
                'GPUs of the node, and may run slowly or fail with "Cuda failure 101". Use --gpus-per-node.',
            )
        index = 0
    if index >= count:
        raise GradhooksError(
            f"local rank {index} has no GPU: this host shows {count}. Start fewer ranks on it."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _rendezvous(job: str | None) -> tuple[dist.Store, int, int]:
    missing = [
        name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)
    ]
    if missing and os.environ.get("WORLD_SIZE", "1") == "1":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
        return dist.HashStore(), 0, 1
    if missing:
        raise GradhooksError(
            f"WORLD_SIZE is set, but not {', '.join(missing)}. Start with torchrun or `gradhooks run`."
        )
    store, rank, world = next(dist.rendezvous("env://"))
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        job = attempt.agree_on_name(store, rank, world)
    # Two jobs of a scheduler may come to the same port, and their ranks must never meet.
    return dist.PrefixStore(job or "job", store), rank, world
