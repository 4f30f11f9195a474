"""Times the reduction of one large gradient, by torch and by gradhooks."""

import time
from statistics import median

import torch
import torch.distributed as dist
from torch import nn

from gradhooks.parallel import DataParallel
from gradhooks.selftest.devices import shares_a_gpu

BYTES, REPEATS = 32 << 20, 7


class _OneTensor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(BYTES // 4))

    def forward(self) -> torch.Tensor:
        return self.weight.sum()


def measure(device: torch.device) -> list[str]:
    if shares_a_gpu():
        return ["bandwidth: not measured, since ranks share a GPU and talk through sockets"]
    backend = dist.get_backend()
    return [
        f"latency: {_all_reduce_ms(4, device):.2f} ms for an all-reduce of 4 bytes through {backend}",
        _line(_all_reduce_ms(BYTES, device), f"an all-reduce through {backend}"),
        _line(_exposed_ms(device), "gradhooks, with no overlap"),
    ]


def _line(ms: float, what: str) -> str:
    return f"bandwidth: {BYTES / ms / 1e6:.2f} GB/s ({BYTES >> 20} MiB in {ms:.2f} ms) for {what}"


def _all_reduce_ms(size: int, device: torch.device) -> float:
    tensor, times = torch.zeros(size // 4, device=device), []
    for _ in range(REPEATS):
        start = _now(device)
        dist.all_reduce(tensor)
        times.append(_now(device) - start)
    return median(times) * 1e3


def _exposed_ms(device: torch.device) -> float:
    model = DataParallel(_OneTensor().to(device), config={"overlap": False, "strategy": {"name": "single"}})
    for _ in range(REPEATS):
        model.zero_grad()
        model().backward()
        _now(device)  # so that the step's timing events can be read
    return float(model.stats()["exposed_ms"])


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
