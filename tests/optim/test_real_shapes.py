"""Shapes that real code has: shared memory, nested optimizers, odd state, and ranks that differ."""

import copy
import io
import subprocess
import sys
from collections import defaultdict
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradhooks
from tests.optim.support import OVERLAP, SHARD, Pair, adamw, assert_same, counting_fetches, state_bytes
from tests.ranks import Ranks, gpu_env


def share_memory(net, whole):
    net.down.weight.data = (
        net.up.weight.data.view(12, 19) if whole else net.table.weight.data.view(-1)[5:233].view(12, 19)
    )
    return adamw(net, foreach=False)


def shared_memory(rank, world, device):
    for whole in (True, False):
        pair = Pair(rank, world, device, partial(share_memory, whole=whole), OVERLAP).train(4)
        pair.check()
        pair.check_state()
    pair = Pair(rank, world, device, adamw).train(1)
    share_memory(pair.net, whole=True)
    with pytest.raises(gradhooks.UnsupportedError, match="has come to share memory"):
        pair.train(1)


def test_parameters_that_share_memory(run_on):
    run_on(2, shared_memory)


class Lookahead(torch.optim.Optimizer):
    """Like timm's, it calls no `__init__`, and keeps its slow weights in the inner optimizer's state."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self.state, self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = (
            defaultdict(dict),
            {},
            {},
        )
        self.zero_grad()

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for parameter in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            entry = self.inner.state[parameter]
            parameter.copy_(entry.setdefault("slow", parameter.clone()).lerp_(parameter, 0.5))
            entry.setdefault("notes", []).append(len(entry))


def wrapped(rank, world, device):
    for kind in (torch.optim.AdamW, torch.optim.Adafactor):
        pair = Pair(rank, world, device, lambda net, kind=kind: Lookahead(kind(net.parameters())), OVERLAP)
        pair.train(1)
        with counting_fetches() as fetched:
            pair.train(3).check()
        assert not fetched
        assert_same(*(optimizer.inner.state_dict()["state"] for _, optimizer in pair.sides))


def test_an_optimizer_inside_another_is_sharded_and_the_outer_ones_entries_are_saved(run_on):
    run_on(2, wrapped)


def sparse_momentum(rank, world):
    pair = Pair(rank, world, "cpu", lambda net: torch.optim.SGD(net.parameters(), 0.1, 0.9), sparse=True)
    pair.train(3).check()
    ours, theirs = (optimizer.state_dict()["state"][1]["momentum_buffer"] for _, optimizer in pair.sides)
    assert ours.is_sparse
    assert_same(ours.to_dense(), theirs.to_dense())


def test_sparse_state_is_saved_as_it_is(run):
    run(2, sparse_momentum)


class Untidy(torch.optim.Optimizer):
    """It replaces its state and its parameter's memory in each step, and clears the gradients itself."""

    def __init__(self, parameters, zeroes=False, keeps_object=False):
        super().__init__(parameters, {"lr": 0.1})
        self.zeroes, self.keeps_object = zeroes, keeps_object

    @torch.no_grad()
    def step(self):
        for parameter in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            entry = self.state[parameter]
            entry["sum"], entry["count"] = entry.get("sum", 0) + parameter.grad, entry.get("count", 0) + 1
            parameter.data = parameter - 0.1 * entry["sum"] / entry["count"]
            parameter.grad = parameter.grad.zero_() if self.zeroes else None
            if self.keeps_object:
                entry["object"] = {parameter.clone()}


def untidy(rank, world, trust):
    config = {"optimizer": {"shard": True, "overlap": True, trust: ["Untidy"]}}
    for zeroes in (False, True):
        pair = Pair(rank, world, "cpu", lambda net, zeroes=zeroes: Untidy(net.parameters(), zeroes), config)
        for _ in range(3):
            earlier = pair.optimizer.state[pair.net.up.weight].get("sum")
            pair.backward()
            pair.step()
            pair.check_gradients()
        pair.check()
        pair.check_state()
        with pytest.raises(
            gradhooks.UnsupportedError, match="an earlier step's state, which optimizer.shard"
        ):
            earlier.clone()
    pair = Pair(rank, world, "cpu", lambda net: Untidy(net.parameters(), keeps_object=True), config).train(2)
    pair.check()
    with pytest.raises(gradhooks.UnsupportedError, match=r"keeps an object in its state .* optimizer.shard"):
        pair.optimizer.state_dict()


@pytest.mark.parametrize("trust", ["trust", "trust_elementwise"])
def test_an_optimizer_that_replaces_its_tensors_and_clears_gradients(run, trust):
    run(2, untidy, trust)


def holds_state(rank, world, device):
    pair = Pair(rank, world, device, lambda net: torch.optim.Adagrad(net.parameters()))
    held = [[optimizer.state[net.up.weight]["sum"]] for net, optimizer in pair.sides]
    pair.train(2)
    for each, (net, optimizer) in zip(held, pair.sides, strict=True):
        each += [optimizer.state[net.down.weight]["sum"][1:], torch.ones_like(net.up.bias)]
        optimizer.state[net.up.bias]["sum"] = each[-1]
    pair.train(2).check()
    assert_same(*held)
    del held, each
    for item in (item for entry in pair.optimizer.state.values() for item in entry.values()):
        item.data = item.data.to(item.device, copy=True)  # as scripts move an optimizer
    pair.train(1)
    with counting_fetches() as fetched:
        pair.train(1)
    assert not fetched and state_bytes(pair.optimizer) < 0.6 * state_bytes(pair.plain_optimizer)


def test_whole_state_that_the_script_holds_follows_the_steps_until_it_lets_go(run_on):
    run_on(2, holds_state)


def _change(pair, what):
    net, group = pair.net, pair.optimizer.param_groups[0]
    entry = pair.optimizer.state[net.up.weight]
    if what == "clips":
        nn.utils.clip_grad_norm_(net.parameters(), 1e-4)
    elif what == "negates":
        net.up.weight.grad.neg_()
    elif what == "loads weights":
        net.load_state_dict({name: value + 1 for name, value in net.state_dict().items()})
    elif what == "edits data":
        net.up.weight.data[-1] = 0
    elif what == "decays":
        group["weight_decay"] = 0.5
    elif what == "tensor rate":
        group["lr"].mul_(2)
    elif what == "zeroes state":
        entry["exp_avg"].zero_()
    elif what == "resets the count":
        entry["step"].zero_()
    else:
        del pair.optimizer.state[net.up.weight]


CHANGES = {
    "clips": "the gradient of '.*' on rank 1 is not",
    "negates": "the gradient of 'up.weight' on rank 1 is not",
    "loads weights": "the weight '.*' on rank 1 is not",
    "edits data": "the weight 'up.weight' on rank 1 is not",
    "decays": "weight_decay is 0.01 on rank 0, but 0.5 on rank 1",
    "tensor rate": "the optimizer's 'lr' on rank 1 is not",
    "zeroes state": "the optimizer's state 'up.weight/exp_avg' on rank 1 is not",
    "resets the count": "count of steps for 'up.weight' on rank 1 is not",
    "deletes state": "'up.weight.*' on rank 1 is not",
}


def differing(rank, world, device, config):
    def make(net):
        return torch.optim.AdamW(net.parameters(), torch.tensor(0.01, device=device), fused=True)

    for what, message in CHANGES.items():
        pair = Pair(rank, world, device, make, config, dtype=torch.float32).train(2)
        pair.model.zero_grad()
        pair.backward()
        if rank == 1:
            _change(pair, what)
        with pytest.raises((gradhooks.DriftError, gradhooks.MismatchError), match=message):
            pair.optimizer.step()
            pair.model.check_weights()


@pytest.mark.parametrize("scatters", [True, False])
def test_one_difference_in_one_step_is_caught_and_named(run_on, scatters):
    run_on(2, differing, {"optimizer": {"shard": True, "overlap": True, "reduce_scatter": scatters}})


def differs_in_the_last_step(rank, world):
    pair = Pair(rank, world, "cuda", adamw).train(2)
    pair.model.zero_grad()
    pair.backward()
    pair.net.up.weight.grad.mul_(1 + rank)
    pair.optimizer.step()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.gpu
def test_a_difference_that_the_host_has_yet_to_hear_of_is_found_when_the_job_ends():
    with Ranks(2, gpu_env(2), once=True) as ranks:
        errors = [outcome.error for outcome in ranks.outcomes(differs_in_the_last_step)]
    assert any("DriftError" in (error or "") and "gradient of 'up.weight'" in error for error in errors)


def two_masters(rank, world, device, shard, shares_memory):
    net = nn.ParameterList([torch.ones(6, device=device, dtype=torch.bfloat16)])
    net.append(nn.Parameter(net[0].data) if shares_memory else net[0])
    model = gradhooks.DataParallel(net, config={"optimizer": {"master_weights": True, "shard": shard}})
    groups = [{"params": [net[0]], "lr": 4e-4}, {"params": [net[1]], "lr": 1e-3}]
    optimizers = [
        torch.optim.SGD(each, foreach=False)
        for each in ([groups] if shares_memory else [groups[:1], groups[1:]])
    ]
    for _ in range(60):
        model.zero_grad()
        sum(parameter.sum() for parameter in net.parameters()).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert_same(net[0].float(), torch.full((6,), 1 - 60 * 1.4e-3), tolerance=0.003)


@pytest.mark.parametrize(("shard", "shares_memory"), [(False, False), (True, False), (True, True)])
def test_two_masters_of_one_memory_lose_no_update(run_on, shard, shares_memory):
    run_on(2, two_masters, shard, shares_memory)


LOADS_FIRST = """
import sys
import gradhooks, torch

net = torch.nn.Linear(4, 1, bias=False).bfloat16()
optimizer, plain = (torch.optim.AdamW(net.parameters(), 1e-4) for _ in range(2))
saved = torch.load(sys.argv[1])
net.load_state_dict(saved["net"])
for each in (optimizer, plain):
    each.load_state_dict(saved["optimizer"])
assert plain.state[net.weight]["exp_avg"].dtype == torch.bfloat16
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = gradhooks.DataParallel(net, config={"optimizer": {"master_weights": True}})
model(torch.ones(4).bfloat16()).sum().backward()
optimizer.step()
torch.testing.assert_close(optimizer.state_dict()["state"], saved["next"], rtol=0, atol=0)
"""


def resumes_with_masters(rank, world, path):
    def make():
        torch.manual_seed(0)
        net = nn.Linear(4, 1, bias=False).bfloat16()
        return net, torch.optim.AdamW(net.parameters(), 1e-4)

    def train(model, optimizer, steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.ones(4).bfloat16()).sum().backward()
            optimizer.step()
        return optimizer.state_dict()

    config, (net, optimizer) = {"optimizer": {"master_weights": True, "shard": True}}, make()
    model = gradhooks.DataParallel(net, config=config)
    saved = copy.deepcopy({"optimizer": train(model, optimizer, 5), "net": net.state_dict()})
    saved["next"] = train(model, optimizer, 1)["state"]
    torch.save(saved, path if rank == 0 else io.BytesIO())
    net, optimizer = make()
    net.load_state_dict(saved["net"])
    optimizer.load_state_dict(saved["optimizer"])
    model = gradhooks.DataParallel(net, config=config)
    with counting_fetches() as fetched:
        optimizer.zero_grad()
        model(torch.ones(4).bfloat16()).sum().backward()
        optimizer.step()
    assert not fetched
    assert_same(optimizer.state_dict()["state"], saved["next"], tolerance=0)


def test_masters_that_are_loaded_before_wrapping_keep_every_bit_even_in_a_new_process(run, tmp_path):
    run(2, resumes_with_masters, tmp_path / "saved.pt")
    done = subprocess.run(
        [sys.executable, "-c", LOADS_FIRST, tmp_path / "saved.pt"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def compiles_others(rank, world):
    def compiled_nodes():
        torch.compiler.reset()
        other, nodes = nn.Linear(4, 4), []
        optimizer = torch.optim.AdamW(other.parameters())
        step = torch.compile(
            lambda: optimizer.step(), backend=lambda graph, _: nodes.extend(graph.graph.nodes) or graph
        )
        other(torch.ones(4)).sum().backward()
        step()
        return len(nodes)

    before, pair = compiled_nodes(), Pair(rank, world, "cpu", adamw, SHARD)
    pair.optimizer.step = torch.compile(pair.optimizer.step, backend="eager")
    pair.train(2).check()
    assert state_bytes(pair.optimizer) < 0.6 * state_bytes(pair.plain_optimizer)
    assert compiled_nodes() == before > 0


def test_another_optimizer_still_compiles_and_a_compiled_step_is_still_sharded():
    with Ranks(2) as ranks:
        ranks.run(compiles_others)
