"""What the tests of the compact hop share: a model, an oracle that shows any lost bit, and a forced plan."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch
from torch import nn

from gradhooks.planning import planner
from tests.core.oracle import seeded

WORDS, WIDTH = 4200, 64


class Mixed(nn.Module):
    """Under autocast its linear layers' gradients are 16-bit values. Its gain's and its table's are not."""

    def __init__(self, tied=False):
        super().__init__()
        self.table = nn.Embedding(WORDS, WIDTH)
        self.first, self.expert, self.second = nn.Linear(WIDTH, 77), nn.Linear(77, 77), nn.Linear(77, WIDTH)
        self.gain = nn.Parameter(torch.ones(77))
        self.head = nn.Linear(WIDTH, WORDS if tied else 5, bias=False)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, ids, expert=True):
        x = self.table(ids)
        hidden = self.first(x).float().tanh() * self.gain
        hidden = self.expert(hidden) if expert else hidden
        return (self.head(x + self.second(hidden)).float() / 8).sin().mean()


def loss_of(model, key, device, dtype=torch.bfloat16, **options):
    """With no dtype, in float32. No word comes twice, so the order of a lookup's additions cannot matter."""
    ids = torch.randperm(WORDS, generator=seeded(*key))[:6].to(device)
    with torch.autocast(device, dtype, enabled=dtype is not None):
        return model(ids, **options)


def assert_exact_means(net, own, world):
    """Within a few roundings of float32, which is thousands of times closer than 16 bits would come."""
    for (name, parameter), grads in zip(net.named_parameters(), own, strict=True):
        assert (parameter.grad is None) == (not grads), name
        if grads := [grad.double().cpu() for grad in grads]:
            actual, mean = parameter.grad.double().cpu(), sum(grads) / world
            finite, size = mean.isfinite(), sum(map(torch.abs, grads)) / world
            torch.testing.assert_close(actual[~finite], mean[~finite], equal_nan=True)
            # The parts of a split table are rounded apart, and may cancel.
            floor = size[finite].max() if name == "table.weight" and finite.any() else 1e-37
            assert ((actual - mean).abs() <= 2**-21 * (size + floor))[finite].all(), name


@contextmanager
def always_compact(dtype="bfloat16"):
    """Every plan sends all its float32 buckets by the compact hop, whether or not their gradients fit."""
    make_plan = planner.make_plan

    def make_compact_plan(config, parameters, link=None):
        plan, dtypes = make_plan(config, parameters, link), {p.name: p.dtype for p in parameters}
        buckets = [
            replace(bucket, compact=dtype)
            if dtypes[bucket.names[0]] == "float32" and bucket.split != "rows"
            else bucket
            for bucket in plan.buckets
        ]
        return replace(plan, buckets=tuple(buckets))

    with mock.patch.object(planner, "make_plan", make_compact_plan):
        yield
