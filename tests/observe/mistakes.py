"""A small training job into which each mistake can be planted, and sound jobs that look like mistakes."""

import gc
import mmap
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from tests.observe.support import after_backward, observed

SPIKE_STEP, EPOCHS, SECRET = 25, 3, 31337.0


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 32), nn.Linear(32, 1)

    def forward(self, batch):
        hidden = nn.functional.dropout(self.first(batch["data"]["x"]).tanh(), 0.1, self.training)
        return ((self.last(hidden) - batch["data"]["y"]).square() * batch["mask"]).mean()


def samples(count, seed=0):
    """Nested dicts, with a mask that is the same in every sample."""
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return [{"data": {"x": row, "y": row.sum(0, True)}, "mask": torch.ones(1), "id": SECRET} for row in x]


def to(device, batch):
    if isinstance(batch, dict):
        return {key: to(device, value) for key, value in batch.items()}
    return batch.to(device)


def _fresh_host_memory():
    """The heap of a process that has run other tests has room to spare, and so would not grow."""
    memory = mmap.mmap(-1, 1 << 20, mmap.MAP_PRIVATE)
    memory[::4096] = b"1" * 256
    return memory


def plant(mistake, rank, step, loss, kept):
    """The part of a mistake that lies in the step itself."""
    if mistake == "memory_growth" and rank == 1:
        kept.append(torch.ones(1 << 18, device=loss.device) if loss.is_cuda else _fresh_host_memory())
        time.sleep(0.005)
    has_spike = mistake == "spike on all" or (mistake == "spike" and rank == 1)
    return loss * 1000 if has_spike and step == SPIKE_STEP else loss


def train(rank, world, device, folder, kind, mistake=None, seed=0, habits=(), **config):
    """`habits` are things that sound jobs do."""
    gc.collect()  # an earlier test's wrapper would look for the same mistakes
    torch.manual_seed(seed)
    data, kept, step = samples(2 * world * 8 * (16 if mistake == "memory_growth" else 8), seed), [], 0
    sampler = DistributedSampler(data, shuffle="never shuffles" not in habits)
    loader = DataLoader(data, 8, sampler=sampler)
    if mistake == "same_data":
        loader = DataLoader(data, 8, shuffle=True)
    validation = DataLoader(data, 8, sampler=DistributedSampler(data))  # its order does not matter
    passes = 2 if mistake == "unneeded_sync" or "accumulates" in habits else 1
    with observed(Net(), kind, device, folder, **config) as model:
        optimizer = torch.optim.Adam(model.parameters(), 0.003)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda n: min(n / 20, 1) if "warms up" in habits else 1
        )
        scaler = torch.amp.GradScaler(device, 2.0**10, 16, growth_interval=18, enabled="scales" in habits)
        first = next(iter(loader))
        for epoch in range(EPOCHS):
            if mistake != "repeated_epoch" and not {"never shuffles", "overfits"} & {*habits}:
                sampler.set_epoch(epoch)
            for number, batch in enumerate([first] * 16 if "overfits" in habits else loader):
                if "varies lengths" in habits:
                    batch = torch.utils.data.default_collate(
                        samples(1 + (7 * step + rank) ** 2 % 31, step * world + rank)
                    )
                is_last = (number + 1) % passes == 0
                with nullcontext() if is_last or mistake == "unneeded_sync" else model.no_sync():
                    scaler.scale(plant(mistake, rank, step, model(to(device, batch)), kept)).backward()
                if is_last:
                    after_backward(model)
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
                    schedule.step()
                    step += 1
                    kept += (
                        [torch.ones(1 << 22, device=device)]
                        if "fills a cache" in habits and step in (12, 30)
                        else []
                    )
            with torch.no_grad():
                for batch in validation if "validates" in habits else ():
                    model(to(device, batch))
        dist.barrier()
        if kind == "gradhooks":
            model._replica().log.findings.close()


def train_gan(rank, world, device, folder, kind, seed):
    """All ranks draw the same noise, and the critic has one backward for real samples and one for fakes."""
    gc.collect()
    torch.manual_seed(seed)
    real = torch.randn(40, 8, 4, generator=torch.Generator().manual_seed(seed * world + rank)).to(device)
    with observed(nn.Linear(4, 4), kind, device, folder) as generator:
        critic = type(generator)(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device))
        own, critics = (torch.optim.Adam(each.parameters(), 0.002) for each in (generator, critic))
        for batch in real:
            critics.zero_grad()
            nn.functional.softplus(-critic(batch)).mean().backward()
            fake = generator(torch.randn(8, 4).to(device))
            nn.functional.softplus(critic(fake.detach())).mean().backward()
            critics.step()
            own.zero_grad()
            nn.functional.softplus(-critic(fake)).mean().backward()
            own.step()


class ColumnParallel(nn.Linear):
    def forward(self, x):
        dist.all_reduce((output := super().forward(x)).data)
        return output


def train_tensor_parallel(rank, world, device, folder, how, seed):
    """The two ranks are one replica, and have the same batch."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    gc.collect()
    torch.manual_seed(seed)
    net = ColumnParallel(4, 4)
    if how == "DTensor":
        net = parallelize_module(
            nn.Linear(4, 4).to(device), init_device_mesh(device, (world,)), ColwiseParallel()
        )
    with observed(net, "gradhooks" if how == "wrapped" else "by hand", device, folder) as model:
        for _ in range(20):
            model(torch.randn(8, 4).to(device)).square().mean().backward()
            model.zero_grad()
