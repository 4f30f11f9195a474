"""Time the forward and backward of every op that takes a parameter.

python examples/profile_ops.py                                     # no DataParallel
torchrun --standalone --nproc-per-node 2 examples/profile_ops.py   # with it
"""

import os
import time
from collections import defaultdict

import torch
from torch import nn

import gradhooks
from gradhooks.op_hooks import current_op


class OpProfiler(gradhooks.ParamOpHook):
    def __init__(self, module: nn.Module) -> None:
        self.names = {parameter: name for name, parameter in module.named_parameters()}
        self.forward_ms: dict[str, float] = defaultdict(float)
        self.backward_ms: dict[str, float] = defaultdict(float)

    def pre_forward(self, params: list[nn.Parameter]) -> None:
        self.forward_ms[self.label(params)] -= now_ms(params[0].device)

    def post_forward(self, params: list[nn.Parameter]) -> None:
        self.forward_ms[self.label(params)] += now_ms(params[0].device)

    def pre_backward(self, params: list[nn.Parameter]) -> None:
        self.backward_ms[self.label(params)] -= now_ms(params[0].device)

    def post_backward(self, params: list[nn.Parameter]) -> None:
        self.backward_ms[self.label(params)] += now_ms(params[0].device)

    def label(self, params: list[nn.Parameter]) -> str:
        return f"{current_op()}({', '.join(self.names[parameter] for parameter in params)})"

    def __str__(self) -> str:
        rows = [f"{ms:10.2f} {self.backward_ms[op]:11.2f}  {op}" for op, ms in self.forward_ms.items()]
        return "\n".join(["forward ms backward ms  op", *rows])


def now_ms(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return time.perf_counter() * 1e3


def main() -> None:
    launched = "RANK" in os.environ
    device = gradhooks.init() if launched else torch.device("cpu")
    net = nn.Sequential(nn.Embedding(100, 64), nn.LayerNorm(64), nn.Linear(64, 100)).to(device)
    model = gradhooks.DataParallel(net) if launched else net
    profiler = OpProfiler(net)

    for _ in range(5):
        with gradhooks.use_hooks(profiler):
            loss = model(torch.randint(100, (8, 32), device=device)).square().mean()
        loss.backward()  # calls the hooks that were active in forward
    print(profiler)


if __name__ == "__main__":
    main()
