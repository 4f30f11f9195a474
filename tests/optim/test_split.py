"""Which values each rank owns."""

import random

import pytest
import torch

from gradhooks.bench import workloads
from gradhooks.sharded.split import split_evenly


def test_shares_and_their_boxes_cover_any_tensor_once():
    rng = random.Random(0)
    for _ in range(300):
        order = rng.sample(range(dims := rng.randint(1, 4)), dims)
        shape = [rng.choice([1, 2, 3, 8, 12]) for _ in order]
        tensor, world = torch.arange(torch.Size(shape).numel()).view(shape).permute(order), rng.randint(2, 9)
        split = split_evenly(tensor.shape, tensor.stride(), world, rng.random() < 0.2)
        shares = [split.share_of(tensor, rank) for rank in range(world)]
        assert torch.cat(shares).tolist() == list(range(tensor.numel()))
        rebuilt = torch.zeros_like(tensor)
        for rank, share in enumerate(shares):
            assert share.view(split.shape_of_share(rank)).dim() == dims
            for box in split.boxes(rank):
                where = tuple(slice(start, start + size) for start, size in zip(*box, strict=True))
                rebuilt[where] += split.box_in(share.clone(), rank, box) + 1
        assert torch.equal(rebuilt, tensor + 1)


@pytest.mark.parametrize("workload", ["gpt2", "resnet18"])
def test_real_models_balance_on_many_ranks(workload):
    with torch.device("meta"):
        stacked_experts = torch.empty(8, 1024, 1024)
        parameters = [*workloads.build(workload).parameters(), stacked_experts]
    for world in (2, 3, 8, 64, 512):
        chunks = sum(split_evenly(p.shape, p.stride(), world, False).chunk for p in parameters)
        assert chunks * world <= 1.03 * sum(p.numel() for p in parameters)


def test_many_small_tensors_balance_too():
    with torch.device("meta"):
        parameters = list(workloads.build("tensors").parameters())
    for world in (2, 3, 8, 64, 128):
        chunks = sum(split_evenly(p.shape, p.stride(), world, False).chunk for p in parameters)
        assert chunks * world <= 1.1 * sum(p.numel() for p in parameters)
