"""A script that knows nothing of gradhooks. Its argument says how it ends."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
ending, rank = sys.argv[1], dist.get_rank()
model = DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.Linear(600, 600)))
optimizer = torch.optim.Adam(model.parameters())
for step in range(30):
    model(torch.ones(2, 600)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if (ending, rank, step) == ("crash", 1, 20):
        time.sleep(0.5)
        os.write(
            2, b"[rank1]:[E1231 ProcessGroupNCCL.cpp:688] Watchdog caught collective operation timeout\n"
        )
        os.abort()
if ending == "long barrier":
    time.sleep(4 * rank)
    dist.barrier()
dist.destroy_process_group()
