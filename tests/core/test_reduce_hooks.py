"""The user's reduce hooks and bucket hooks."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradhooks
from tests.core.oracle import SMALL_BUCKETS, Net, assert_gradients, batch, mean_gradients, mlp


def test_without_a_wrapper_hooks_run_in_order_after_accumulation():
    weight, seen = torch.ones(2, requires_grad=True), []
    gradhooks.register_reduce_hook(weight, lambda p: p.grad.mul_(2))
    handle = gradhooks.register_reduce_hook(weight, lambda p: seen.append((p.grad.tolist(), handle.remove())))
    weight.grad = torch.ones(2)
    for _ in range(2):
        weight.sum().backward()
    assert seen == [([4.0, 4.0], True)] and weight.grad.tolist() == [10.0, 10.0] and not handle.remove()


@pytest.mark.parametrize("tensor", [torch.ones(1), torch.ones(1, requires_grad=True) * 2, "weight"])
def test_a_reduce_hook_needs_a_trainable_leaf(tensor):
    with pytest.raises(gradhooks.HookError, match="leaf tensor"):
        gradhooks.register_reduce_hook(tensor, print)


def _clip(parameter):
    parameter.grad = parameter.grad.clamp(-0.05, 0.05)


def _changes_are_reduced(rank, world, device, when):
    def register(net):
        for parameter in net.parameters():
            if when == "after, through torch":
                parameter.register_post_accumulate_grad_hook(_clip)
            else:
                gradhooks.register_reduce_hook(parameter, _clip)

    def twice(net, x):  # each gradient arrives in two parts
        for _ in range(2):
            x = checkpoint(net.blocks[0], x, use_reentrant=True)
        return x

    net = Net().to(device)
    if when == "before":
        register(net)
    model = gradhooks.DataParallel(net, config=SMALL_BUCKETS)
    if when != "before":
        register(net)
    for step in range(3):

        def loop(target, rank, step=step):
            if target is not model:
                register(target)
            target(batch(rank, step, device=device).requires_grad_(), twice).sum().backward()

        net.zero_grad()
        expected = mean_gradients(net, world, loop)
        loop(model, rank)
        assert_gradients(net, expected)


@pytest.mark.parametrize("when", ["before", "after", "after, through torch"])
def test_what_a_hook_changes_is_what_gets_reduced(run_on, when):
    run_on(2, _changes_are_reduced, when)


def _parts_vary(rank, world, device, calls):
    net = Net().to(device)
    model, refused = gradhooks.DataParallel(net, config={"strategy": "per_parameter"}), []
    for parameter in net.parameters():
        gradhooks.register_reduce_hook(parameter, _clip)
    for step, parts in enumerate([1, 1, 1, 3, 3, 2, 4]):

        def repeated(net, x, parts=parts):
            for _ in range(parts):
                x = checkpoint(net.blocks[0], x, use_reentrant=True)
            return x

        def loop(target, rank, step=step, repeated=repeated):
            for parameter in target.parameters() if target not in (model, net) else ():
                gradhooks.register_reduce_hook(parameter, _clip)
            x = batch(rank, step, device=device).requires_grad_()
            direct = net if target is model else target
            wrapped = target(x, repeated if calls == "wrapper" else (0,)).sum() if calls != "direct" else 0
            (wrapped + (direct(x, repeated).sum() if calls != "wrapper" else 0)).backward()

        net.zero_grad()
        expected = mean_gradients(net, world, loop)
        try:
            loop(model, rank)
            assert_gradients(net, expected)
        except gradhooks.HookError as error:
            refused.append((step, "only a part" in str(error)))
    return refused


@pytest.mark.parametrize(("calls", "refused"), [("wrapper", []), ("direct", []), ("both", [(3, True)])])
def test_a_hook_sees_the_whole_of_a_gradient_whose_parts_vary(run_on, calls, refused):
    assert run_on(2, _parts_vary, calls) == [refused] * 2


def explode(parameter):
    raise ValueError("too large")


def _raising(rank, world, device):
    model = gradhooks.DataParallel(mlp().to(device), config=SMALL_BUCKETS)
    for name, target in (("4.bias", model.module), ("2.weight", model)):
        handle = gradhooks.register_reduce_hook(model.module.get_parameter(name), explode if rank else id)
        kind = gradhooks.HookError if rank else gradhooks.BackwardError
        with (
            handle,
            pytest.raises(kind, match=f"hook explode on the parameter '{name}' raised ValueError: too"),
        ):
            target(batch(rank, 0, device=device)).sum().backward()


def test_a_hook_that_raises_fails_the_step_on_all_ranks(run_on):
    run_on(2, _raising)


def _bucket_hook(rank, world, device):
    model = gradhooks.DataParallel(mlp().to(device), config={"strategy": {"name": "layer"}})
    seen, order = {}, []

    def hook(bucket):
        order.append(bucket.index)
        seen.update({name: grad.clone() for name, grad in zip(bucket.names, bucket.gradients, strict=True)})

    def loop(model, rank):
        model(batch(rank, 0, device=device)).sum().backward()

    expected = mean_gradients(model.module, world, loop)
    with model.register_bucket_hook(hook):
        loop(model, rank)
    loop(model, rank)
    assert order == [0, 1, 2]
    torch.testing.assert_close([seen[name] for name, _ in model.module.named_parameters()], expected)


def test_a_bucket_hook_sees_the_mean(run_on):
    run_on(2, _bucket_hook)
