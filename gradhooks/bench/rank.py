"""One rank of the benchmark. It imports torch once, then forks a fresh process for each job.

Jobs come as JSON lines on standard input, and answers go to the descriptor named on the command line.
"""

import contextlib
import datetime
import json
import os
import socket
import sys
import threading
import traceback
from typing import Any

import torch
import torch.distributed as dist

from gradhooks.bench import cluster_step, host_time, memory, timing, uneven_step
from gradhooks.bench.spec import Contender, Job
from gradhooks.errors import GradhooksError, UnsupportedError
from gradhooks.telemetry import flush_all

_TIMEOUT = datetime.timedelta(minutes=10)


def main() -> None:
    # Load now what a first step would, so that it is done once and counts as no contender's memory.
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).zero_grad()
    for line in sys.stdin:
        child = os.fork()
        if child == 0:
            os._exit(_run(json.loads(line)))
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        _answer(exit=code)


def _answer(**message: Any) -> None:
    with contextlib.suppress(BrokenPipeError), open(int(sys.argv[1]), "w", closefd=False) as pipe:
        print(json.dumps(message), file=pipe)


def _run(request: dict[str, Any]) -> int:
    threading.Thread(target=_exit_with_command, daemon=True).start()
    job = Job(**request["job"] | {"contenders": [Contender(**c) for c in request["job"]["contenders"]]})
    try:
        device = _join(job.device, request["port"])
        if job.measure == "memory":
            result = memory.measure(job, device)
        else:
            gauges = {"time": timing, "host_time": host_time, "cluster": cluster_step, "lengths": uneven_step}
            result = gauges[job.measure].measure(job, device, lambda text: _answer(progress=text))
            result["machine"] = _describe(device)
        flush_all()
        _answer(result=result)
        # A rank that left now would look lost to peers that are still working. The command says when to go.
        threading.Event().wait()
    except GradhooksError as error:
        _answer(error=str(error))
    except BaseException:
        _answer(error=traceback.format_exc())
    return 1


def _exit_with_command() -> None:
    """End on an empty line, which says that all ranks are done, or when the command is gone."""
    os.read(0, 1)
    os._exit(0)


def _join(kind: str, port: int | None) -> torch.device:
    """Start the process group. Rank 0 holds the store, on a port that it tells the command."""
    rank, world, host = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), os.environ["MASTER_ADDR"]
    device = _device(kind, rank, world)
    listening = None
    if port is None:
        server = socket.create_server((host, 0))
        port, listening = server.getsockname()[1], server.detach()
        _answer(port=port)
    os.environ["MASTER_PORT"] = str(port)
    store = dist.TCPStore(host, port, world, rank == 0, _TIMEOUT, master_listen_fd=listening)
    backend, device_id = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world, timeout=_TIMEOUT, device_id=device_id
    )
    return device


def _device(kind: str, rank: int, world: int) -> torch.device:
    gpus = 0 if kind == "cpu" else torch.cuda.device_count()
    if gpus >= world:
        torch.cuda.set_device(rank)
        return torch.device("cuda", rank)
    if kind == "cuda":
        raise UnsupportedError(
            f"--device cuda needs a GPU for each rank ({world}), and this machine has {gpus}."
        )
    return torch.device("cpu")


def _describe(device: torch.device) -> dict[str, Any]:
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    return {"torch": torch.__version__, "device": device.type, "gpu": gpu, "threads": torch.get_num_threads()}


if __name__ == "__main__":
    main()
