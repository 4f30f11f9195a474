"""A job that trains on while nodes leave and join. docs/elastic.md explains it.

gradhooks run --nnodes 1:2 examples/elastic.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradhooks
from gradhooks import elastic

torch.manual_seed(0)
inputs = torch.randn(4000, 16)
data, loss_fn = TensorDataset(inputs, inputs.sum(dim=1, keepdim=True)), nn.MSELoss()
net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))

device = gradhooks.init()
model = gradhooks.DataParallel(net.to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
sampler = elastic.BatchSampler(len(data), global_batch_size=256, epochs=3, seed=0)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, sampler.total_steps)


def train() -> None:  # entered again, in the same process, whenever ranks leave or join
    for x, y in DataLoader(data, batch_sampler=sampler):
        optimizer.zero_grad()
        loss = loss_fn(model(x.to(device)), y.to(device))
        model.weighted(loss, len(y)).backward()  # the ranks' shares of a batch may differ in size
        optimizer.step()
        schedule.step()
        if dist.get_rank() == 0 and sampler.step % 8 == 0:
            print(f"step {sampler.step}: loss {loss.item():.3f}, on {dist.get_world_size()} ranks")


elastic.run(train, model=model, optimizer=optimizer, schedule=schedule, sampler=sampler)
print(f"done after {sampler.step} steps")
