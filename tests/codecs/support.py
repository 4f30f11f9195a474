"""Buckets and a transport for driving a codec on real ranks, without the reducer."""

import torch
import torch.distributed as dist

from gradhooks import codecs
from gradhooks.comm.transport import Transport
from gradhooks.config import CodecConfig

NAMES = ["bf16", "fp16", "int8", "powersgd"]


class Wire(Transport):
    """torch.distributed, with a count of the bytes handed to it."""

    name = "test"

    def __init__(self):
        self.rank, self.world, self.nbytes = dist.get_rank(), dist.get_world_size(), 0

    def all_reduce(self, tensor):
        self.nbytes += 2 * tensor.nbytes
        dist.all_reduce(tensor)

    def all_gather(self, out, tensor):
        self.nbytes += out.nbytes
        dist.all_gather(list(out.chunk(self.world)), tensor)

    def all_to_all(self, out, tensor):
        self.nbytes += out.nbytes
        dist.all_to_all_single(out, tensor)

    def broadcast(self, tensor, root):
        dist.broadcast(tensor, root)


def create(name, **keys):
    return codecs.create(CodecConfig(name, **keys))


def gradients(rank, step=0, dtype=torch.float32):
    """One of each awkward form. Any rank can compute any other's, which makes the oracle."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    shapes = {
        "matrix": (70, 50),
        "bias": (33,),
        "empty": (0, 4),
        "conv": (40, 6, 3, 3),
        "scalar": (),
        "t": (30, 90),
    }
    made = {name: torch.randn(shape, generator=generator, dtype=dtype) for name, shape in shapes.items()}
    return made | {"conv": made["conv"].contiguous(memory_format=torch.channels_last), "t": made["t"].T}


def exact_sum(world, make):
    each = [make(rank) for rank in range(world)]
    return {name: sum(precise(grads[name]) for grads in each) for name in each[0]}


def precise(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def reduce(codec, grads, device, plan=None, wire=None):
    """One step: each bucket of the plan goes through the codec. Returns the results by name."""
    results = {}
    for names in plan or [list(grads)]:
        buffer = torch.empty(sum(grads[n].numel() for n in names), dtype=grads[names[0]].dtype, device=device)
        parts = buffer.split([grads[name].numel() for name in names])
        views = [
            p.as_strided(grads[n].shape, grads[n].stride()).copy_(grads[n])
            for p, n in zip(parts, names, strict=True)
        ]
        flat = torch.view_as_real(buffer).flatten() if buffer.is_complex() else buffer
        codec.reduce(codecs.Payload(flat, names, views), wire or Wire())
        results |= {name: view.cpu().clone() for name, view in zip(names, views, strict=True)}
    return results


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def error(results, expected):
    return ((precise(flat(results)) - flat(expected)).norm() / flat(expected).norm()).item()


def same_bits(a, b):
    return torch.equal(flat(a).view(torch.uint8), flat(b).view(torch.uint8))
