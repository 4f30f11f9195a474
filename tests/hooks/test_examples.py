import copy
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import gradhooks
from examples.clip_per_parameter import clip_each
from examples.offload import Offload
from examples.profile_ops import OpProfiler
from tests.ranks import Ranks

EXAMPLES = Path(__file__).parents[2] / "examples"


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(20_000, 16)  # large enough to be split
        self.norm = nn.LayerNorm(16)
        self.mix = nn.Linear(16, 16)

    def forward(self, tokens):
        return (self.mix(self.norm(self.embed(tokens))).relu_() @ self.embed.weight.T).square().mean()


def batch(rank, step):
    return torch.randint(20_000, (2, 4), generator=torch.Generator().manual_seed(100 * step + rank))


def mean_gradients(world, step, change=lambda gradient: gradient):
    net = Tied()
    each = [torch.autograd.grad(net(batch(rank, step)), list(net.parameters())) for rank in range(world)]
    return [sum(map(change, gradients)) / world for gradients in zip(*each, strict=True)]


def train(model, rank, *hooks, steps=1):
    for step in range(steps):
        model.zero_grad()
        with gradhooks.use_hooks(*hooks):
            loss = model(batch(rank, step))
        loss.backward()
    return [parameter.grad for parameter in model.parameters()]


def wrap(net, world):
    return gradhooks.DataParallel(net) if world > 1 else net


def clipping(rank, world):
    model = wrap(net := Tied(), world)
    clip_each(net, max_norm=0.5)
    expected = mean_gradients(world, 24, lambda gradient: gradient * min(1, 0.5 / gradient.norm()))
    torch.testing.assert_close(train(model, rank, steps=25), expected)
    assert any(gradient.norm() > 1 for gradient in mean_gradients(world, 24))


def gradient_hooks(rank, world):
    model = wrap(net := Tied(), world)
    train(model, rank, steps=25)  # the hooks come once the embedding has been split
    for parameter in net.parameters():
        gradhooks.register_grad_hook(parameter, torch.abs)
    torch.testing.assert_close(train(model, rank, steps=3), mean_gradients(world, 2, torch.abs))


def profiling(rank, world):
    model = wrap(net := Tied(), world)
    profiler = OpProfiler(net)
    torch.testing.assert_close(train(model, rank, profiler, steps=25), mean_gradients(world, 24))
    ops = ["embedding(embed.weight)", "layer_norm(norm.weight, norm.bias)", "linear(mix.weight, mix.bias)"]
    assert list(profiler.forward_ms) == [*ops, "T(embed.weight)", "matmul(embed.weight)"]
    assert list(profiler.backward_ms) == list(profiler.forward_ms)[::-1]
    # Each start is matched by an end, or a total would be as large as the clock's reading.
    assert all(0 < ms < 180_000 for ms in [*profiler.forward_ms.values(), *profiler.backward_ms.values()])


def offloading(rank, world):
    model = wrap(net := Tied(), world)
    before, offload, held = copy.deepcopy(net.state_dict()), Offload(net), set()

    class Watch(gradhooks.ParamOpHook):
        def pre_forward(self, params):
            held.add(sum(p.untyped_storage().nbytes() > 0 for p in net.parameters()) - len(params))

        pre_backward = pre_forward

    found = train(model, rank, offload, Watch(), steps=25)
    exact = {"rtol": 0, "atol": 0} if world == 1 else {}
    torch.testing.assert_close(found, mean_gradients(world, 24), **exact)
    assert held == {0}  # during an op, no other parameter has memory
    assert not any(parameter.untyped_storage().nbytes() for parameter in net.parameters())
    with offload.resident():
        torch.testing.assert_close(net.state_dict(), before)


@pytest.mark.parametrize("check", [clipping, gradient_hooks, profiling, offloading])
def test_without_data_parallel(check):
    check(0, 1)


@pytest.mark.parametrize("check", [clipping, gradient_hooks, profiling, offloading])
def test_with_data_parallel(check, run):
    run(2, check)


def script(rank, world, name):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def numbers(pattern, output):
    return [float(number) for number in re.findall(rf"{pattern} ([\d.]+)", output)]


def loss_falls(output):
    return numbers("loss", output)[-1] < numbers("loss", output)[0] / 4


SCRIPTS = {
    "train.py": loss_falls,
    "clip_per_parameter.py": lambda output: 0 < max(numbers("norm", output)) <= 0.5,
    "profile_ops.py": lambda output: "linear(2.weight, 2.bias)" in output,
    "offload.py": lambda output: loss_falls(output) and set(numbers("hold", output)) == {0},
}


@pytest.mark.parametrize("name", list(SCRIPTS)[1:])
def test_scripts_alone(name, capsys):
    torch.manual_seed(0)
    script(0, 1, name)
    assert SCRIPTS[name](capsys.readouterr().out)


def test_scripts_on_two_ranks():
    with Ranks(2) as ranks:
        for name, is_right in SCRIPTS.items():
            first, second = ranks.outcomes(flushed_script, name)
            assert (first.error, second.error) == (None, None), first.traceback
            assert is_right(first.output), first.output


def flushed_script(rank, world, name):
    torch.manual_seed(rank)
    script(rank, world, name)
    print(flush=True)
