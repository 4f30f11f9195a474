"""The collectives of sharding on each transport, with parts of any sizes and strides."""

from operator import methodcaller

import pytest
import torch
import torch.distributed as dist

from gradhooks.comm.communicator import Communicator
from gradhooks.comm.cpu.arena import Arena
from tests.ranks import Ranks

SHAPES = {
    "even": lambda rank: [(40, 3), (), (7,)],
    "one rank has all": lambda rank: [(5,), (300, 300)] if rank == 1 else [],
    "several pieces": lambda rank: [(3,), (700 * (rank + 1), 1000), (2, 3)],
    "a row beyond a piece": lambda rank: [(1, 600_000)],
}


def parts_of(shapes, rank, device, dtype):
    generator = torch.Generator().manual_seed(rank)
    parts = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes(rank)]
    return [(part.t().contiguous().t() if part.dim() == 2 and rank else part).to(device) for part in parts]


def gathers(rank, world, device, choice, full=False):
    comm, device = Communicator(dist.group.WORLD), torch.empty(0, device=device).device
    comm.connect()
    channel = comm.gradient_channel(device, choice, 16)
    if full and rank == 1:
        Arena.empty = lambda *_, **__: None
    for shapes in SHAPES.values():
        for dtype in (torch.float32, torch.bfloat16):
            expected = [parts_of(shapes, each, device, dtype) for each in range(world)]
            parts = [[part * (each == rank) for part in own] for each, own in enumerate(expected)]
            channel.submit(lambda transport, parts=parts: transport.all_gather_uneven(parts), "parts").wait()
            torch.testing.assert_close(parts, expected, rtol=0, atol=0)
    for width in (1, 300_001):
        rows = torch.arange(world * width, dtype=torch.float64).view(world, width).to(device)
        out, mine = torch.empty_like(rows[0]), rows * (rank + 1)
        channel.submit(methodcaller("reduce_scatter", out, mine), "sums").wait()
        assert torch.equal(out, rows[rank] * (world * (world + 1) // 2))
        mine = rows * (torch.arange(world, device=device) == rank).view(-1, 1)
        channel.submit(methodcaller("all_gather_in_place", [mine]), "rows").wait()
        assert torch.equal(mine, rows)
    comm.close()
    return channel.transports[0].name


def test_on_the_collective_backends(run_on, device):
    assert run_on(3, gathers, "collective") == ["gloo" if device == "cpu" else "nccl"] * 3


@pytest.mark.parametrize(
    ("hosts", "full", "name"),
    [("0", False, "shared_memory"), ("0", True, "shared_memory"), ("{rank}", False, "tcp")],
)
def test_on_our_own_cpu_transports(hosts, full, name):
    with Ranks(3, {"GRADHOOKS_HOST_ID": hosts}) as ranks:
        assert ranks.run(gathers, "cpu", "auto", full) == [name] * 3
