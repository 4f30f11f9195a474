"""`optimizer.shard`: the user's optimizer steps a share, and ends with the unsharded weights."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import gradhooks
from tests.optim.support import OVERLAP, SHARD, Pair, adamw, assert_same, batch, make_net, state_bytes
from tests.ranks import Ranks

OPTIMIZERS = sorted(
    name
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and kind is not torch.optim.Optimizer
)
OPTIONS = {
    "SGD": [{"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, {"fused": True}],
    "Adam": [{"amsgrad": True, "foreach": True}, {"fused": True}],
    "RMSprop": [{"centered": True, "momentum": 0.5}],
    "Adagrad": [{"initial_accumulator_value": 0.1}],
}


def every_optimizer(rank, world, device, config):
    refused = []
    for name in OPTIMIZERS:
        for options in [{}, *OPTIONS.get(name, ())]:

            def make(net, name=name, options=options):
                chosen = {
                    "Muon": [p for p in net.parameters() if p.dim() == 2],
                    "SparseAdam": [net.table.weight],
                }
                return getattr(torch.optim, name)(chosen.get(name, net.parameters()), lr=0.01, **options)

            pair = Pair(rank, world, device, make, config, sparse=name == "SparseAdam")
            if name == "LBFGS":
                with pytest.raises(gradhooks.UnsupportedError, match=r"LBFGS, which works out its step"):
                    pair.optimizer.step(pair.backward)
                refused.append(name)
                continue
            pair.train(2).train(1, spare=True).train(1).check()
            pair.check_state()
    return refused


@pytest.mark.parametrize(("world", "config"), [(2, SHARD), (3, OVERLAP)], ids=["2", "3-overlap"])
def test_each_optimizer_of_torch_gives_the_unsharded_weights_or_is_refused(run_on, world, config):
    assert run_on(world, every_optimizer, config, timeout=200) == [["LBFGS"]] * world


def through_gloo(rank, world):
    for kind in (torch.optim.Adam, torch.optim.Adafactor):
        config = OVERLAP | {"transport": "collective"}
        Pair(rank, world, "cpu", lambda net, kind=kind: kind(net.parameters()), config).train(3).check()


def test_through_gloo(run):
    run(3, through_gloo)


def a_full_loop(rank, world, device, config):
    """Groups, a scheduler, clipping in a step hook, accumulation, a closure, EMA, thawing and a new group."""

    def make(net):
        net.norm.requires_grad_(False)
        matrices = [(n, p) for n, p in net.named_parameters() if p.dim() == 2 and "table" not in n]
        rest = [(n, p) for n, p in net.named_parameters() if p.dim() in (0, 1)]
        groups = [{"params": rest, "weight_decay": 0}, {"params": [("table", net.table.weight)], "lr": 0.02}]
        adam = torch.optim.AdamW(groups, lr=0.01)
        every = lambda: [p for group in adam.param_groups for p in group["params"]]  # noqa: E731
        adam.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(every(), 0.01) * 0 or None)
        return adam, torch.optim.Adafactor(matrices)

    pair = Pair(rank, world, device, make, config)
    sides = [(pair.net, pair.optimizer), (pair.plain, pair.plain_optimizer)]
    schedules = [torch.optim.lr_scheduler.LambdaLR(both[0], lambda step: step / 3) for _, both in sides]
    averages = [torch.optim.swa_utils.AveragedModel(net) for net, _ in sides]
    for step in range(7):
        for net, both in sides:
            net.zero_grad(set_to_none=step % 2 == 0)
            net.norm.requires_grad_(step >= 3)
            if step == 4:
                both[0].add_param_group({"params": [("conv", net.conv.weight)], "initial_lr": 0.01})
        with pair.model.no_sync():
            pair.backward(spare=step == 2)
        pair.backward()
        for (net, both), schedule, average in zip(sides, schedules, averages, strict=True):
            assert both[0].step(lambda: 7) == 7
            both[1].step()
            if step < 4:
                schedule.step()
            average.update_parameters(net)
        assert_same([p.grad for p in pair.net.parameters()], [p.grad for p in pair.plain.parameters()])
    pair.check()
    assert_same(*(average.state_dict() for average in averages))
    for ours, theirs in zip(pair.optimizer, pair.plain_optimizer, strict=True):
        assert_same(ours.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize("config", [SHARD, OVERLAP], ids=["at once", "overlap"])
def test_the_rest_of_the_loop_works_as_before(run_on, config):
    run_on(3, a_full_loop, config)


def closure_runs_backward(rank, world, device):
    pair = Pair(rank, world, device, adamw)
    for _ in range(3):
        pair.plain_optimizer.zero_grad()
        pair.optimizer.step(closure=lambda: (pair.optimizer.zero_grad(), pair.backward()))
        pair.plain_optimizer.step()
    pair.check()


def test_a_closure_sees_the_whole_optimizer(run_on):
    run_on(2, closure_runs_backward)


def scaled(rank, world, device, fused):
    ends = []
    for config in ({}, SHARD):
        model = gradhooks.DataParallel(make_net(device, torch.float32), config=config)
        optimizer, scaler = adamw(model, fused=fused), torch.amp.GradScaler(device, init_scale=64.0)
        for step in range(4):
            optimizer.zero_grad()
            loss = model(batch(step, rank, device)) * (torch.inf if (step, rank) == (1, 1) else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 32
        ends.append([(p, p.grad) for p in model.parameters()])
    assert_same(*ends, tolerance=1e-5)


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_skips_and_unscales_as_before(run_on, fused):
    run_on(2, scaled, fused)


def held_state(rank, world, device):
    pair = Pair(rank, world, device, adamw).train(1, spare=True)
    share = state_bytes(pair.optimizer) / state_bytes(pair.plain_optimizer)
    saved = pair.optimizer.state_dict()
    fresh = adamw(pair.net)
    fresh.load_state_dict(saved)
    return share, state_bytes(fresh) / state_bytes(pair.plain_optimizer)


@pytest.mark.parametrize("world", [2, 3])
def test_no_rank_holds_much_more_than_its_part_even_just_after_a_load(run_on, world):
    assert max(map(max, run_on(world, held_state))) <= 1.1 / world


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                [momentum] = self.state[p].setdefault("history", [torch.zeros_like(p)])
                p.sub_(momentum.lerp(p.grad, 0.1).tanh(), alpha=group["lr"])
                momentum.lerp_(p.grad, 0.01)


class Preset(torch.optim.Adam):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.02)


class Clipping(torch.optim.Adam):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            nn.utils.clip_grad_norm_(parameter, 0.01)
        return super().step(closure)


class Prodigy(Lion):
    pass


def vouching(rank, world):
    def pair(kind, **keys):
        return Pair(
            rank, world, "cpu", lambda net: kind(net.parameters()), {"optimizer": {"shard": True, **keys}}
        )

    for kind in (Lion, Clipping):
        with pytest.raises(gradhooks.UnsupportedError, match=rf'optimizer.trust = \["{kind.__name__}"\]'):
            pair(kind).train(1)
    with pytest.raises(gradhooks.UnsupportedError, match="Prodigy, which works out its step from all"):
        pair(Prodigy, trust="Prodigy").train(1)
    with pytest.raises(gradhooks.UnsupportedError, match="shards its state itself"):
        pair(partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam)).train(1)
    for trusted in (
        pair(Preset),
        pair(Clipping, trust="Clipping"),
        pair(Lion, trust="tests.Lion"),
        pair(Lion, trust_elementwise=["Lion"]),
    ):
        trusted.train(3).check()
        assert_same(trusted.optimizer.state_dict()["state"], trusted.plain_optimizer.state_dict()["state"])
    other = nn.Linear(2, 2)  # no wrapper's, so any optimizer will do
    other(torch.ones(2)).sum().backward()
    Prodigy(other.parameters()).step()


def test_unknown_optimizers_are_refused_until_the_config_vouches(run):
    run(2, vouching)


def outside_and_rewrapped(rank, world, device):
    def make(net):
        net.loose = [nn.Parameter(torch.ones(3, device=device))]
        net.loose[0].grad = torch.ones(3, device=device)
        return torch.optim.AdamW([*net.parameters(), *net.loose], lr=0.01)

    pair = Pair(rank, world, device, make, OVERLAP).train(3)
    pair.model = gradhooks.DataParallel(pair.net, config=OVERLAP)
    pair.train(3)
    pair.optimizer, pair.plain_optimizer = adamw(pair.net), adamw(pair.plain)
    pair.train(2).check()
    assert_same(pair.net.loose, pair.plain.loose)
    twins = [copy.deepcopy(optimizer) for optimizer in (pair.optimizer, pair.plain_optimizer)]
    torch.testing.assert_close(*(twin.state_dict()["state"] for twin in twins))  # on the same devices


def test_parameters_outside_the_wrapper_a_new_wrapper_and_a_new_optimizer(run_on):
    run_on(2, outside_and_rewrapped)


def ranks_differ(rank, world):
    pair = Pair(rank, world, "cpu", adamw).train(1)
    pair.optimizer.param_groups[0]["lr"] = 0.01 * (rank + 1)
    with pytest.raises(
        gradhooks.MismatchError, match=r"learning rates are 0.01 on rank 0, but 0.02 on rank 1"
    ):
        pair.train(1)

    pair = Pair(rank, world, "cpu", adamw).train(1)
    pair.net.scale.grad = None if rank else pair.net.scale.grad
    with pytest.raises(gradhooks.MismatchError, match=r"gradients are 10 tensors .* on rank 0, but 9"):
        pair.optimizer.step()

    pair = Pair(rank, world, "cpu", adamw)
    with pair.model.no_sync():
        pair.backward()
    with pytest.raises(gradhooks.DriftError, match="step only after a synchronised backward"):
        pair.optimizer.step()
    for parameter in (p for p in pair.net.parameters() if p.grad is not None):
        parameter.grad = parameter.grad.contiguous() / world
        dist.all_reduce(parameter.grad)
    pair.optimizer.step()
    pair.plain_optimizer.step()
    pair.check()

    with pytest.raises(gradhooks.UnsupportedError, match="has joined"), pair.model.join():
        pair.train(1)


def test_ranks_that_would_take_different_steps_are_told(run):
    run(2, ranks_differ)


def one_rank_strays(rank, world, how):
    pair = Pair(rank, world, "cpu", adamw, sparse=how == "raises")
    pair.backward()
    if how == "raises" or rank == 0:
        pair.optimizer.step()
    pair.train(1)


@pytest.mark.parametrize(
    ("how", "message"), [("skips", "rank 0 at the optimizer's step"), ("raises", "sparse gradients")]
)
def test_a_step_that_one_rank_skips_or_fails_ends_all_with_the_cause(how, message):
    with Ranks(2, once=True) as ranks:
        assert all(message in outcome.error for outcome in ranks.outcomes(one_rank_strays, how))


def stale_graph(rank, world):
    pair = Pair(rank, world, "cpu", adamw)
    pair.backward()
    losses = [(p * p).sum() for p in pair.net.parameters() if p.grad is not None]
    pair.optimizer.step()
    for loss, parameter in zip(losses, (p for p in pair.net.parameters() if p.grad is not None), strict=True):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(loss, parameter)


def test_a_graph_that_saved_the_old_weights_raises_on_every_rank(run):
    run(2, stale_graph)


def listed_twice_and_resized(rank, world):
    pair = Pair(rank, world, "cpu", lambda net: torch.optim.Adam([*net.parameters(), net.table.weight]))
    pair.train(3).check()
    pair.net.table.weight.data = torch.ones(120, 12, dtype=torch.float64)
    with pytest.raises(gradhooks.UnsupportedError, match=r"'table.weight' has changed its shape"):
        pair.optimizer.step()


def test_a_parameter_that_is_listed_twice_or_resized(run):
    run(2, listed_twice_and_resized)
