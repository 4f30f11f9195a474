"""Random models and loops, different on each rank, beside a twin that runs on plain autograd.

`python -m tests.core.random_programs FIRST LAST [DEVICE]` tries that range of seeds.
"""

import copy
import random
import sys
import time
from contextlib import ExitStack, nullcontext
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook, saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gradhooks
from gradhooks.reducer.fast_hooks import FastHooks
from gradhooks.reducer.fast_paths.early_product.tap import ProductTap
from gradhooks.reducer.fast_paths.embedding import Table
from tests.core.compact import always_compact
from tests.core.oracle import WIDE, allowing_tcp, assert_gradients, inner, no_sync, seeded
from tests.core.test_embedding_split import SLOW_LINK, measuring, split_from_the_start
from tests.ranks import Ranks, gpu_env

STEPS = 25  # past the first order, the profile, and the trial of a new plan
WORDS = 2048  # enough for the table to be split
STRATEGIES = [
    {"name": "size", "bucket_size": "80 KiB"},
    {"name": "per_parameter"},
    {"name": "single"},
    {"name": "layer"},
]


def layer(width):
    return nn.Sequential(nn.Linear(WIDE, width), nn.Linear(width, WIDE))


class RandomNet(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.table = nn.Embedding(WORDS, WIDE, padding_idx=rng.choice([None, 0]), sparse=rng.random() < 0.1)
        self.layers = nn.ModuleList(layer(rng.choice([2, WIDE])) for _ in range(rng.randint(2, 4)))
        self.layers[0][0].requires_grad_(rng.random() < 0.7)
        self.ties, self.has_buffer = rng.random() < 0.7, rng.random() < 0.3
        if self.has_buffer:
            self.register_buffer("scale", torch.ones(()))
        self.to(rng.choice([torch.float32, torch.float32, torch.float64]))

    def forward(self, x, ids, program, head):
        x = self.run(x if ids is None else x + self.table(ids), program)
        if self.has_buffer:  # the graph saves it, and the next forward replaces it
            self.scale = 1 + x.detach().sum().to(self.scale.dtype).cos() / 2
            x = x * self.scale
        return head(x, self.table.weight) if head and self.ties else x

    def run(self, x, program):
        for item in program:
            if isinstance(item, int):
                chosen = self.layers[item % len(self.layers)]
                x = chosen(x.to(chosen[0].weight.dtype)).tanh().to(x.dtype)
            else:
                x = checkpoint(lambda y, body=item[1]: self.run(y * 1, body), x, use_reentrant=item[0])
        return x


def random_program(rng, depth=2, reentrant=None):
    def block():
        kind = rng.random() < 0.5 if reentrant is None else reentrant
        return kind, random_program(rng, depth - 1, kind)

    return [block() if depth and rng.random() < 0.3 else rng.randrange(5) for _ in range(rng.randint(0, 3))]


def _outside_autocast(x, table):
    with torch.autocast(x.device.type, enabled=False):
        return nn.functional.linear(x.to(table.dtype), table)


def _hooked_transpose(x, table):
    transposed = table.T
    if transposed.requires_grad:
        transposed.register_hook(lambda grad: grad.clamp(min=0))
    return x @ transposed


HEADS = [
    *[lambda x, table: x @ table.T, nn.functional.linear, _outside_autocast] * 2,
    _hooked_transpose,
    lambda x, table: torch.addmm(x[:, :1], x, table.T, alpha=0.5),
    lambda x, table: (x + table[: len(x)]) @ table.T,
    lambda x, table: x.sum() + table[:3] @ table.T,
    None,
]


class Doubling(TorchDispatchMode):
    """Changes what the kernels give that a fast path stands in for."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        return result * 2 if op.__name__.startswith(("mm.", "embedding_dense_backward.")) else result


class Passing(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


MODES = [
    lambda device: torch.autocast(device, torch.bfloat16),
    lambda device: torch.autograd.set_detect_anomaly(True),
    lambda device: torch.autograd.forward_ad.dual_level(),
    lambda device: torch.autograd.set_multithreading_enabled(False),
    lambda device: saved_tensors_hooks(torch.Tensor.clone, lambda tensor: tensor),
    lambda device: gradhooks.use_hooks(gradhooks.ParamOpHook()),
    lambda device: Doubling(),
    lambda device: Passing(),
]


def _halved(grads):
    return tuple(None if grad is None else grad * 0.5 for grad in grads)


def _mask(parameter):
    if parameter.grad is not None and not parameter.grad.is_sparse:
        parameter.grad.detach()[:1].zero_()


def _bend(grad):
    return grad if grad is None or grad.is_sparse else grad.tanh()


def _on_accumulator(parameter, stack):
    node = get_gradient_edge(parameter).node
    stack.callback(node.name)  # holds the node, which would otherwise be made anew
    return node.register_prehook(_halved)


HOOKS = [
    lambda parameter, stack: parameter.register_hook(_bend),
    lambda parameter, stack: gradhooks.register_grad_hook(parameter, _bend),
    lambda parameter, stack: register_multi_grad_hook([parameter], lambda grads: None),
    _on_accumulator,
]
# These act on the sum so far, which after a synchronised backward is not this rank's own.
HOOKS_ON_THE_SUM = [
    lambda parameter, stack: parameter.register_post_accumulate_grad_hook(_mask),
    lambda parameter, stack: gradhooks.register_reduce_hook(parameter, _mask),
]


def change(net, rng, device):
    """Between steps, alike on all ranks."""
    index, kind = rng.randrange(len(net.layers)), rng.randrange(7)
    torch.manual_seed(rng.getrandbits(30))
    if kind == 0:
        part = rng.choice([net.table, net.layers[index][0]])
        part.requires_grad_(not part.weight.requires_grad)
    elif kind == 1:
        net.layers[index] = layer(rng.choice([2, WIDE])).to(device)
    elif kind == 2:
        net.layers[index].to(rng.choice([torch.float32, torch.float64, torch.bfloat16]))
    elif kind == 3:
        net.table.weight.data = net.table.weight.data.clone()
    elif kind == 4:
        net.table.weight.grad = None
        net.table.weight.data = net.table.weight.data.T.contiguous().T
    elif kind == 5:
        net.table.weight = nn.Parameter(net.table.weight.detach() / 2)
    else:
        net.ties = not net.ties


def step(model, seed, number, rank, device, changed):
    """Ranks agree only on the number of synchronised backwards, and with buffers, of forwards."""
    # A quarter of the programs keep to a routine for six steps at a time. Some others repeat one step.
    routine = seed % 4 == 2
    turn = number // 6 if routine else number
    net, common = inner(model), random.Random(hash((seed, turn)))
    rng = random.Random(hash((seed, turn if routine or seed % 3 else 0, rank)))
    counts, odd = common if net.has_buffer else rng, random.Random(seed).choice([0.05, 0.4])
    backwards, table = 1 if routine else common.choice([1, 1, 2]), net.table.weight

    def value():
        generator, rows = seeded(rng.getrandbits(30), number), rng.choice([0, 1, 2, 3, 4, 4])
        x = torch.randn(rows, WIDE, generator=generator).to(device, table.dtype).requires_grad_()
        ids = torch.randint(6, (rows,), generator=generator).to(device) if rng.random() < 0.9 else None
        # To be noticed, a direct call must reach a parameter that the wrapper has seen.
        direct = not net.has_buffer and rng.random() < 0.1 and not changed
        output = (net if direct else model)(x, ids, random_program(rng) + [0] * direct, rng.choice(HEADS))
        return (output / 8).sin().sum() / (1 + output.numel()) ** 0.5

    def add_hook(stack):
        parameter = rng.choice([table, net.layers[0][1].weight, net.layers[-1][1].bias])
        register = rng.choice(HOOKS + HOOKS_ON_THE_SUM * (backwards == 1))
        if parameter.requires_grad:
            stack.callback(register(parameter, stack).remove)

    for _ in range(backwards):
        with no_sync(model):
            for _ in range(counts.choice([0, 0, 0, 0, 1, 2])):
                value().backward()
        if counts.random() < 0.1:
            with torch.no_grad():
                value()
        with ExitStack() as stack:
            mode, late = rng.choice(MODES) if rng.random() < odd else nullcontext, rng.random() < 0.5
            if rng.random() < odd:
                add_hook(stack)
            if not late:
                stack.enter_context(mode(device))
            loss = sum(value() for _ in range(counts.choice([1, 1, 2])))
            if late:
                stack.enter_context(mode(device))
            if rng.random() < odd:
                add_hook(stack)
            if common.random() < odd / 4 and table.requires_grad:  # frozen between forward and backward
                stack.callback(table.requires_grad_, True)
                table.requires_grad_(False)
            loss.backward()


def means_over_ranks(twin, world):
    """By torch.distributed alone. None where no rank has a gradient."""
    parameters = list(twin.parameters())
    parts = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
    present = parts[0].new_tensor([p.grad is not None for p in parameters])
    flat = torch.cat([part.reshape(-1).double() for part in (*parts, present)])
    dist.all_reduce(flat)
    *sums, present = flat.split([*(part.numel() for part in parts), len(parts)])
    rows = zip(parameters, sums, present.tolist(), strict=True)
    return [(total / world).view(p.shape).to(p.dtype) if count else None for p, total, count in rows]


def job(rank, world, device, seed, scatters):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    twin = RandomNet(rng).to(device)
    net, changes = copy.deepcopy(twin), rng.choice([0, 0, 0.15])
    config = {"transport": rng.choice(["auto", "collective", "tcp"]), "overlap": rng.random() < 0.9}
    with ExitStack() as stack:
        if (kind := rng.random()) < 0.35 and not changes and not net.table.sparse:
            net.requires_grad_(), twin.requires_grad_()
            config = stack.enter_context(split_from_the_start(net, "tied" if net.ties else "rows", **config))
        else:
            config["strategy"] = {"bucket_size": "8 KiB"} if kind < 0.75 else rng.choice(STRATEGIES)
        stack.enter_context(measuring(SLOW_LINK))
        if seed % 5 == 3:  # where nearly every gradient needs a repair
            stack.enter_context(always_compact(random.Random(seed).choice(["bfloat16", "float16"])))
        if seed % 4 == 2:  # so that the fast hooks are used again within each routine
            stack.enter_context(mock.patch("gradhooks.reducer.readiness._VARIED_MEMORY", 1))
        if scatters:  # although each step reads every gradient
            config = config | {"optimizer": {"shard": True}}
            stack.enter_context(mock.patch("gradhooks.reducer.scatter.policy._OFTEN", 1000))
        model = gradhooks.DataParallel(net, config=stack.enter_context(allowing_tcp(config)))
        for number in range(STEPS):
            if changed := rng.random() < changes:
                key = rng.getrandbits(30)
                for each in (twin, net):
                    change(each, random.Random(key), device)
            for each in (twin, model):
                step(each, seed, number, rank, device, changed)
            means = means_over_ranks(twin, world)
            assert_gradients(net, means, atol=1e-5, rtol=1e-3, narrow={"atol": 2e-2, "rtol": 5e-2})
            set_to_none = rng.random() < 0.7
            for each in (twin, net):
                for parameter, mean in zip(each.parameters(), means, strict=True):
                    if mean is not None:
                        parameter.detach().add_(mean, alpha=-0.01)
                each.zero_grad(set_to_none)
        model.check_weights()


def jobs(rank, world, device, seeds, scatters=False):
    """How often each fast path acted."""
    paths = [(Table, "took_dense_part"), (Table, "rows_to_send"), (ProductTap, "_multiply")]
    paths += [(FastHooks, "use_fast_hooks")]
    counts = dict.fromkeys((name for _, name in paths), 0)

    def counted(name, method):
        def call(*args):
            counts[name] += 1
            return method(*args)

        return call

    with ExitStack() as stack:
        for kind, name in paths:
            stack.enter_context(mock.patch.object(kind, name, counted(name, getattr(kind, name))))
        for seed in seeds:
            try:
                job(rank, world, device, seed, scatters)
            except Exception as error:
                error.add_note(f"with seed {seed} on {world} ranks")
                raise
    return counts


def main(first, last, device="cpu"):
    seeds, failed, began = iter(range(int(first), int(last) + 1)), 0, time.monotonic()
    while True:
        with Ranks(2, gpu_env(2) if device == "cuda" else {}) as ranks:
            try:
                for seed in seeds:
                    ranks.run(jobs, device, [seed])
            except (AssertionError, TimeoutError) as error:
                failed += 1
                print(f"seed {seed}: {error}", flush=True)
                continue
        print(f"{failed} failed, in {time.monotonic() - began:.0f} s")
        return int(failed > 0)


if __name__ == "__main__":
    from tests.core import random_programs  # so that ranks can find its functions

    sys.exit(random_programs.main(*sys.argv[1:]))
