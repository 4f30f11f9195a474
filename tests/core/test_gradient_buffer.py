"""One padded buffer, allocated at wrapping, in which `.grad` stays where it is."""

import pytest
import torch
from torch import nn

import gradhooks
from gradhooks.codecs import Codec
from gradhooks.strategies import Link
from tests.core.oracle import Net, assert_gradients, batch, mean_gradients, mlp
from tests.core.test_embedding_split import SLOW_LINK, Language, measuring, plain, unhurried


def places(model):
    return [parameter.grad.data_ptr() for parameter in model.parameters() if parameter.grad is not None]


def shuffled(model, rank, step, device):
    model(batch(rank, step, device=device), (2, 0, 3, 1)).sum().backward()


def _lasting(rank, world, device, set_to_none, kind):
    make, loop, link = (
        (Net, shuffled, Link(1e6, 1e-9))
        if kind == "layers"
        else (lambda: unhurried(Language()), plain, SLOW_LINK)
    )
    model = gradhooks.DataParallel(make().to(device), config={"strategy": {"bucket_size": "2 KiB"}})
    [at_wrapping] = [memory.data_ptr() for memory in model._replica().reducer.buffer.memory()]
    seen, plans = [], set()
    with measuring(link):
        for step in range(26):
            if step == 23:
                model.reconfigure({"strategy": {"name": "size", "bucket_size": "40 KiB"}})
            model.zero_grad(set_to_none or step < 2)
            loop(model, rank, step, device)
            torch.get_device_module(device).synchronize()
            seen.append(places(model))
            plans.add(model.plan)
            grads = [p.grad for p in model.parameters() if p.grad is not None]
            assert {grad.untyped_storage().data_ptr() for grad in grads} == {at_wrapping}
            del grads
    assert len(plans) >= 3 and all(each == seen[1] for each in seen[1:])


@pytest.mark.parametrize("kind", ["layers", "embedding"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_new_plans_and_configs_move_no_gradient_after_the_first_step(run_on, set_to_none, kind):
    run_on(2, _lasting, set_to_none, kind)


def odd_sizes(device):
    return nn.ParameterList(
        torch.ones(size, dtype=dtype) for size in (1, 3, 50, 7) for dtype in (torch.half, torch.float)
    ).to(device)


class Gapless(Codec):
    def reduce(self, payload, transport):
        assert sum(view.numel() for view in payload.views) == len(payload.buffer)
        transport.all_reduce(payload.buffer)


def _aligned(rank, world, device, codec):
    net = odd_sizes(device)
    model = gradhooks.DataParallel(net, config={"codec": codec})
    (sum(value.sum() for value in net) * (1 + 2 * rank)).backward()
    assert all(value.grad.eq(2).all() for value in net)
    return all(place % 64 == 0 for place in places(model))


def test_slots_are_aligned_unless_a_codec_needs_them_side_by_side(run_on):
    assert run_on(2, _aligned, "none") == [True, True]
    assert run_on(2, _aligned, f"{__name__}:Gapless") == [False, False]


def _kept_or_moved(rank, world, device, keep):
    model, seen, kept = gradhooks.DataParallel(mlp().to(device)), [], []
    for step in range(4):

        def loop(model, rank, step=step):
            model(batch(rank, step, device=device)).sum().backward()

        model.zero_grad()
        expected = mean_gradients(model.module, world, loop)
        loop(model, rank)
        assert_gradients(model.module, expected)
        seen.append(places(model))
        kept.append(keep(model.module[0].weight.grad))
    return seen[2] == seen[3]


def _itself(grad):
    return grad


def _shared(grad):
    grad.share_memory_()


def test_a_kept_gradient_moves_out_alone_and_an_alias_moves_the_buffer(run_on):
    assert run_on(2, _kept_or_moved, _itself) == [True, True]
    assert run_on(2, _kept_or_moved, torch.detach) == [False, False]


def test_a_gradient_that_was_moved_to_shared_memory(run):
    run(2, _kept_or_moved, "cpu", _shared)
