"""Trains from a checkpoint. Usage: FOLDER [FAULT ...], with one fault for each attempt in turn.

A fault strikes rank 1 in the middle of a backward: `kill`, `freeze`, or `wait` (for the test to act).
"""

import os
import signal
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import gradhooks

STEPS = 24
FAULT_EVERY = 7
SAVE_EVERY = 3


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))


def loss(model, step, rank):
    x = torch.randn(16, 8, generator=torch.Generator().manual_seed(100 * step + rank))
    return (model(x) - x[:, :1].sin()).square().mean()


@torch.no_grad()
def update(net, momenta):
    for parameter, momentum in zip(net.parameters(), momenta, strict=True):
        parameter -= 0.05 * momentum.mul_(0.9).add_(parameter.grad)
        parameter.grad = None


def undisturbed(world):
    """The weights that the job must end with, computed in one process."""
    net = build()
    momenta = [torch.zeros_like(parameter) for parameter in net.parameters()]
    for step in range(STEPS):
        (sum(loss(net, step, rank) for rank in range(world)) / world).backward()
        update(net, momenta)
    return net.state_dict()


def strike(fault):
    print(f"{fault} on {socket.gethostname()}")
    if fault == "wait":
        time.sleep(600)
    os.kill(os.getpid(), {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}[fault])


def main(folder, faults):
    dist.init_process_group("gloo") if os.environ.get("OWN_INIT") else gradhooks.init()
    rank, attempt = dist.get_rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    net, first = build(), 0
    momenta = [torch.zeros_like(parameter) for parameter in net.parameters()]
    if (folder / "checkpoint.pt").exists():
        state, momenta, first = torch.load(folder / "checkpoint.pt")
        net.load_state_dict(state)
    print(f"attempt {attempt} starts at step {first} on {socket.gethostname()}")
    model = gradhooks.DataParallel(net, config={"strategy": {"name": "per_parameter"}})
    for step in range(first, STEPS):
        if attempt < len(faults) and step == FAULT_EVERY * (attempt + 1) and rank == 1:
            net[2].weight.register_hook(lambda _: strike(faults[attempt]))
        loss(model, step, rank).backward()
        update(net, momenta)
        if rank == 0 and (step + 1) % SAVE_EVERY == 0:
            torch.save((net.state_dict(), momenta, step + 1), folder / "partial.pt")
            os.replace(folder / "partial.pt", folder / "checkpoint.pt")
    torch.save(net.state_dict(), folder / f"final-{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
