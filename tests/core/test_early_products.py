"""A tied table's dense part is computed early, in its bucket, and the result is the same."""

import sys
import time
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gradhooks
from gradhooks._torch import autograd, products
from gradhooks.reducer.fast_paths.early_product.tap import ProductTap
from gradhooks.reducer.fast_paths.embedding import Table
from tests.core.oracle import (
    assert_gradients,
    capture_steps,
    inner,
    mean_gradients,
    no_sync,
    seeded,
    train_against_oracle,
)
from tests.core.test_embedding_split import Language, split_from_the_start
from tests.core.test_embedding_split import plain as language_step
from tests.core.test_embedding_split import value as language_loss

WIDTH = 512  # a square float32 table of this width is just large enough


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.first, self.layer = (
            nn.Embedding(WIDTH, WIDTH),
            nn.Linear(8, WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )
        self.table.weight = self.layer.weight

    def forward(self, x, use):
        return use(self.layer, self.first(x).tanh() + self.table(torch.arange(3)))


def linear(layer, x):
    return layer(x)


def value(model, rank, step, use=linear):
    return model(torch.randn(3, 8, generator=seeded(rank, step)), use).square().sum() / 100


def hooked_transpose(layer, x):
    weight = layer.weight.t()
    weight.register_hook(lambda grad: grad.clamp(min=0))
    return x @ weight


def hooked_node(layer, x):
    out = layer(x)
    out.grad_fn.register_hook(lambda grads, _: (*grads[:2], grads[2].clamp(min=0)))
    return out


def hooked_transpose_node(layer, x):
    weight = layer.weight.t()
    weight.grad_fn.register_prehook(lambda grads: (grads[0] * 3,))
    return x @ weight


def under_op_hooks(layer, x):
    with gradhooks.use_hooks(gradhooks.ParamOpHook()):
        return layer(x)


def autocast(layer, x):
    with torch.autocast("cpu", torch.bfloat16):
        return layer(x).float()


# How the layer is used, and whether its gradient should go straight into the bucket.
USES = {
    "linear": (linear, True),
    "no bias": (lambda layer, x: F.linear(x, layer.weight), True),
    "sequences": (lambda layer, x: layer(x.expand(2, -1, -1) * 2), True),
    "not transposed": (lambda layer, x: torch.addmm(layer.bias, x, layer.weight), True),
    "matmul": (lambda layer, x: x @ layer.weight, True),
    "twice": (lambda layer, x: layer(layer(x).tanh()), True),
    "also elsewhere": (lambda layer, x: layer(x) + layer.weight[0] * layer.weight.mean(), True),
    "no rows": (lambda layer, x: layer(x[:0]).sum() + x, False),
    "reentrant checkpoint": (lambda layer, x: layer(checkpoint(layer, x, use_reentrant=True)), True),
    "scaled": (lambda layer, x: torch.addmm(layer.bias, x, layer.weight, alpha=2), False),
    "on the left": (lambda layer, x: layer.weight @ x.t(), False),
    "constant input": (lambda layer, x: layer(x.detach()) + x, False),
    "checkpoint": (lambda layer, x: checkpoint(layer, x, use_reentrant=False), False),
    "autocast": (autocast, False),
    "op hooks": (under_op_hooks, False),
    "hooked transpose": (hooked_transpose, False),
    "hooked node": (hooked_node, False),
    "hooked transpose node": (hooked_transpose_node, False),
}


def _train(rank, world, loop, config=None):
    """How many products went straight into a bucket."""
    with (
        mock.patch.object(ProductTap, "_multiply", autospec=True, side_effect=ProductTap._multiply) as spy,
        split_from_the_start(Wide(), "tied", **config or {}) as config,
    ):
        train_against_oracle(rank, world, "cpu", loop, Wide, config, steps=3, atol=1e-5, rtol=1e-4)
    return spy.call_count


def _use(rank, world, name):
    return _train(rank, world, lambda model, r, step, _: value(model, r, step, USES[name][0]).backward())


@pytest.mark.parametrize("name", USES)
def test_each_use_of_a_matrix_gives_the_mean(run, name):
    assert [count > 0 for count in run(2, _use, name)] == [USES[name][1]] * 2


def plain(model, rank, step, device):
    value(model, rank, step).backward()


def accumulation(model, rank, step, device):
    with no_sync(model):
        value(model, rank, step + 50).backward()
    value(model, rank, step).backward()


def two_forwards(model, rank, step, device):
    sum(value(model, rank, step + part) for part in range(1 + (rank + step) % 2)).backward()


def two_backwards(model, rank, step, device):
    loss = value(model, rank, step)
    loss.backward(retain_graph=True)
    loss.backward()


def unused_on_one_rank(model, rank, step, device):
    value(model, rank, step, linear if (rank + step) % 2 else lambda layer, x: x).backward()


def gradient_penalty(model, rank, step, device):
    loss = value(model, rank, step)
    (grad,) = torch.autograd.grad(loss, inner(model).layer.weight, create_graph=True)
    assert grad.abs().sum() > 0
    (loss + grad.square().sum()).backward()


def watched_on_some_steps(model, rank, step, device):
    weight = inner(model).layer.weight
    watchers = [
        nullcontext,
        lambda: weight.register_hook(lambda grad: grad.clamp(min=0)),
        lambda: gradhooks.register_reduce_hook(weight, lambda p: p.grad.clamp_(max=0)),
    ]
    with watchers[step]():
        value(model, rank, step).backward()


@pytest.mark.parametrize(
    "loop",
    [accumulation, two_forwards, two_backwards, unused_on_one_rank, gradient_penalty, watched_on_some_steps],
)
def test_each_loop_gives_the_mean(run, loop):
    assert any(run(2, _train, loop))


@pytest.mark.parametrize("transport", ["auto", "tcp", "collective"])
def test_three_ranks_on_each_transport(run, transport):
    assert run(3, _train, plain, {"transport": transport}) == [3] * 3


def test_a_config_key_turns_it_off(run):
    assert run(2, _train, plain, {"strategy": {"early_products": False}}) == [0, 0]


def split(net, **config):
    with split_from_the_start(net, "tied", **config) as config:
        return gradhooks.DataParallel(net, config=config)


def _observers(rank, world):
    bare, model, kept = Wide(), split(Wide()), []

    def flops(net):
        with FlopCounterMode(display=False) as counter:
            value(net, rank, 0).backward()
        return counter.get_total_flops()

    def retaining(layer, x):
        kept.append(layer.weight.t())
        kept[0].retain_grad()
        return x @ kept[0]

    assert flops(model) == flops(bare)
    value(model, rank, 0, retaining).backward()
    assert kept[0].grad.abs().sum() > 0
    loss = value(model, rank, 0)
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    assert not torch._C._len_torch_dispatch_stack()


def test_what_watches_autograd_sees_what_it_always_does(run):
    run(2, _observers)


def _products(rank, world):
    """The products that backward computed, in order, and the last step's record."""
    model = split(Language())
    records = capture_steps(model)
    for step in range(2):
        model.zero_grad()
        out = language_loss(model, rank, step, "cpu")
        with torch.profiler.profile() as profile:
            out.backward()
    ops = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm_")]
    innermost = [op for op in ops if not any(other is not op and _inside(other, op) for other in ops)]
    computed = [op for op in innermost if any(c.name == "aten::resolve_conj" for c in op.cpu_children)]
    return [op.name for op in computed], records[-1]


def _inside(event, outer):
    return event is not None and (event.cpu_parent is outer or _inside(event.cpu_parent, outer))


def test_a_tied_heads_weight_gradient_is_computed_first_and_once(run):
    names, record = run(2, _products)[0]
    assert names == ["aten::addmm_"] * 2 + ["aten::mm"] * 5  # six products, and the first in two parts
    assert record["buckets"][0]["last"] == "table.weight"


def _dawdling(left_early, fail=False):
    """Pause once a tied table's bucket may leave, so that its transfer overtakes the product."""
    took_dense_part = Table.took_dense_part

    def leave_and_pause(table):
        took_dense_part(table)
        left_early.append(sys._getframe(1).f_code is ProductTap._multiply.__code__ and not table.has_room())
        time.sleep(0.05)
        if fail:
            raise ValueError("between the parts")

    return mock.patch.object(Table, "took_dense_part", leave_and_pause)


def _overtaken(rank, world, transport):
    left_early = []
    with _dawdling(left_early), split_from_the_start(Language(), "tied", transport=transport) as config:
        train_against_oracle(rank, world, "cpu", language_step, Language, config, atol=1e-6, rtol=1e-4)
    return left_early


@pytest.mark.parametrize("transport", ["auto", "tcp", "collective"])
def test_a_tied_table_leaves_before_it_is_whole_and_waits_for_the_rest(run, transport):
    assert run(3, _overtaken, transport) == [[True] * 4] * 3


def _assert_next_step_is_the_mean(model, rank, world, **tolerance):
    model.zero_grad()
    expected = mean_gradients(model.module, world, lambda net, r: language_step(net, r, 9, "cpu"))
    language_step(model, rank, 9, "cpu")
    assert_gradients(model.module, expected, **tolerance)


def _fails_between_parts(rank, world):
    model = split(Language())
    with _dawdling([], fail=rank == 1), pytest.raises(ValueError if rank else gradhooks.BackwardError):
        language_step(model, rank, 4, "cpu")
    _assert_next_step_is_the_mean(model, rank, world, atol=1e-6, rtol=1e-4)


def test_a_failure_between_the_parts_is_raised_everywhere_and_the_loop_goes_on(run):
    run(2, _fails_between_parts)


def _pinned_split(rank, world, codec):
    left_early = []
    with split_from_the_start(Language(), "tied", codec=codec) as config, _dawdling(left_early):
        model = gradhooks.DataParallel(Language(), config=config)
        if codec == "none":
            model.register_comm_hook(None, allreduce_hook)
        for _ in range(2):
            _assert_next_step_is_the_mean(model, rank, world, atol=1e-4, rtol=1e-2)
    return model.plan.buckets[0].split, left_early


@pytest.mark.parametrize("codec", ["fp16", "none"])
def test_a_codec_or_a_communication_hook_gets_a_pinned_split_whole(run, codec):
    assert run(2, _pinned_split, codec) == [("tied", [False, False])] * 2


def test_a_products_node_can_be_read_and_made_to_skip_the_weight():
    x, layer = torch.ones(2, 3, requires_grad=True), nn.Linear(3, 4)
    for out, position in [(layer(x), 2), (F.linear(x, layer.weight), 1)]:
        node = out.grad_fn
        edge, (source, weight) = products.weight_edge(node), products.operands(node)
        assert (edge.position, edge.leaf is layer.weight, source is x) == (position, True, True)
        assert autograd.node_hooks(node) == []
        grad = torch.ones(2, 4)
        skip = products.SkipWeightGradient(grad, source, weight)
        node.register_prehook(lambda _, skip=skip: skip.start())
        node.register_hook(lambda *_, skip=skip: skip.stop())
        assert len(autograd.node_hooks(node)) == 2
        for_x, for_weight = torch.autograd.grad(out, (x, layer.weight), grad)
        torch.testing.assert_close(for_x, layer.weight.detach().sum(0).expand(2, 3))
        assert not for_weight.any()


def test_a_node_that_raises_leaves_no_mode_behind():
    layer = nn.Linear(3, 4)
    out = layer(torch.ones(2, 3, requires_grad=True))
    out.grad_fn.register_prehook(lambda _: products.SkipWeightGradient(out, out, layer.weight).start())
    out.grad_fn.register_hook(lambda *_: not torch._C._len_torch_dispatch_stack() or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        out.sum().backward()
    assert not torch._C._len_torch_dispatch_stack()
