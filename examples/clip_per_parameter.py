"""Clip each parameter's gradient on each rank before averaging, so that no one batch swamps the rest.

python examples/clip_per_parameter.py                                     # no DataParallel
torchrun --standalone --nproc-per-node 2 examples/clip_per_parameter.py   # with it
"""

import os

import torch
from torch import nn

import gradhooks


def clip_each(module: nn.Module, max_norm: float) -> list[gradhooks.Handle]:
    def clip(parameter: torch.Tensor) -> None:
        assert parameter.grad is not None
        # No `if` on the norm: that would make the host wait for a GPU.
        parameter.grad.mul_((max_norm / parameter.grad.norm()).clamp(max=1))

    return [gradhooks.register_reduce_hook(p, clip) for p in module.parameters() if p.requires_grad]


def main() -> None:
    launched = "RANK" in os.environ
    device = gradhooks.init() if launched else torch.device("cpu")
    net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1)).to(device)
    model = gradhooks.DataParallel(net) if launched else net
    clip_each(net, max_norm=0.5)

    model(100 * torch.randn(32, 16, device=device)).square().mean().backward()
    for name, parameter in net.named_parameters():
        assert parameter.grad is not None
        print(f"{name}: gradient norm {parameter.grad.norm():.3f}")


if __name__ == "__main__":
    main()
