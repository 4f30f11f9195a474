"""Random models and schedules, different on each rank, against the oracle."""

import random

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.core.oracle import WIDE, inner, no_sync, seeded, train_against_oracle

STRATEGIES = [
    {"name": "auto", "bucket_size": "8 KiB"},
    {"name": "size", "bucket_size": "80 KiB"},
    {"name": "per_parameter"},
    {"name": "single"},
    {"name": "layer"},
]
WORDS = 2048


class RandomNet(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        self.table = nn.Embedding(WORDS, WIDE, padding_idx=rng.choice([None, 0]), sparse=rng.random() < 0.2)
        widths = [rng.choice([2, WIDE]) for _ in range(rng.randint(2, 5))]
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(WIDE, w), nn.Linear(w, WIDE)) for w in widths)
        self.layers[0][0].requires_grad_(rng.random() < 0.7)
        self.ties = rng.random() < 0.6

    def forward(self, x, ids, program, project):
        x = self.run(x if ids is None else x + self.table(ids), program)
        return x @ self.table.weight.T if project and self.ties else x

    def run(self, x, program):
        for item in program:
            if isinstance(item, int):
                x = self.layers[item % len(self.layers)](x).tanh()
            else:
                x = checkpoint(lambda y, body=item[1]: self.run(y * 1, body), x, use_reentrant=item[0])
        return x


def random_program(rng, depth=2, reentrant=None):
    def block():
        kind = rng.random() < 0.5 if reentrant is None else reentrant
        return kind, random_program(rng, depth - 1, kind)

    return [block() if depth and rng.random() < 0.3 else rng.randrange(5) for _ in range(rng.randint(0, 3))]


def _random_job(rank, world, device, seed):
    def step(model, rank, step, device):
        # Ranks must agree only on the number of synchronised backwards.
        synchronised = random.Random(hash((seed, step))).randint(1, 2)
        rng = random.Random(hash((seed, step if seed % 3 else 0, rank)))

        def value():
            generator = seeded(rng.getrandbits(30), step)
            rows = rng.randint(1, 4)
            x = torch.randn(rows, WIDE, generator=generator).to(device).requires_grad_()
            ids = torch.randint(6, (rows,), generator=generator).to(device) if rng.random() < 0.8 else None
            program = random_program(rng)
            target = inner(model) if ids is not None and rng.random() < 0.2 else model
            return target(x, ids, program, rng.random() < 0.8).square().mean()

        for _ in range(synchronised):
            with no_sync(model):
                for _ in range(rng.choice([0, 0, 0, 1, 2])):
                    value().backward()
            if rng.random() < 0.2:
                with torch.no_grad():
                    value()
            sum(value() for _ in range(rng.randint(1, 2))).backward()

    rng = random.Random(seed)
    transport = rng.choice(["auto", "collective", "tcp"])
    strategy = STRATEGIES[0] if rng.random() < 0.4 else rng.choice(STRATEGIES)
    config = {"strategy": strategy, "transport": transport, "overlap": rng.random() < 0.9}
    train_against_oracle(rank, world, device, step, lambda: RandomNet(seed), config, 5, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("world", [2, 3, 4])
@settings(
    max_examples=8, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(seed=st.integers(0, 1 << 30))
def test_random_programs_give_the_mean(run, world, seed):
    run(world, _random_job, "cpu", seed)


def _several_jobs(rank, world, device):
    for seed in range(12):
        _random_job(rank, world, device, seed)


def test_random_programs_on_each_device(run_on):
    run_on(2, _several_jobs)
