"""Large embeddings travel in parts, and the result is the same."""

import tempfile
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradhooks
from gradhooks.plan import BucketPlan, Plan
from gradhooks.planning import planner
from gradhooks.reducer import fast_paths
from gradhooks.strategies import Link
from tests.core.oracle import capture_steps, inner, no_sync, seeded, train_against_oracle, transports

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


@contextmanager
def split_from_the_start(net, mode, **config):
    """A config whose pinned plan splits `net.table`, whatever the link."""
    others = tuple(name for name, _ in net.named_parameters() if name != "table.weight")
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        Plan("auto", (BucketPlan(("table.weight",), 0, mode), BucketPlan(others[::-1], 0))).save(file.name)
        yield config | {"strategy": {"plan": file.name, **config.get("strategy", {})}}


@contextmanager
def measuring(link):
    """The planner takes the link to be this one, and the plan that it makes wins its trial."""
    with (
        mock.patch.object(planner.Planner, "_link", return_value=link),
        mock.patch.object(planner, "winner", return_value=0),
    ):
        yield


SLOW_LINK, FAST_LINK = Link(0.01, 2e-5, 0.01), Link(0.01, 1e-9, 0.01)


def unhurried(net):
    """Its backward takes long enough for the table's dense part to gain by leaving early."""
    net.body[0].bias.register_hook(lambda _: time.sleep(0.01))
    return net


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


def with_a_hook_on_the_accumulator(model, rank, step, device):
    node = torch.autograd.graph.get_gradient_edge(inner(model).table.weight).node
    with node.register_prehook(lambda grads: (grads[0] * 0.5,)):
        plain(model, rank, step, device)


def backward_inside_autocast(model, rank, step, device):
    with torch.autocast(device, torch.bfloat16):
        with torch.autocast(device, enabled=False):
            loss = value(model, rank, step, device)
        loss.backward()


LOOPS = [
    with_a_hook_on_the_accumulator,
    backward_inside_autocast,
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
    for tied, transport in [*((True, transport) for transport in transports(device)), (False, "auto")]:

        def make(tied=tied):
            return Language(tied, padding_idx=0)

        with split_from_the_start(make(), "tied" if tied else "rows", transport=transport) as config:
            train_against_oracle(rank, world, device, loop, make, config, 6, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("loop", LOOPS)
def test_the_split_is_exact(run_on, loop):
    run_on(2, _exact, loop)


def _across_plans(rank, world, device, tied):
    splits = set()

    def watched(model, rank, step, device):
        uneven_lengths(model, rank, step, device)
        splits.add(model.plan.buckets[0 if tied else -1].split if hasattr(model, "plan") else None)
        torch.get_device_module(device).synchronize()

    with measuring(SLOW_LINK):
        train_against_oracle(
            rank, world, device, watched, lambda: unhurried(Language(tied)), None, 22, atol=1e-6, rtol=1e-4
        )
    return splits


@pytest.mark.parametrize("tied", [True, False])
def test_the_mean_holds_while_a_split_plan_and_a_whole_one_take_turns(run_on, tied):
    assert run_on(2, _across_plans, tied) == [{None, "tied" if tied else "rows"}] * 2


def _traffic(rank, world, make, config=None, loop=plain, link=SLOW_LINK):
    model = gradhooks.DataParallel(unhurried(make()), config=config)
    records = capture_steps(model)
    with measuring(link):
        for step in range(25):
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
        (Language, None, plain, FAST_LINK),
        (_untied, None, accumulation),
    ],
)
def test_the_plain_path_is_used_where_a_split_would_be_inexact_or_slow(run, arguments):
    plan, record = run(2, _traffic, *arguments)[0]
    assert not any(bucket.split for bucket in plan.buckets) and record["extra_bytes"] == 0


def _walks(rank, world, link):
    """For each step, whether its forward walked the graph."""
    model, walked = gradhooks.DataParallel(unhurried(Language())), []
    with measuring(link), mock.patch.object(fast_paths, "walk", wraps=fast_paths.walk) as walk:
        for step in range(24):
            walk.reset_mock()
            model.zero_grad()
            plain(model, rank, step, "cpu")
            walked.append(walk.called)
    return [step for step, did in enumerate(walked) if did and not 10 <= step < 20]


def test_the_graph_is_walked_only_to_profile_or_to_split(run):
    assert run(2, _walks, FAST_LINK)[0] == [*range(2, 9)]
    assert run(2, _walks, SLOW_LINK)[0] == [*range(2, 9), *range(20, 24)]
