"""Large embeddings travel in parts, and the result is the same."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradhooks
from tests.core.oracle import capture_steps, inner, no_sync, seeded, train_against_oracle

WORDS, WIDTH = 4200, 64


class Language(nn.Module):
    def __init__(self, tied=True, **table):
        super().__init__()
        self.table = nn.Embedding(WORDS, WIDTH, **table)
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, WORDS if tied else 5, bias=False)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, ids, lookup=None, project=True):
        x = self.body((lookup or (lambda net, ids: net.table(ids)))(self, ids))
        return self.head(x) / 8 if project else x


def tokens(rank, step, count=6):
    return torch.randint(9, (2, count), generator=seeded(rank, step))  # few words, so rows repeat


def value(model, rank, step, device, count=6, **kwargs):
    return model(tokens(rank, step, count).to(device), **kwargs).square().mean()


def plain(model, rank, step, device):
    value(model, rank, step, device).backward()


def uneven_lengths(model, rank, step, device):
    value(model, rank, step, device, count=1 + 3 * rank + step).backward()


def too_many_rows_on_one_rank(model, rank, step, device):
    value(
        model, rank, step, device, count=1100 if (rank, step) == (1, 2) else 6, project=step != 2
    ).backward()


def a_rank_without_the_head(model, rank, step, device):
    value(model, rank, step, device, project=(rank + step) % 2 == 0).backward()


def two_forwards(model, rank, step, device):
    sum(value(model, rank, step + part, device) for part in range(1 + (rank + step) % 2)).backward()


def two_backwards(model, rank, step, device):
    loss = value(model, rank, step, device)
    loss.backward(retain_graph=True)
    loss.backward()


def accumulation(model, rank, step, device):
    if step:
        with no_sync(model):
            plain(model, rank, step + 50, device)
    plain(model, rank, step, device)


def also_in_the_loss(model, rank, step, device):
    (value(model, rank, step, device) + inner(model).table.weight.square().mean() * rank).backward()


def two_lookups(model, rank, step, device):
    def lookup(net, ids):
        return net.table(ids.int()) + F.embedding(ids.flip(1), net.table.weight, padding_idx=3)

    value(model, rank, step, device, lookup=lookup).backward()


def checkpointed_lookup(model, rank, step, device):
    def lookup(net, ids):
        return checkpoint(net.table, ids, use_reentrant=False) if step else net.table(ids)

    value(model, rank, step, device, lookup=lookup).backward()


def autograd_grad_first(model, rank, step, device):
    loss = value(model, rank, step, device)
    (grad,) = torch.autograd.grad(loss, inner(model).table.weight, create_graph=True)
    assert grad[:9].abs().sum() > 0
    (loss + grad.square().sum()).backward()


def with_history(model, rank, step, device):
    value(model, rank, step, device).backward(create_graph=step % 2 == 1)


def under_autocast(model, rank, step, device):
    with torch.autocast(device, torch.bfloat16):
        loss = value(model, rank, step, device)
    loss.backward()


def with_hooks_on_the_table(model, rank, step, device):
    weight = inner(model).table.weight
    if step in (2, 3):
        with gradhooks.register_reduce_hook(weight, lambda p: p.grad.clamp_(-1e-4, 1e-4)):
            plain(model, rank, step, device)
    else:
        with weight.register_hook(lambda grad: grad.clamp(min=0)) if step == 5 else torch.enable_grad():
            plain(model, rank, step, device)


LOOPS = [
    plain,
    uneven_lengths,
    too_many_rows_on_one_rank,
    a_rank_without_the_head,
    two_forwards,
    two_backwards,
    accumulation,
    also_in_the_loss,
    two_lookups,
    checkpointed_lookup,
    autograd_grad_first,
    with_history,
    under_autocast,
    with_hooks_on_the_table,
]


def _exact(rank, world, device, loop):
    for tied, transport in [(True, "auto"), (True, "collective"), (True, "tcp"), (False, "auto")]:
        splits = []

        def watched(model, rank, step, device, splits=splits):
            loop(model, rank, step, device)
            splits += [bucket.split for bucket in model.plan.buckets] if hasattr(model, "plan") else []

        config = {"transport": transport}
        train_against_oracle(
            rank,
            world,
            device,
            watched,
            lambda t=tied: Language(t, padding_idx=0),
            config,
            6,
            atol=1e-6,
            rtol=1e-4,
        )
        assert ("tied" if tied else "rows") in splits


@pytest.mark.parametrize("loop", LOOPS)
def test_the_split_is_exact(run_on, loop):
    run_on(2, _exact, loop)


def _traffic(rank, world, make, config=None, loop=plain):
    model = gradhooks.DataParallel(make(), config=config)
    records = capture_steps(model)
    for step in range(6):
        model.zero_grad()
        loop(model, rank, step, "cpu")
    return model.plan, records[-1]


def test_a_tied_tables_dense_part_leaves_first_and_only_its_rows_late(run):
    plan, record = run(3, _traffic, Language)[0]
    assert (plan.buckets[0].names, plan.buckets[0].split) == (("table.weight",), "tied")
    assert record["buckets"][0]["launched"] < record["buckets"][1]["ready"]
    assert record["extra_bytes"] == 12 * (WIDTH * 4 + 8)


def _untied():
    return Language(tied=False)


def test_an_untied_table_sends_only_rows(run):
    _, record = run(2, _traffic, _untied)[0]
    assert (
        sum(bucket["bytes"] for bucket in record["buckets"]) + record["extra_bytes"] < WORDS * WIDTH * 4 / 10
    )


def _by_frequency():
    return Language(scale_grad_by_freq=True)


def _half():
    return Language().bfloat16()


def _long(model, rank, step, device):
    value(model, rank, step, device, count=1100, project=False).backward()


@pytest.mark.parametrize(
    "arguments",
    [
        (_by_frequency,),
        (_half,),
        (Language, {"strategy": {"split_embeddings": False}}),
        (Language, {"strategy": {"name": "size"}}),
        (Language, None, _long),
        (_untied, None, accumulation),
    ],
)
def test_the_plain_path_is_used_where_a_split_would_be_inexact_or_slow(run, arguments):
    plan, record = run(2, _traffic, *arguments)[0]
    assert not any(bucket.split for bucket in plan.buckets) and record["extra_bytes"] == 0
