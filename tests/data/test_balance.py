"""How even the ranks' costs are, against a search of all divisions and against bounds."""

import itertools
import random

import numpy as np
import pytest
import torch

from gradhooks.data import BatchSampler


def slowest_rank(shares, lengths, padded):
    def tokens(micro_batch):
        own = [lengths[sample] for sample in micro_batch]
        return len(own) * max(own) if padded else sum(own)

    return max(sum(map(tokens, share)) for share in shares)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_the_slowest_rank_against_the_best_of_all_divisions(as_rank, seed, padded):
    draw = random.Random(seed)
    world, lengths = draw.randint(2, 3), [draw.randint(0, 12) ** 2 for _ in range(draw.randint(3, 7))]
    sampler = BatchSampler(len(lengths), len(lengths), lengths=lengths, padded=padded)
    ours = slowest_rank([as_rank(sampler, rank, world) for rank in range(world)], lengths, padded)

    best = min(
        slowest_rank([[np.flatnonzero(np.equal(owners, r))] for r in range(world)], lengths, padded)
        for owners in itertools.product(range(world), repeat=len(lengths))
        if len(set(owners)) == world
    )
    assert ours == best if padded else ours <= best * 4 / 3


@pytest.mark.parametrize(
    ("padded", "accumulation", "gain"), [(False, 1, 1.25), (False, 4, 1.25), (True, 1, 3.5), (True, 4, 2.5)]
)
def test_log_normal_lengths_on_four_ranks(as_rank, padded, accumulation, gain):
    lengths = np.random.default_rng(0).lognormal(np.log(150), 0.9, 6400).clip(1, 2048).astype(int)

    def total(**options):
        sampler = BatchSampler(6400, 64, accumulation=accumulation, **options)
        shares = [as_rank(sampler, rank, 4) for rank in range(4)]
        steps = ([s[at : at + accumulation] for s in shares] for at in range(0, len(sampler), accumulation))
        return sum(slowest_rank(step, lengths, padded) for step in steps)

    assert total() / total(lengths=lengths, padded=padded) > gain


@pytest.mark.parametrize("kind", [list, tuple, torch.tensor, np.float32, np.uint8])
def test_lengths_of_any_type_give_the_same_shares(as_rank, kind):
    sampler = BatchSampler(5, 5, shuffle=False, lengths=kind([100, 250, 90, 200, 80]), padded=True)
    assert sorted(as_rank(sampler, rank, 2) for rank in range(2)) == [[[0, 2, 4]], [[1, 3]]]
