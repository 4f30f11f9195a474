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

from gradhooks._torch.dtensor import is_dtensor
from gradhooks.bench import workloads
from gradhooks.bench.spec import Contender, Job
from gradhooks.errors import ConfigError
from gradhooks.observe.watch import watch
from gradhooks.optim.early_load import MASTER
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
        self.wrapper, self._autocast = wrap(self.net, contender, job, device), job.autocast
        self.model = torch.compile(self.wrapper) if job.compile else self.wrapper
        self.optimizer, self._updates_first = make_optimizer(self.net, contender, job), job.updates_first

    def step(self, index: int) -> float:
        """Run one step, which all ranks begin together, and return this rank's time in ms."""
        batch = self.batch(index)
        dist.barrier()
        self._synchronize()
        start = time.perf_counter()
        if self._updates_first:
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.loss(batch).backward()
        if not self._updates_first:
            self.optimizer.step()
        self._synchronize()
        return (time.perf_counter() - start) * 1000

    def loss(self, batch: list[torch.Tensor]) -> torch.Tensor:
        if self._autocast is None:
            return self.model(*batch)
        with torch.autocast(self.device.type, getattr(torch, self._autocast)):
            return self.model(*batch)

    def batch(self, index: int) -> list[torch.Tensor]:
        generator = torch.manual_seed(index * dist.get_world_size() + dist.get_rank())
        return [tensor.to(self.device) for tensor in self.net.batch(generator)]

    def restore(self, state: dict[str, torch.Tensor]) -> None:
        """Collective. `load_state_dict` would take time quadratic in the layers."""
        for name, tensor in self.net.state_dict().items():
            tensor.copy_(_placed_like(tensor, state[name]))
        for own in getattr(self.optimizer, "optim", self.optimizer).state.values():
            for key, value in own.items():
                if key != MASTER:  # which follows its weight
                    value.zero_()

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def whole(tensor: Any) -> torch.Tensor:
    """Collective for one of FSDP2's."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def _placed_like(target: Any, tensor: torch.Tensor) -> torch.Tensor:
    if not is_dtensor(target):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, target.device_mesh, target.placements)


def make_optimizer(net: nn.Module, contender: Contender, job: Job) -> torch.optim.Optimizer:
    kind = torch.optim.AdamW if job.optimizer == "adamw" else torch.optim.SGD
    options: dict[str, Any] = (
        {"lr": 1e-4, "fused": True} if job.optimizer == "adamw" else {"lr": LEARNING_RATE}
    )
    if contender.kind == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(net.parameters(), kind, **options)
    return kind(net.parameters(), **options)


def _fully_shard(net: workloads.Workload, device: torch.device, in_bfloat16: bool) -> nn.Module:
    """Block by block, so that its transfers overlap, and with the weights kept from forward to backward."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if in_bfloat16 else MixedPrecisionPolicy()
    for module in (*net.repeated_blocks(), net):
        fully_shard(module, mesh=mesh, reshard_after_forward=False, mp_policy=policy)
    return net


def wrap(net: workloads.Workload, contender: Contender, job: Job, device: torch.device) -> nn.Module:
    """Collective."""
    if contender.is_watched:
        if job.measure != "cluster":
            raise ConfigError(f"{contender.name} would slow the other contenders too, so it needs --cluster.")
        watch({"telemetry": {"dir": job.run_folder and f"{job.run_folder}-{contender.name}"}})
    if job.run_folder and contender.name == "gradhooks":
        os.environ["GRADHOOKS_RUN_DIR"] = job.run_folder
    wrapper = _wrap(net, contender, job, device)
    os.environ.pop("GRADHOOKS_RUN_DIR", None)
    return wrapper


def _wrap(net: workloads.Workload, contender: Contender, job: Job, device: torch.device) -> nn.Module:
    if contender.kind == "floor":
        return net
    if contender.kind == "fsdp2":
        return _fully_shard(net, device, contender.in_bfloat16)
    # All start from the same weights. DDP could not compare them where kernels are skipped.
    options: dict[str, Any] = {"init_sync": job.measure not in ("host_time", "cluster", "lengths")}
    options["device_ids"] = [device] if device.type == "cuda" else None
    if contender.kind == "gradhooks":
        # Wrappers on one group share a queue of buckets, and would have to guess whose turn it is.
        several = sum(other.kind == "gradhooks" for other in job.contenders) > 1
        group = dist.new_group() if several else None
        net = net.bfloat16() if contender.in_bfloat16 else net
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
