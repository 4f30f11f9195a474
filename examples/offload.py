"""Keep weights in host memory, and give a parameter its memory only while an op needs it.

python examples/offload.py                                     # no DataParallel
torchrun --standalone --nproc-per-node 2 examples/offload.py   # with it
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

import gradhooks


class Offload(gradhooks.ParamOpHook):
    """Empties and refills each parameter's storage, which the views that autograd saves share."""

    def __init__(self, module: nn.Module) -> None:
        self.resting = {p: p.detach().to("cpu", copy=True) for p in module.parameters()}
        self.release(list(self.resting))

    def restore(self, params: list[nn.Parameter]) -> None:
        for parameter in params:
            parameter.untyped_storage().resize_(parameter.nbytes)
            parameter.data.copy_(self.resting[parameter])  # through .data, or autograd would see a change

    def release(self, params: list[nn.Parameter]) -> None:
        for parameter in params:
            parameter.untyped_storage().resize_(0)

    pre_forward = pre_backward = restore
    post_forward = post_backward = release

    @contextmanager
    def resident(self) -> Iterator[None]:
        """All weights in place, for an optimizer's step or a checkpoint. Changes are kept."""
        self.restore(list(self.resting))
        try:
            yield
        finally:
            for parameter, copy in self.resting.items():
                copy.copy_(parameter.detach())
            self.release(list(self.resting))


def main() -> None:
    launched = "RANK" in os.environ
    device = gradhooks.init() if launched else torch.device("cpu")
    net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1)).to(device)
    model = gradhooks.DataParallel(net) if launched else net
    optimizer = torch.optim.SGD(net.parameters(), lr=0.02)
    offload = Offload(net)  # after wrapping, which gives every rank the weights of rank 0

    for step in range(31):
        x = torch.randn(32, 16, device=device)
        with gradhooks.use_hooks(offload):
            loss = nn.functional.mse_loss(model(x), x.sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        with offload.resident():
            optimizer.step()
        if step % 10 == 0:
            held = sum(parameter.untyped_storage().nbytes() for parameter in net.parameters())
            print(f"step {step}: loss {loss.item():.3f}, parameters hold {held} bytes")


if __name__ == "__main__":
    main()
