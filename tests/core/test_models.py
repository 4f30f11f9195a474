"""Several wrappers in one job, and models that change after wrapping."""

import copy
import gc
import random
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradhooks
from gradhooks.reducer.launch_queue import LaunchQueue
from gradhooks.replica.schedule import Schedule
from tests.core.oracle import (
    SMALL_BUCKETS,
    Net,
    assert_gradients,
    batch,
    capture_steps,
    descend,
    launched_early,
    mean_gradients,
    mlp,
    train_against_oracle,
)


def _pair(rank, world, device, phases, steps=4):
    """Wrap two nets apart, and check each phase `(first, second, rank, step)` against the oracle."""
    nets = nn.ModuleList([mlp(), mlp()]).to(device)
    models = [gradhooks.DataParallel(net, config=SMALL_BUCKETS) for net in nets]
    records = [capture_steps(model) for model in models]
    for step in range(steps):
        for phase in phases:
            nets.zero_grad()
            expected = mean_gradients(nets, world, lambda plain, r, p=phase, s=step: p(*plain, r, s))
            phase(*models, rank, step)
            assert_gradients(nets, expected, atol=1e-5, rtol=1e-4)
            descend(nets, 0.01)
    return records


def _gan(rank, world, device, freeze):
    def train_critic(generator, critic, rank, step):
        fake = generator(batch(rank, step, device=device)).detach()
        (critic(fake).mean() - critic(batch(rank, step, device=device, part=1)).mean()).backward()

    def train_generator(generator, critic, rank, step):
        critic.requires_grad_(not freeze)
        critic(generator(batch(rank, step, device=device))).mean().backward()
        critic.requires_grad_(True)

    records = _pair(rank, world, device, [train_critic, train_critic, train_generator], steps=6)
    if device == "cpu":
        assert all(launched_early(record) >= 3 for model in records for record in model[-3:])
        assert records[1][-1]["plan"] <= 1  # freezing for a moment makes no new plan


@pytest.mark.parametrize("freeze", [False, True])
def test_gan(run_on, freeze):
    run_on(2, _gan, freeze)


def _orders(rank, world, device):
    def chained(first, second, rank, step):
        a, b = (first, second) if (rank + step) % 2 else (second, first)
        b(a(batch(rank, step, device=device))).sum().backward()

    def one_each(first, second, rank, step):
        (first, second)[rank % 2](batch(rank, step, device=device)).sum().backward()

    def separate_backwards(first, second, rank, step):
        for model in (first, second) if rank % 2 else (second, first):
            model(batch(rank, step, device=device)).sum().backward()

    _pair(rank, world, device, [chained, one_each, separate_backwards])


def test_two_wrappers_in_another_order_on_each_rank(run_on):
    run_on(3, _orders)


def _train_a_copy(rank, world, device):
    original = gradhooks.DataParallel(mlp().to(device))
    extra = copy.deepcopy(original) if rank == 0 else None
    twin = copy.deepcopy(original)
    for step in range(3):
        for model in (twin, original):

            def loop(model, rank, step=step):
                model(batch(rank, step, device=device)).sum().backward()

            model.zero_grad()
            expected = mean_gradients(model.module, world, loop)
            loop(model, rank)
            assert_gradients(model.module, expected)
        descend(twin)
    assert not torch.equal(twin.module[0].weight, original.module[0].weight)
    assert extra is None or extra.module[0].weight.grad is None


def test_training_a_copy(run_on):
    run_on(2, _train_a_copy)


def _replace_head(net, step):
    if step == 2:
        torch.manual_seed(5)
        net.blocks[3] = nn.Linear(8, 3).to(net.scale.device)


CHANGES = {
    "freeze": lambda net, step: net.blocks[0].requires_grad_(step < 2),
    "toggle": lambda net, step: net.blocks[2].requires_grad_(step % 2 == 0),
    "unfreeze": lambda net, step: net.blocks[1].requires_grad_(step >= 2),
    "replace_head": _replace_head,
    "replace_parameter": lambda net, step: setattr(
        net.blocks[1], "bias", nn.Parameter(net.scale.detach() * step)
    ),
    "cast": lambda net, step: net.to(torch.float64 if step in (2, 3) else torch.float32),
}


def _changing(rank, world, device, name, directly):
    def make():
        net = Net()
        net.blocks[1].requires_grad_(name != "unfreeze")
        return net

    def step(model, rank, step, device):
        net = getattr(model, "module", model)
        (net if directly else model)(batch(rank, step, device=device).to(net.scale.dtype)).sum().backward()

    model = train_against_oracle(
        rank, world, device, step, make, SMALL_BUCKETS, 14, CHANGES[name], atol=1e-4, rtol=1e-4
    )
    planned = [name for bucket in model.plan.buckets for name in bucket.names]
    assert ("blocks.0.0.weight" in planned) == (name != "freeze")


@pytest.mark.parametrize("directly", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_model_that_changes_after_wrapping(run_on, name, directly):
    run_on(2, _changing, name, directly)


def _unfreeze_inside_forward(rank, world, device):
    def make():
        return (
            Net()
            .requires_grad_(False)
            .apply(lambda part: isinstance(part, nn.Sequential) and part.requires_grad_())
        )

    def step(model, rank, step, device):
        def path(net, x):
            net.blocks[1].requires_grad_(step >= 2)
            return net.blocks[1](net.blocks[0](x))

        model(batch(rank, step, device=device), path).sum().backward()

    train_against_oracle(rank, world, device, step, make)


def test_unfreezing_inside_forward(run_on):
    run_on(2, _unfreeze_inside_forward)


def _new_head(rank, world, device):
    model = gradhooks.DataParallel(mlp().to(device))
    torch.manual_seed(rank)
    model.module[4] = nn.Linear(136, 2).to(device)
    return model(batch(0, 0, device=device)).tolist()


def test_a_new_head_is_copied_from_rank_0_before_it_is_used(run_on):
    first, second = run_on(2, _new_head)
    assert first == second


def _rewrap_and_delete(rank, world):
    net = mlp()
    old, model = gradhooks.DataParallel(net), gradhooks.DataParallel(net)

    def loop(model, rank):
        model(batch(rank, 0)).sum().backward()

    for wrapper in (model, old):
        net.zero_grad()
        expected = mean_gradients(net, world, loop)
        loop(wrapper, rank)
        assert_gradients(net, expected)
    gc.disable()
    try:
        del old, model, wrapper
        if rank == 0:  # with the wrappers gone, this is an ordinary local backward
            loop(net, rank)
        weight = weakref.ref(net[0].weight)
        del net
    finally:
        gc.enable()
    gc.collect()
    assert weight() is None


def test_a_module_can_be_wrapped_again_and_is_freed_with_its_wrapper(run):
    run(2, _rewrap_and_delete)


def _subgroup(rank, world):
    group = dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(gradhooks.GradhooksError, match="not a member"):
            gradhooks.DataParallel(mlp(), process_group=group)
        return
    model = gradhooks.DataParallel(mlp(), process_group=group)
    expected = mean_gradients(model.module, 2, lambda net, r: net(batch(r + 1, 0)).sum().backward())
    model(batch(rank, 0)).sum().backward()
    assert_gradients(model.module, expected)


def test_a_process_group_of_some_ranks(run):
    run(3, _subgroup)


def _wrong_guess(rank, world, device, config):
    """The second wrapper is in the queue of a backward that reaches it on no rank, and then is deleted."""
    first, second = (gradhooks.DataParallel(mlp().to(device), config=config) for _ in range(2))

    def alone(model, rank):
        model(batch(rank, 0, device=device)).sum().backward()

    for ending in ("unused", "deleted"):
        for step in range(10):
            first.zero_grad(), second.zero_grad()
            second(first(batch(rank, step, device=device))).sum().backward()
        with second.no_sync():
            alone(second, rank)
        grads = [(parameter, parameter.grad, parameter.grad.clone()) for parameter in second.parameters()]
        if ending == "deleted":
            del second
        first.zero_grad()
        expected = mean_gradients(first.module, world, alone)
        with mock.patch.object(LaunchQueue, "_zeros", autospec=True, side_effect=LaunchQueue._zeros) as zeros:
            alone(first, rank)
        assert_gradients(first.module, expected, atol=0.1 if "codec" in config else 1e-5, rtol=0.1)
        assert zeros.called and all(p.grad is grad and torch.equal(grad, copy) for p, grad, copy in grads)


@pytest.mark.parametrize("config", [SMALL_BUCKETS, {"codec": "int8"}])
def test_a_wrapper_that_was_wrongly_expected_is_left_as_it_is(run_on, config):
    run_on(2, _wrong_guess, config)


def test_only_wrappers_that_keep_coming_are_expected():
    schedule, known = Schedule(), [0, 1]
    assert schedule.expect([1]) == [1] and schedule.expect(known) == []
    for _ in range(4):
        for numbers in [[0]] * 5 + [[0, 1]]:
            guess = schedule.expect(known)
            schedule.record(numbers)
    assert guess == [0, 1] and schedule.expect(known) == [0]
    rng, wasted = random.Random(0), 0
    for _ in range(2000):
        number = rng.randrange(2)
        wasted += schedule.expect(known) == [1 - number]
        schedule.record([number])
    assert wasted < 0.2 * 2000
