"""Jobs that know nothing of gradhooks, and a reader for what their ranks recorded."""

import json
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradhooks
from gradhooks.telemetry import flush_all

STOCK = ["ddp", "fsdp2", "by hand"]


class ByHand(nn.Module):
    """The script all-reduces its gradients itself, by calling `reduce` after backward."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *inputs):
        return self.module(*inputs)

    def reduce(self):
        grads = [p.grad.div_(dist.get_world_size()) for p in self.parameters()]
        for handle in [dist.all_reduce(grad, async_op=True) for grad in grads]:
            handle.wait()


def wrap(net, kind, device, config=None):
    net = net.to(device)
    if kind == "fsdp2":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for module in (*(each for each in net.children() if isinstance(each, nn.Linear)), net):
            fully_shard(module, mesh=mesh)
        return net
    if kind == "gradhooks":
        return gradhooks.DataParallel(net, config=config)
    return DistributedDataParallel(net) if kind == "ddp" else ByHand(net)


def after_backward(model):
    if isinstance(model, ByHand):
        model.reduce()


@contextmanager
def observed(net, kind, device, folder, **config):
    """The wrapped model, whose steps go to `folder`: through our own wrapper, or else through a watch."""
    config["telemetry"] = {"dir": str(folder)}
    with nullcontext() if kind == "gradhooks" else gradhooks.watch(config):
        model = wrap(net, kind, device, config)
        yield model
        if device == "cuda":
            torch.cuda.synchronize()
        if kind == "gradhooks":
            model._replica().flush_log()
    flush_all()


def records(folder, rank, kind):
    lines = map(json.loads, (Path(folder) / f"rank-{rank}.jsonl").read_text().splitlines())
    return [record for record in lines if record["kind"] == kind]
