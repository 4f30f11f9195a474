"""Rank 1 is killed in the first attempt, while rank 0 is busy elsewhere. Then both train."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from same_weights import make_net, train

import gradhooks

crashed = Path(sys.argv[1], "crashed")
first = not crashed.exists()
gradhooks.init()
model, rank = gradhooks.DataParallel(make_net()), dist.get_rank()
print(f"restart count {os.environ['TORCHELASTIC_RESTART_COUNT']}", flush=True)
dist.barrier()
if first:
    time.sleep(1 if rank == 1 else 600)
    crashed.touch()
    os.kill(os.getpid(), signal.SIGKILL)
torch.save(train(model, rank, 2), f"{sys.argv[1]}/{rank}.pt")
dist.destroy_process_group()
