"""Accelerate: import `Accelerator` from gradhooks, and change nothing else.

torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gradhooks.integrations.accelerate import Accelerator


def train(accelerator: Accelerator) -> nn.Module:
    torch.manual_seed(0)
    x = torch.randn(512, 16)
    net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
    model, optimizer, loader = accelerator.prepare(
        net,
        torch.optim.SGD(net.parameters(), lr=0.05),
        DataLoader(TensorDataset(x, x.sum(dim=1, keepdim=True)), batch_size=8),
    )
    for inputs, targets in loader:
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(inputs), targets)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.print(f"loss {loss.item():.3f}")
    return model


if __name__ == "__main__":
    train(Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2))
