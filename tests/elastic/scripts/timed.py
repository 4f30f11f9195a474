"""The benchmark's job. Usage: FOLDER WORKLOAD elastic|plain [KILL_AT].

Each rank appends the time of each step's end to a file in FOLDER. With KILL_AT,
the last rank dies after that step. The plain loop has just written a checkpoint then, and so repeats no work.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import gradhooks
from gradhooks import elastic
from gradhooks.bench import workloads

folder, is_elastic = Path(sys.argv[1]), sys.argv[3] == "elastic"
kill_at = int(sys.argv[4]) if len(sys.argv) > 4 else None
device = gradhooks.init()
net = workloads.build(sys.argv[2]).to(device)
model = gradhooks.DataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
sampler = elastic.BatchSampler(10_000, 12, epochs=100)
batch = [tensor.to(device) for tensor in net.batch(torch.Generator().manual_seed(dist.get_rank()))]
log = (folder / f"{os.getpid()}.steps").open("a", buffering=1)
if (folder / "checkpoint.pt").exists():
    for each, state in zip((model, optimizer), torch.load(folder / "checkpoint.pt"), strict=True):
        each.load_state_dict(state)


def train():
    for step, _ in enumerate(sampler, 1):
        optimizer.zero_grad()
        model.weighted(model(*batch), net.samples).backward()
        optimizer.step()
        print(time.time(), file=log)
        if step == kill_at and not (folder / "killed").exists():
            if dist.get_rank() == 0 and not is_elastic:
                torch.save((model.state_dict(), optimizer.state_dict()), folder / "checkpoint.pt")
            dist.barrier()
            if dist.get_rank() == dist.get_world_size() - 1:
                (folder / "killed").write_text(str(time.time()))
                signal.raise_signal(signal.SIGKILL)


if is_elastic:
    elastic.run(train, model=model, optimizer=optimizer, sampler=sampler)
else:
    train()
