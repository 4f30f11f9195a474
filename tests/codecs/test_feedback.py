"""Error feedback over many steps, new plans and checkpoints."""

import io
from functools import partial

import pytest
import torch

from gradhooks.errors import ConfigError
from tests.codecs.support import create, error, exact_sum, flat, gradients, reduce, same_bits

PLANS = [
    None,
    [["t", "bias"], ["scalar"], ["conv", "empty", "matrix"]],
    [["matrix", "t"], ["conv", "bias", "scalar", "empty"]],
]
STEPS = 9
with_feedback = pytest.mark.parametrize("name", ["int8", "powersgd"])


def changing_plans(rank, world, device, name):
    codec, sent = create(name), 0
    for step in range(STEPS):
        grads = gradients(rank, step)
        if step >= 5:  # the user changes the memory format
            grads["conv"] = grads["conv"].contiguous()
        sent += flat(reduce(codec, grads, device, PLANS[step // 2 % 3]))
    return sent, flat(codec.state_dict()["residuals"])


@with_feedback
@pytest.mark.parametrize("world", [2, 3])
def test_nothing_is_lost_across_plans(run_on, name, world):
    results = run_on(world, changing_plans, name)
    truth = sum(flat(exact_sum(world, partial(gradients, step=step))) for step in range(STEPS))
    owed = sum(residual for _, residual in results)
    assert owed.abs().max() > 1e-3
    torch.testing.assert_close(results[0][0] + owed, truth.float(), atol=2e-4, rtol=0)


def repeat(rank, world, device, name):
    codec = create(name, rank=6)
    steps = [reduce(codec, gradients(rank), device) for _ in range(100)]
    return steps[0], {key: sum(step[key] for step in steps) / len(steps) for key in steps[0]}


@with_feedback
def test_the_mean_of_many_steps_approaches_the_truth(run_on, name):
    first, mean = run_on(2, repeat, name)[0]
    assert error(mean, exact_sum(2, gradients)) < error(first, exact_sum(2, gradients)) / 10


def resume(rank, world, device, name):
    codec, resumed, file = create(name), create(name), io.BytesIO()
    for step in range(3):
        reduce(codec, gradients(rank, step), device)
    state = codec.state_dict()
    undisturbed = reduce(codec, gradients(rank, 3), device)
    torch.save(state, file)  # after a further step, which must not have changed it
    file.seek(0)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    resumed.load_state_dict(resumed.state_dict())
    return (
        undisturbed,
        reduce(resumed, gradients(rank, 3), device),
        reduce(create(name), gradients(rank, 3), device),
    )


@with_feedback
def test_a_checkpoint_resumes_bit_for_bit(run_on, name):
    for undisturbed, resumed, afresh in run_on(2, resume, name):
        assert same_bits(undisturbed, resumed)
        assert not same_bits(undisturbed, afresh)


def replace_head(rank, world, device, name):
    codec = create(name)
    reduce(codec, {"head": torch.randn(40, 50)}, device)
    return reduce(codec, {"head": torch.ones(50, 40)}, device)["head"]


@with_feedback
def test_a_replaced_parameter_starts_afresh(run_on, name):
    torch.testing.assert_close(run_on(2, replace_head, name)[0], torch.full((50, 40), 2.0))


def test_another_codecs_state_is_refused():
    with pytest.raises(ConfigError, match='comes from codec "powersgd"'):
        create("int8").load_state_dict(create("powersgd").state_dict())
