"""Real ranks for tests, forked from a server that has imported torch once."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait

CONTEXT = multiprocessing.get_context("forkserver")
# These take seconds to import. `test_closing.py` shows that nothing else depends on their being there.
CONTEXT.set_forkserver_preload(
    ["torch", "torch._dynamo", "torch.distributed.optim", "gradhooks.parallel", "pytest"]
)
SIMULATED = os.environ.get("CUDASIM") == "1"


def gpu_env(world):
    """Settings under which "cuda" is each rank's own GPU, or one GPU that NCCL takes for many hosts."""
    import torch

    from gradhooks.comm.startup import nccl_as_own_host

    if torch.cuda.device_count() >= world:
        return {"TEST_BACKEND": "nccl", "TEST_GPU": "{rank}"}
    shared = {"NCCL_SOCKET_IFNAME": "lo", **nccl_as_own_host("gradhooks-{rank}")}
    return {"TEST_BACKEND": "nccl", "TEST_GPU": "0", **shared}


@dataclass
class Outcome:
    """How one rank ended a call: with a value, an exception, or by dying."""

    value: object = None
    error: str | None = None  # "TypeName: message"
    traceback: str = ""
    exit_code: int | None = None
    output: str = ""


def _serve(pipe, rank, world, folder, env, once):
    log = os.open(f"{folder}/{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.register(signal.SIGUSR2, log)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    os.environ.update({key: value.format(rank=rank) for key, value in env.items()})
    os.environ["RES_OPTIONS"] = "attempts:0"  # or the store asks DNS for the name of each loopback peer
    import torch
    import torch.distributed as dist

    from gradhooks._torch.nccl import group_arguments

    torch.set_num_threads(1)
    if "TEST_GPU" in env:
        torch.cuda.set_device(int(os.environ["TEST_GPU"]))
    # Rank 0 holds the store, as it does without torchrun. The port is the kernel's choice.
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, world, is_master=True, wait_for_workers=False)
        pipe.send(store.port)
    else:
        store = dist.TCPStore("127.0.0.1", pipe.recv(), world)
    backend = env.get("TEST_BACKEND", "gloo")
    device = torch.device("cuda", int(os.environ["TEST_GPU"])) if "TEST_GPU" in env else torch.device("cpu")
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world, **group_arguments(backend, device)
    )
    while True:
        try:
            function, args, kwargs = pipe.recv()
            outcome = Outcome(function(rank, world, *args, **kwargs))
            if SIMULATED and not once:  # a race that no later kernel has raised
                sys.modules["cudasim_kernels"].raise_fault()
        except EOFError:
            return
        except BaseException as error:
            outcome = Outcome(error=f"{type(error).__name__}: {error}", traceback=traceback.format_exc())
        # By value: the default pickler would share tensors' memory with a process that may be gone.
        pipe.send_bytes(pickle.dumps(outcome))
        if once:
            return


class Ranks:
    """`world` processes in one process group, which call `function(rank, world, *args)` on request."""

    def __init__(self, world, env=None, once=False):
        self.folder = tempfile.TemporaryDirectory(prefix="ranks")
        self.pipes, self.processes, self.healthy = [], [], True
        for rank in range(world):
            ours, theirs = CONTEXT.Pipe()
            args = (theirs, rank, world, self.folder.name, env or {}, once)
            self.processes.append(CONTEXT.Process(target=_serve, args=args))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()
        port = self.pipes[0].recv()
        for pipe in self.pipes[1:]:
            pipe.send(port)

    def outcomes(self, function, *args, timeout=90, ignore=(), **kwargs):
        """Each rank's `Outcome`. Ranks in `ignore` are not waited for."""
        self.healthy = False
        for pipe in self.pipes:
            pipe.send((function, args, kwargs))
        results = [Outcome() for _ in self.pipes]
        waiting = {pipe: rank for rank, pipe in enumerate(self.pipes) if rank not in ignore}
        deadline = time.monotonic() + timeout
        while waiting:
            ready = wait(list(waiting), deadline - time.monotonic())
            if not ready:
                for rank in waiting.values():  # each prints the stacks of its threads
                    os.kill(self.processes[rank].pid, signal.SIGUSR2)
                time.sleep(0.5)
                seen = "\n".join(r.traceback + self._output(rank) for rank, r in enumerate(results))
                raise TimeoutError(f"ranks {sorted(waiting.values())} hung\n{seen}")
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    results[rank] = pipe.recv()
                except (EOFError, ConnectionError):
                    self.processes[rank].join()
                    results[rank] = Outcome(error="died", exit_code=self.processes[rank].exitcode)
                if results[rank].error and self.fail_fast:
                    deadline = min(deadline, time.monotonic() + 5)
        for rank, result in enumerate(results):
            result.output = self._output(rank)
        self.healthy = not ignore and not any(result.error for result in results)
        return results

    fail_fast = False

    def run(self, function, *args, **kwargs):
        """Each rank's return value. Fails if any rank raises."""
        self.fail_fast = True
        results = self.outcomes(function, *args, **kwargs)
        failed = [
            f"rank {n}: {r.traceback or r.exit_code}\n{r.output}" for n, r in enumerate(results) if r.error
        ]
        assert not failed, "\n".join(failed)
        return [result.value for result in results]

    def _output(self, rank):
        with open(f"{self.folder.name}/{rank}.log", "r+", errors="replace") as log:
            text = log.read()
            log.truncate(0)
        return text

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def pooled(pools, key, make):
    if key in pools and not pools[key].healthy:
        pools.pop(key).close()
    if key not in pools:
        pools[key] = make()
    return pools[key]
