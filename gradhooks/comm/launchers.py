"""Read the variables of SLURM's srun and Open MPI's mpirun, and set torchrun's from them."""

import os
import re
import socket
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from gradhooks.comm.addresses import LOOPBACK, choose_interface
from gradhooks.errors import GradhooksError

# Inside a SLURM job these start their own daemons through srun, so srun's variables do not count their ranks.
_OTHER_LAUNCHERS = {
    "MPI_LOCALRANKID": "MPICH's or Intel's mpiexec",
    "MV2_COMM_WORLD_RANK": "MVAPICH",
    "PALS_RANKID": "HPE's mpiexec",
    "ALPS_APP_PE": "aprun",
    "JSM_NAMESPACE_RANK": "jsrun",
    "FLUX_TASK_RANK": "Flux",
}
_SOME_LAUNCHER = ("PMI_RANK", "PMIX_RANK")
_PORTS = range(20000, 32000)  # below those that Linux gives to outgoing connections
_BY_HAND = "Set RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT in each process"


class Task(NamedTuple):
    """One process, as its launcher describes it."""

    launcher: str
    job: str
    rank: int
    world: int
    local_rank: int
    local_world: int
    first_host: str | None  # where rank 0 is expected


def set_torchruns_variables() -> str | None:
    """Those that are set already stand. Returns a name for the job, if srun or mpirun started it."""
    task = find_task(os.environ)
    if task is None:
        return None
    numbers = task.rank, task.world, task.local_rank, task.local_world
    found = dict(
        zip(("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"), map(str, numbers), strict=True)
    )
    if task.world > 1:
        found["MASTER_ADDR"] = os.environ.get("MASTER_ADDR") or _master(task)
        found["MASTER_PORT"] = str(_PORTS[zlib.crc32(task.job.encode()) % len(_PORTS)])
    if task.world > task.local_world and (interface := choose_interface()):
        found["GLOO_SOCKET_IFNAME"] = interface
    os.environ.update({name: value for name, value in found.items() if not os.environ.get(name)})
    return task.job


def find_task(environ: Mapping[str, str]) -> Task | None:
    """None if torchrun's own variables describe this process, or if nothing launched it."""
    rank, world = environ.get("RANK"), environ.get("WORLD_SIZE")
    if environ.get("TORCHELASTIC_RUN_ID") or (world == "1" and not rank):
        return None
    other = next((name for name in _OTHER_LAUNCHERS if name in environ), None)
    task = None if other else _open_mpi(environ) or _srun(environ)
    if rank and world and (task is None or world != str(task.world)):
        return None
    if task is not None:
        _check_task(task, environ)
        return task
    other = other or next((name for name in _SOME_LAUNCHER if name in environ), None)
    other = other or next((name for name in ("RANK", "LOCAL_RANK") if environ.get(name, "") not in "0"), None)
    if other and not world and environ.get("PMI_SIZE") != "1":
        raise GradhooksError(
            f"{other} is set, so {_OTHER_LAUNCHERS.get(other, 'a launcher')} has started this process, and "
            f"gradhooks reads only torchrun, srun and Open MPI. {_BY_HAND}, or WORLD_SIZE=1 to train alone."
        )
    return None


def assigned_gpus() -> str | None:
    """The variable that says that this process was given some, with its value."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES={visible}" if re.match(r"\s*(\d|GPU-|MIG-)", visible) else None
    count = os.environ.get("SLURM_GPUS_ON_NODE", "0")
    return None if count in ("", "0") else f"SLURM_GPUS_ON_NODE={count}"


def hides_neighbours_gpus() -> bool:
    """Whether srun binds each of this node's tasks to GPUs of its own, as `--gpus-per-task` does."""
    per_task = os.environ.get("SLURM_GPUS_PER_TASK") or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
    task = _srun(os.environ) if per_task else None
    return task is not None and task.local_world > 1


def _open_mpi(environ: Mapping[str, str]) -> Task | None:
    if "OMPI_COMM_WORLD_SIZE" not in environ:
        return None
    rank, world, local_rank, local_world = (
        _number(environ, f"OMPI_COMM_WORLD_{name}") for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    )
    mpirun = re.search(r"tcp://([\d.]+)", environ.get("OMPI_MCA_orte_hnp_uri", ""))
    host = _first_of(environ.get("SLURM_JOB_NODELIST", "")) or (mpirun[1] if mpirun else None)
    job = f"mpirun-{environ.get('PMIX_NAMESPACE', '')}"
    return Task("mpirun", job, rank, world, local_rank, local_world, host)


def _srun(environ: Mapping[str, str]) -> Task | None:
    """A batch script has SLURM_PROCID and SLURM_NTASKS too, but is no step."""
    if "SLURM_STEP_NUM_TASKS" not in environ:
        return None
    rank, world, local_rank, node = (
        _number(environ, f"SLURM_{name}") for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID", "NODEID")
    )
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))  # 2(x3),1
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    if node >= len(counts):
        raise GradhooksError(f"SLURM_STEP_TASKS_PER_NODE has no count for node {node}. {_BY_HAND}.")
    job = f"srun-{environ.get('SLURM_JOB_ID')}.{environ.get('SLURM_STEP_ID')}"
    return Task(
        "srun", job, rank, world, local_rank, counts[node], _first_of(environ.get("SLURM_STEP_NODELIST", ""))
    )


def _check_task(task: Task, environ: Mapping[str, str]) -> None:
    for name, value in (("WORLD_SIZE", task.world), ("RANK", task.rank)):
        if (environ.get(name) or str(value)) != str(value):
            raise GradhooksError(
                f"{name} is {environ[name]}, but {task.launcher} started this process as rank {task.rank} of "
                f"{task.world}. Leave {name} unset: what a batch script exports is the same in every task."
            )
    if task.launcher == "srun" and task.world > 1 and "SLURM_PTY_PORT" in environ:
        raise GradhooksError(
            f"this is the terminal of `srun --pty` with {task.world} tasks, and the others would never come. "
            "Start the script with srun, or set WORLD_SIZE=1 to train alone."
        )


def _master(task: Task) -> str:
    if task.local_world == task.world:
        return LOOPBACK[1]
    if task.first_host and (task.rank > 0 or _is_this_host(task.first_host)):
        return task.first_host
    raise GradhooksError(
        f"{task.launcher}'s variables do not say which host rank 0 is on. Set MASTER_ADDR to its name in "
        "every process, as with `mpirun -x MASTER_ADDR=HOST`."
    )


def _is_this_host(host: str) -> bool:
    try:
        with socket.socket() as probe:
            probe.bind((host, 0))
    except OSError:
        return False
    return True


def _first_of(hosts: str) -> str | None:
    """gpu07 of SLURM's "gpu[07-09,12],cpu1"."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", hosts).partition(",")[0] or None


def _number(environ: Mapping[str, str], name: str) -> int:
    if not environ.get(name, "").isdecimal():
        raise GradhooksError(
            f"the launcher's variable {name} is {environ.get(name)!r}, and no number. {_BY_HAND}."
        )
    return int(environ[name])
