"""Training loops that must give the exact mean with no flags."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradhooks
from tests.core.oracle import (
    SMALL_BUCKETS,
    Net,
    batch,
    capture_steps,
    inner,
    launched_early,
    no_sync,
    seeded,
    train_against_oracle,
    transports,
)

LOOPS = {}


def loop(function):
    LOOPS[function.__name__] = function
    return function


def loss(model, rank, step, device, path=(0, 1, 2, 3), part=0):
    return model(batch(rank, step, device=device, part=part), path).square().mean()


@loop
def plain(model, rank, step, device):
    loss(model, rank, step, device).backward()


@loop
def branch_by_rank_and_step(model, rank, step, device):
    loss(model, rank, step, device, [(rank + step) % 4]).backward()


@loop
def order_by_rank_and_step(model, rank, step, device):
    loss(model, rank, step, device, torch.randperm(4, generator=seeded(rank, step)).tolist()).backward()


@loop
def depth_by_rank_and_step(model, rank, step, device):
    loss(model, rank, step, device, [0, 1, 0, 2, 3][: 1 + (2 * rank + step) % 5]).backward()


@loop
def idle_experts(model, rank, step, device):
    def route(net, x):
        choice = torch.randint(4, (len(x),), generator=seeded(rank, step))
        return torch.cat([net.blocks[expert](x[choice == expert]) for expert in choice.unique().tolist()])

    loss(model, rank, step, device, route).backward()


@loop
def a_rank_uses_no_parameter(model, rank, step, device):
    x = batch(rank, step, device=device).requires_grad_()
    path = [(), lambda net, x: x * 2][step % 2] if rank == step % 2 else (0, 1)
    model(x, path).sum().backward()


@loop
def a_rank_returns_its_constant_input(model, rank, step, device):
    output = model(batch(rank, step, device=device), () if rank == 0 else (0, 1))
    if output.requires_grad:  # only the wrapper gives it a history
        output.sum().backward()


@loop
def an_output_left_out(model, rank, step, device):
    outputs = model(batch(rank, step, device=device), lambda net, x: [block(x) for block in net.blocks])
    outputs[rank].sum().backward()


@dataclasses.dataclass(slots=True)
class Box:
    value: torch.Tensor


@loop
def output_in_a_custom_object(model, rank, step, device):
    x = batch(rank, step, device=device).requires_grad_()
    model(x, lambda net, x: Box(net.blocks[0](x) if rank else x * 2)).value.sum().backward()


@loop
def a_parameter_only_in_the_loss(model, rank, step, device):
    (loss(model, rank, step, device) * inner(model).scale.square().sum() * (rank + 1)).backward()


def _checkpoint_loops(reentrant):
    def saved(function, x):
        return checkpoint(function, x, use_reentrant=reentrant)

    def shared_layers(net, x):
        for index in (0, 1, 0, 1, 2):
            x = saved(net.blocks[index], x)
        return net.blocks[0](x)

    def nested(net, x):
        return saved(lambda y: net.blocks[2](saved(lambda z: saved(net.blocks[0], z), net.blocks[2](y))), x)

    def varying(rank, step):
        def path(net, x):
            for index in range(1 + (rank + step) % 3):
                x = saved(net.blocks[index % 2], x)
            return x

        return path

    def run(choose):
        return lambda model, rank, step, device: (
            model(batch(rank, step, device=device).requires_grad_(), choose(rank, step))
            .square()
            .sum()
            .backward()
        )

    def around_the_wrapper(model, rank, step, device):
        saved(model, saved(model, batch(rank, step, device=device).requires_grad_())).sum().backward()

    kind = "reentrant" if reentrant else "non_reentrant"
    LOOPS[f"{kind}_shared_layers"] = run(lambda *_: shared_layers)
    LOOPS[f"{kind}_nested"] = run(lambda *_: nested)
    LOOPS[f"{kind}_varying"] = run(varying)
    LOOPS[f"{kind}_around_the_wrapper"] = around_the_wrapper


_checkpoint_loops(True)
_checkpoint_loops(False)


@loop
def two_backwards_from_one_forward(model, rank, step, device):
    first, second = model(
        batch(rank, step, device=device), lambda net, x: (y := net.blocks[0](x), net.blocks[1](y))
    )
    first.sum().backward(retain_graph=True)
    second.square().sum().backward()


@loop
def two_forwards_into_one_backward(model, rank, step, device):
    (loss(model, rank, step, device) + loss(model, rank, step, device, (2, 1), part=1)).backward()


@loop
def gradient_penalty(model, rank, step, device):
    x = batch(rank, step, device=device).requires_grad_()
    output = model(x).sum()
    (slope,) = torch.autograd.grad(output, x, create_graph=True)
    (output + slope.square().sum()).backward()


@loop
def backward_with_create_graph(model, rank, step, device):
    loss(model, rank, step, device).backward(create_graph=True)


@loop
def backward_into_some_inputs(model, rank, step, device):
    loss(model, rank, step, device).backward(inputs=list(inner(model).blocks[rank % 2].parameters()))


@loop
def accumulation(model, rank, step, device):
    for part in range(3):
        loss(model, rank, step, device, [part, (rank + part) % 4], part).backward()


@loop
def accumulation_under_no_sync(model, rank, step, device):
    with no_sync(model):
        for part in range(1 + rank):
            loss(model, rank, step, device, [part % 2, 3], part).backward()
    loss(model, rank, step, device, [2], 9).backward()


@loop
def forward_outside_no_sync_and_backward_inside(model, rank, step, device):
    value = loss(model, rank, step, device)
    with no_sync(model):
        value.backward()


@loop
def calling_the_module_directly(model, rank, step, device):
    loss(inner(model) if (rank + step) % 2 or step == 0 else model, rank, step, device).backward()


@loop
def autograd_grad_on_one_rank(model, rank, step, device):
    if rank == step % 2:
        x = batch(rank, step, device=device).requires_grad_()
        torch.autograd.grad(model(x).sum(), x)
        torch.autograd.grad(model(x).sum(), list(inner(model).blocks.parameters()))
        model(x).sum().backward(inputs=[x])
    plain(model, rank, step, device)


@loop
def evaluation_on_one_rank(model, rank, step, device):
    if rank == step % 2:
        with torch.no_grad():
            loss(model, rank, step, device)
        with torch.inference_mode():
            loss(model, rank, step, device)
    plain(model, rank, step, device)


@loop
def a_copy_for_averaging_on_one_rank(model, rank, step, device):
    if rank == 0:
        average = torch.optim.swa_utils.AveragedModel(model)
        average.update_parameters(model)
        with torch.no_grad():
            loss(average, rank, step, device)
        loss(copy.deepcopy(model), rank, step, device)
    plain(model, rank, step, device)


@loop
def the_users_collective_inside_backward(model, rank, step, device):
    def count_ranks(grad):
        count = torch.ones(136 * 136, device=device)
        if model is not inner(model):
            dist.all_reduce(count)
            assert count.eq(dist.get_world_size()).all()

    def path(net, x):
        x = net.blocks[0](x)
        x.register_hook(count_ranks)
        return net.blocks[2](x) if rank else x

    loss(model, rank, step, device, path).backward()


@loop
def functional_call(model, rank, step, device):
    doubled = {name: parameter * 2 for name, parameter in model.named_parameters()}
    torch.func.functional_call(model, doubled, batch(rank, step, device=device)).sum().backward()


def _run_loop(rank, world, device, name):
    small = [SMALL_BUCKETS | {"transport": transport} for transport in transports(device)]
    for config in [None, *small, {"overlap": False}]:
        train_against_oracle(rank, world, device, LOOPS[name], config=config, steps=5, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", LOOPS)
def test_loop_gives_the_mean(run_on, name):
    run_on(2, _run_loop, name)


@pytest.mark.parametrize("name", ["plain", "idle_experts", "reentrant_varying", "accumulation_under_no_sync"])
def test_loop_gives_the_mean_on_three_ranks(run_on, name):
    run_on(3, _run_loop, name)


def _strategy(rank, world, device, strategy):
    train_against_oracle(rank, world, device, depth_by_rank_and_step, config={"strategy": strategy}, steps=12)


@pytest.mark.parametrize("name", ["auto", "size", "per_parameter", "single", "layer", "groups"])
def test_each_strategy_gives_the_mean(run_on, name):
    groups = {"groups": [["*.bias"], ["blocks.0", "blocks.3"]]} if name == "groups" else {}
    run_on(3, _strategy, {"name": name, **groups})


def _adapters(rank, world, device, reentrant):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = Net().requires_grad_(False)
            self.adapters = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

        def forward(self, x):
            for block, adapter in zip(self.base.blocks, self.adapters, strict=True):
                x = checkpoint(lambda y, b=block, a=adapter: b(y) + a(y), x, use_reentrant=reentrant)
            return x

    def step(model, rank, step, device):
        model(batch(rank, step, device=device).requires_grad_()).sum().backward()

    train_against_oracle(rank, world, device, step, make=Adapted, config=SMALL_BUCKETS)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_adapters_over_frozen_weights(run_on, reentrant):
    run_on(2, _adapters, reentrant)


def _early_buckets(rank, world, name):
    model = gradhooks.DataParallel(Net(), config={"strategy": {"name": "layer"}})
    records = capture_steps(model)
    for step in range(6):
        model.zero_grad()
        LOOPS[name](model, rank, step, "cpu")
    return launched_early(records[-1]), records[-1]["extra_bytes"]


@pytest.mark.parametrize("name", ["plain", "idle_experts", "reentrant_shared_layers", "non_reentrant_nested"])
def test_overlap_is_kept_with_unused_and_repeated_parameters(run, name):
    for early, extra_bytes in run(2, _early_buckets, name):
        assert early >= 4
        assert extra_bytes == 0


def _through_the_mean(rank, world):
    """A penalty on the mean gradient, differentiated again."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    plain_net, model = copy.deepcopy(net), gradhooks.DataParallel(net)
    whole = sum(plain_net(batch(r, 0)).square().mean() for r in range(world)) / world
    for value, module in ((whole, plain_net), (model(batch(rank, 0)).square().mean(), net)):
        value.backward(create_graph=True)
        penalty = sum(parameter.grad.square().sum() for parameter in module.parameters())
        module.zero_grad()
        penalty.backward()
    for ours, expected in zip(net.parameters(), plain_net.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, expected.grad)


def test_create_graph_keeps_the_history_of_the_mean(run):
    run(2, _through_the_mean)
