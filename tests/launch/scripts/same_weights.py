"""Trains on this rank's part of one global batch, and saves what it ends with in the given folder."""

import os
import socket
import sys

import torch
import torch.distributed as dist

import gradhooks


def train(model, rank, world):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(8):
        x = torch.randn(12, 4, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (model(x[rank::world]) - 1).square().mean().backward()
        optimizer.step()
    return [parameter.tolist() for parameter in model.parameters()]


def make_net():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 2)


if __name__ == "__main__":
    gradhooks.init()
    rank, world = dist.get_rank(), dist.get_world_size()
    weights = train(gradhooks.DataParallel(make_net()), rank, world)
    place = world, socket.gethostname(), os.environ.get("LOCAL_RANK"), os.environ.get("LOCAL_WORLD_SIZE")
    torch.save([place, weights], f"{sys.argv[1]}/{rank}.pt")
    dist.destroy_process_group()
