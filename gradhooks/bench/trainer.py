"""One contender's copy of the model, and its training step."""

import os
import time
import types
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from gradhooks.bench import workloads
from gradhooks.bench.spec import Contender, Job
from gradhooks.parallel import DataParallel

LEARNING_RATE = 1e-3


class Trainer:
    """Every contender sees the same weights, batches and dropout at the same step."""

    def __init__(self, contender: Contender, job: Job, device: torch.device) -> None:
        """Collective."""
        self.contender, self.device = contender, device
        self.net = workloads.build(job.workload, job.batch).to(device)
        if job.compile:
            _give_own_forward(self.net)
        if job.run_folder and contender.name == "gradhooks":
            os.environ["GRADHOOKS_RUN_DIR"] = job.run_folder
        self.wrapper = _wrap(self.net, contender, job, device)
        os.environ.pop("GRADHOOKS_RUN_DIR", None)
        self.model = torch.compile(self.wrapper) if job.compile else self.wrapper
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=LEARNING_RATE)

    def step(self, index: int) -> float:
        """Run one step, which all ranks begin together, and return this rank's time in ms."""
        batch = self.batch(index)
        dist.barrier()
        self._synchronize()
        start = time.perf_counter()
        self.optimizer.zero_grad()
        self.model(*batch).backward()
        self.optimizer.step()
        self._synchronize()
        return (time.perf_counter() - start) * 1000

    def batch(self, index: int) -> list[torch.Tensor]:
        generator = torch.manual_seed(index * dist.get_world_size() + dist.get_rank())
        return [tensor.to(self.device) for tensor in self.net.batch(generator)]

    def restore(self, state: dict[str, torch.Tensor]) -> None:
        """SGD has no state to restore. `load_state_dict` would take time quadratic in the layers."""
        for name, tensor in self.net.state_dict().items():
            tensor.copy_(state[name])

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def _wrap(net: nn.Module, contender: Contender, job: Job, device: torch.device) -> nn.Module:
    if contender.kind == "floor":
        return net
    # All start from the same weights. DDP could not compare them where kernels are skipped.
    options: dict[str, Any] = {"init_sync": job.measure != "host_time"}
    options["device_ids"] = [device] if device.type == "cuda" else None
    if contender.kind == "gradhooks":
        # Wrappers on one group share a queue of buckets, and would have to guess whose turn it is.
        several = sum(other.kind == "gradhooks" for other in job.contenders) > 1
        group = dist.new_group() if several else None
        return DataParallel(net, process_group=group, config=contender.config, **options)
    if contender.bucket_mib is None:
        return DistributedDataParallel(net, **options)
    model = DistributedDataParallel(
        net, bucket_cap_mb=contender.bucket_mib, gradient_as_bucket_view=True, **options
    )
    if contender.lossy:
        model.register_comm_hook(None, fp16_compress_hook)
    return model


def _give_own_forward(net: nn.Module) -> None:
    """Dynamo caches by code object, so contenders that shared one would all run the first one's graph."""
    cls = type(net)
    forward = types.FunctionType(cls.forward.__code__.replace(), cls.forward.__globals__)
    net.__class__ = type(cls.__name__, (cls,), {"forward": forward})
