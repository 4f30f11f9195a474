"""The smallest complete training script.

torchrun --standalone --nproc-per-node 2 examples/train.py
gradhooks run --nproc-per-node 2 examples/train.py
"""

import torch
import torch.distributed as dist
from torch import nn

import gradhooks

device = gradhooks.init()
net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
model = gradhooks.DataParallel(net.to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

torch.manual_seed(dist.get_rank())  # each rank draws its own batches
for step in range(101):
    x = torch.randn(32, 16, device=device)
    loss = nn.functional.mse_loss(model(x), x.sum(dim=1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()  # on return, every .grad is the mean over ranks
    optimizer.step()
    if step % 20 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")
