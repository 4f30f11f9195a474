"""`model.weighted`: ranks and micro-batches of any sizes give the gradient of one large batch."""

import copy
import math
import random
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradhooks


class Net(nn.Module):
    def __init__(self, rows=50, sparse=False):
        super().__init__()
        self.table, self.layer = nn.Embedding(rows, 8, sparse=sparse), nn.Linear(8, 8)
        self.head, self.ignored = nn.Linear(8, 5), nn.Linear(8, 8)

    def forward(self, ids, poison=1.0):
        x = checkpoint(self.layer, self.table(ids) * poison, use_reentrant=True).tanh()
        return F.cross_entropy(self.head(x), ids % 5)


def make(device, config=None, **options):
    torch.manual_seed(0)
    net = Net(**options).to(device, torch.float64)
    return gradhooks.DataParallel(net, config=config), copy.deepcopy(net)


def check(model, plain, tolerance=1e-11):
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        ours, theirs = (
            p.grad.to_dense() if p.grad is not None else torch.zeros_like(p) for p in (ours, theirs)
        )
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def random_loops(rank, world, device, seed, options):
    rng = random.Random(seed)
    model, plain = make(device, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(30):
        local, on_device = rng.random() < 0.7, rng.random() < 0.5
        shared = rng.randint(1, 3)
        sizes = [
            [rng.choice([0, 1, 3, 40]) for _ in range(rng.randint(1, 3) if local else shared)]
            for _ in range(world)
        ]
        batches = [
            [torch.tensor(rng.choices(range(50), k=n), dtype=torch.long) for n in own] for own in sizes
        ]
        for number, ids in enumerate(batches[rank], start=1):
            with model.no_sync() if local and number < len(batches[rank]) else nullcontext():
                # A batch to be skipped is all NaN.
                loss = model(ids.to(device)) if len(ids) else model(torch.arange(2, device=device), math.nan)
                loss = model.weighted(loss, torch.tensor(len(ids), device=device) if on_device else len(ids))
                assert math.isfinite(float(f"{loss:.3f}"))
                loss.backward()
        plain.zero_grad()
        if len(everything := torch.cat([ids for own in batches for ids in own])):
            plain(everything.to(device)).backward()
        check(model, plain)
        how = rng.choice(["none", "zero", "data"])
        if rng.random() < 0.5:
            optimizer.param_groups[0]["lr"] = 1e-30
            optimizer.step()
        for parameter in model.parameters() if how == "data" else ():
            if parameter.grad is not None:
                (parameter.grad if parameter.grad.is_sparse else parameter.grad.data).zero_()
        if how != "data":
            model.zero_grad(set_to_none=how == "none")
    return model.stats()["nonfinite"]


@pytest.mark.parametrize(
    ("world", "options"), [(1, {}), (2, {"rows": 20_000}), (3, {}), (2, {"sparse": True})], ids=str
)
def test_random_loops_give_the_gradient_of_one_large_batch(run_on, world, options):
    for seed in range(2):
        assert run_on(world, random_loops, seed, options) == [0] * world


def other_parameters(rank, world, device):
    """A second wrapper, one on a group of its own, an ignored layer and a bare parameter."""
    torch.manual_seed(0)
    parts = nn.ModuleList(nn.Linear(3, 3) for _ in range(5)).to(device, torch.float64)
    plain, first = copy.deepcopy(parts), nn.Sequential(*parts[:2])
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        first, ["1.weight", "1.bias"]
    )
    model = gradhooks.DataParallel(first)
    second, third = (
        gradhooks.DataParallel(parts[2]),
        gradhooks.DataParallel(parts[3], process_group=dist.new_group()),
    )
    for step in range(3):
        data = [
            [torch.randn(1 + step + 3 * r + m, 3, dtype=torch.float64).to(device) for m in range(2)]
            for r in range(world)
        ]
        parts.zero_grad()
        plain.zero_grad()
        for x in data[rank]:
            model.weighted(parts[4](third(second(model(x)))).square().mean(), len(x)).backward()
        for parameter in (*parts[1].parameters(), *parts[4].parameters()):
            dist.all_reduce(parameter.grad)
            parameter.grad /= world
        nn.Sequential(*plain)(torch.cat([x for own in data for x in own])).square().mean().backward()
        check(parts, plain)


def test_every_parameter_that_the_loss_reaches_gets_the_same_weights(run_on):
    run_on(2, other_parameters)


def skips_and_sums(rank, world, device):
    model, plain = make(device)
    ids = torch.arange(9, device=device)
    plain(ids).backward()
    model.weighted(model(ids) if rank else torch.tensor(math.nan, device=device), 9 * rank).backward()
    check(model, plain)

    model.zero_grad()
    mine = ids[:2] if rank == 0 else ids[2:]
    losses = [model.weighted(model(part), len(part)) for part in (mine[:1], mine[1:])]
    torch.amp.GradScaler(device, init_scale=1.0).scale(sum(losses)).backward()
    check(model, plain)

    loss = model.module.head.bias.sum()
    assert torch.autograd.grad(model.weighted(loss, 7), model.module.head.bias)[0].tolist() == [1] * 5
    with torch.no_grad():
        assert model.weighted(loss, 7) == loss and model.weighted(loss * math.nan, 0) == 0


def test_a_rank_with_no_forward_a_sum_of_losses_and_autograd_grad(run_on):
    run_on(2, skips_and_sums)


def never_cleared(rank, world, device):
    """A trainable layer that is in no optimizer keeps adding up, and must not disturb the count."""
    model, plain = make(device)
    for step in range(6):
        sizes = [1 + (7 * step + 5 * each) % 9 for each in range(world)]
        for net in (model.module, plain):
            net.table.zero_grad()
            net.head.zero_grad()
        model.weighted(model(torch.arange(sizes[rank], device=device)), sizes[rank]).backward()
        plain(torch.cat([torch.arange(size, device=device) for size in sizes])).backward()
        check(model.module.head, plain.head)
        assert model.module.layer.weight.grad.abs().max() < 10


def test_gradients_that_are_never_cleared(run_on):
    run_on(2, never_cleared)


def half_precision(rank, world, device):
    net = nn.Linear(1, 1, bias=False).to(device, torch.float16)
    model = gradhooks.DataParallel(net)
    for _ in range(2):
        model.zero_grad()
        for number, count in enumerate([100_000, 300_000 * (rank + 1)]):
            with nullcontext() if number else model.no_sync():
                x = torch.full((1,), 8.0 * (rank + 1), device=device, dtype=torch.float16)
                model.weighted(model(x).sum(), torch.tensor(count, device=device)).backward()
        assert net.weight.grad.item() == pytest.approx((4 * 8 + 7 * 16) / 11, rel=3e-3)


def test_large_counts_do_not_overflow_float16_even_in_the_first_step(run_on):
    run_on(2, half_precision)


def joined(rank, world, device):
    model, plain = make(device)
    with model.join():
        for step in range(1 + 2 * rank):
            model.zero_grad()
            plain.zero_grad()
            sizes = [2 + each + step for each in range(world) if step < 1 + 2 * each]
            ids = torch.arange(2 + rank + step, device=device)
            model.weighted(model(ids), len(ids)).backward()
            plain(torch.cat([torch.arange(size, device=device) for size in sizes])).backward()
            check(model, plain)


def test_a_rank_that_has_joined_counts_for_nothing(run_on):
    run_on(3, joined)


def misuse(rank, world, device):
    model, plain = make(device)
    ids = torch.arange(4, device=device)
    for _ in range(2):  # before and after the first weighted step
        model.zero_grad()
        with pytest.raises(gradhooks.MismatchError, match="weighted on rank 1 and not on rank 0"):
            (model.weighted(model(ids), 4) if rank else model(ids)).backward()
        model.zero_grad()
        plain.zero_grad()
        model.weighted(model(ids), 4).backward()
        plain(ids).backward()
        check(model, plain)

    for combine in (torch.add, lambda a, b: b + 2 * a, lambda *both: torch.autograd.backward(both)):
        with pytest.raises(gradhooks.UnsupportedError, match="Put the term inside"):
            combine(model.weighted(model(ids), 4), model.module.head.bias.sum())
    for order in ([True, False], [False, True]):
        model.zero_grad()
        with pytest.raises(gradhooks.UnsupportedError, match="a weighted and an unweighted backward"):
            for number, weighted in enumerate(order):
                with nullcontext() if number else model.no_sync():
                    (model.weighted(model(ids), 4) if weighted else model(ids)).backward()
    for count in (-1, math.nan, "4", torch.ones(2), None):
        with pytest.raises(ValueError, match="one count of 0 or more"):
            model.weighted(model(ids), count)
    with pytest.raises(ValueError, match="a loss of one value"):
        model.weighted(torch.ones(2), 2)


def test_misuse_is_named(run_on):
    run_on(2, misuse)


def syncs(rank, world):
    model, _ = make("cuda")
    ids, count = torch.arange(4, device="cuda"), torch.tensor(4, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in range(4):
            for number in range(3):
                with nullcontext() if number else model.no_sync():
                    model.weighted(model(ids), count if step else 4).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=step < 2)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_a_count_on_the_device_never_syncs_the_host(run_nccl):
    run_nccl(2, syncs)


class WeighsItself(Net):
    """As a LightningModule's training step does."""

    def forward(self, ids):
        loss = super().forward(ids)
        return {"loss": self.wrappers[0].weighted(loss, len(ids)) * 1, "plain": loss}


def in_forward_or_compiled(rank, world, device):
    model, plain = make(device)
    torch.manual_seed(0)
    net = WeighsItself().to(device, torch.float64)
    net.wrappers = [inner := gradhooks.DataParallel(net)]
    compiled = torch.compile(lambda ids: model.weighted(model(ids), len(ids)) * 1, backend="eager")
    for wrapper, loss_of in ((inner, lambda ids: inner(ids)["loss"]), (model, compiled)):
        for _ in range(2):
            wrapper.zero_grad()
            plain.zero_grad()
            for size in (2 + rank, 7):
                loss_of(torch.arange(size, device=device)).backward()
            sizes = [size for each in range(world) for size in (2 + each, 7)]
            plain(torch.cat([torch.arange(size, device=device) for size in sizes])).backward()
            check(wrapper, plain)


def test_inside_the_wrappers_forward_and_inside_a_compiled_function(run_on):
    run_on(2, in_forward_or_compiled)


def one_rank_raises(rank, world, device):
    model, plain = make(device)
    for step in range(12):
        sizes = [4 ** (step % 3) + each for each in range(world)]
        model.zero_grad()
        plain.zero_grad()
        loss = model.weighted(model(torch.arange(sizes[rank], device=device)), sizes[rank])
        if step % 2:
            handle = model.module.table.weight.register_hook(lambda grad: 1 / rank and None)
            with handle, pytest.raises((ZeroDivisionError, gradhooks.BackwardError)):
                loss.backward()
            model._gradhooks.group_reducer.await_failed_backward()
            continue
        loss.backward()
        plain(torch.cat([torch.arange(size, device=device) for size in sizes])).backward()
        check(model, plain)


def test_the_loop_goes_on_after_a_backward_that_raised(run_on):
    run_on(2, one_rank_raises)


def others_synchronise_alone(rank, world, device):
    """A second wrapper and a DDP reduce each micro-batch, while the one that weights does not."""
    for kind in (gradhooks.DataParallel, nn.parallel.DistributedDataParallel):
        torch.manual_seed(0)
        parts = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).to(device, torch.float64)
        plain, model, other = copy.deepcopy(parts), gradhooks.DataParallel(parts[1]), kind(parts[0])
        data = [torch.randn(2 + 30 * each, 3, dtype=torch.float64).to(device) for each in range(world)]
        for number, x in enumerate(data[rank].chunk(2)):
            with nullcontext() if number else model.no_sync():
                model.weighted(model(other(x)).square().mean(), len(x)).backward()
        plain(torch.cat(data)).square().mean().backward()
        check(parts, plain)


def test_other_wrappers_may_synchronise_when_this_one_does_not(run_on):
    run_on(2, others_synchronise_alone)


COUNTS = [(10, 3), (11, 200), (1, 100), (3, 0)]  # for each step, on each rank


def _late_leaf(rank, world, device, kind):
    model = gradhooks.DataParallel(nn.Linear(1, 1).to(device))
    leaf = torch.zeros((), device=device, requires_grad=True)
    leaf = leaf if kind == "a plain tensor" else nn.Parameter(leaf.detach())
    for step, counts in enumerate(COUNTS):
        model.zero_grad()
        leaf.grad, loss = None, model(torch.ones(1, device=device)).sum()
        if step and kind == "inside a reentrant checkpoint":
            loss = checkpoint(lambda loss: loss + leaf * (1 + rank), loss, use_reentrant=True)
        elif step:
            loss = loss + leaf * (1 + rank)
        model.weighted(loss, counts[rank]).backward()
        if step:
            dist.all_reduce(total := torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.clone())
            assert total.item() / world == pytest.approx((counts[0] + 2 * counts[1]) / sum(counts))


@pytest.mark.parametrize("kind", ["a parameter", "a plain tensor", "inside a reentrant checkpoint"])
def test_whatever_joins_the_loss_later_gets_the_weighted_mean(run_on, kind):
    run_on(2, _late_leaf, kind)


def _optimizers_out_of_step(rank, world, device, slow, set_to_none):
    """One optimizer steps after each backward, and the other after every second."""
    model = gradhooks.DataParallel(nn.Linear(1, 1).to(device))
    extra = nn.Parameter(torch.zeros((), device=device))
    groups = {"bias": [model.module.bias], "outside": [extra], "model": list(model.parameters())}
    others = [p for p in (*model.parameters(), extra) if all(p is not each for each in groups[slow])]
    seldom, often = torch.optim.SGD(groups[slow], 0.1), torch.optim.SGD(others, 0.1)
    with pytest.raises(gradhooks.UnsupportedError, match="has the wrong size"):
        for step, counts in enumerate(COUNTS):
            model.weighted(model(torch.ones(1, device=device)).sum() + extra, counts[rank]).backward()
            for optimizer in (often, seldom) if step % 2 else (often,):
                optimizer.step()
                optimizer.zero_grad(set_to_none)
    return step


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("slow", ["bias", "outside", "model"])
def test_a_step_on_a_gradient_from_another_span_than_the_count_is_refused(run_on, slow, set_to_none):
    assert run_on(2, _optimizers_out_of_step, slow, set_to_none) == [1, 1]


def _adversaries(rank, world, device, set_to_none):
    torch.manual_seed(0)
    plain = [nn.Linear(1, 1).to(device, torch.float64) for _ in range(2)]
    wrapped = [gradhooks.DataParallel(copy.deepcopy(net)) for net in plain]
    for maker, critic in (plain, wrapped):
        optimizers = [torch.optim.SGD(net.parameters(), 0.1) for net in (maker, critic)]
        for counts in COUNTS[:3]:
            batches = [torch.full((n, 1), 1.0 + r, device=device).double() for r, n in enumerate(counts)]
            x = torch.cat(batches) if maker is plain[0] else batches[rank]
            for net, optimizer in zip((maker, critic), optimizers, strict=True):
                optimizer.zero_grad(set_to_none)
                loss = critic(maker(x) if net is maker else maker(x).detach()).square().mean()
                (loss if maker is plain[0] else net.weighted(loss, len(x))).backward()
                optimizer.step()
    torch.testing.assert_close(*([p for net in nets for p in net.parameters()] for nets in (wrapped, plain)))


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_left_over_gradient_that_no_optimizer_uses_is_no_error(run_on, set_to_none):
    run_on(2, _adversaries, set_to_none)
