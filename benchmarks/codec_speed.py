"""CPU time that each codec takes over ResNet-18's gradients on one core, with the wire left out.

Usage: python benchmarks/codec_speed.py [ranks]
"""

import statistics
import sys
import time

import torch

from gradhooks import codecs
from gradhooks.bench.workloads import ResNet18
from gradhooks.comm.transport import Transport
from gradhooks.config import CodecConfig

BUCKET_BYTES = 4 << 20


class Mirror(Transport):
    """Peers that answer at once with what they were sent. It counts the bytes, and its own time."""

    name, rank = "mirror", 0

    def __init__(self, world: int) -> None:
        self.world, self.seconds, self.sent = world, 0.0, 0.0

    def all_reduce(self, tensor: torch.Tensor) -> None:
        self.sent += 2 * tensor.nbytes * (self.world - 1) / self.world

    def all_gather(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        self.all_to_all(out.view(self.world, -1), tensor)

    def all_to_all(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        start = time.perf_counter()
        out.copy_(tensor)
        self.seconds += time.perf_counter() - start
        self.sent += out.nbytes * (self.world - 1) / self.world

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        self.sent += tensor.nbytes


def payloads() -> list[codecs.Payload]:
    buckets: list[dict[str, torch.Tensor]] = [{}]
    for name, parameter in reversed(list(ResNet18().named_parameters())):
        if sum(tensor.nbytes for tensor in buckets[-1].values()) >= BUCKET_BYTES:
            buckets.append({})
        buckets[-1][name] = parameter
    result = []
    for bucket in buckets:
        sizes = [tensor.numel() for tensor in bucket.values()]
        buffer = torch.empty(sum(sizes))
        views = [part.view_as(like) for part, like in zip(buffer.split(sizes), bucket.values(), strict=True)]
        result.append(codecs.Payload(buffer, list(bucket), views))
    return result


def measure(name: str, buckets: list[codecs.Payload], world: int) -> str:
    codec = codecs.create(CodecConfig(name))
    assert codec is not None
    gradients = [torch.randn_like(payload.buffer) for payload in buckets]
    times = []
    for _ in range(15):
        transport, seconds = Mirror(world), 0.0
        for payload, gradient in zip(buckets, gradients, strict=True):
            payload.buffer.copy_(gradient)
            start = time.perf_counter()
            codec.reduce(payload, transport)
            seconds += time.perf_counter() - start
        times.append((seconds - transport.seconds) * 1000)
    return f"{name:9} {statistics.median(times):6.1f} ms  {transport.sent / 2**20:6.2f} MiB sent by each rank"


if __name__ == "__main__":
    torch.set_num_threads(1)
    resnet = payloads()
    for codec_name in ("bf16", "fp16", "int8", "powersgd"):
        print(measure(codec_name, resnet, int(sys.argv[1]) if sys.argv[1:] else 2))
