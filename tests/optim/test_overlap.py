"""`optimizer.overlap`: the gather hides in the next forward, and no read sees a stale weight."""

import copy
import json
import pickle
import time
from functools import cache

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import gradhooks
from gradhooks.optim import gather, partition
from gradhooks.telemetry import flush_all
from tests.optim.support import OVERLAP, SHARD, assert_same
from tests.optim.uses import saved, through_data


class Stack(nn.Module):
    """Its forward goes against the order in which the layers were registered."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
        self.attention = nn.MultiheadAttention(8, 2)

    def forward(self, x):
        x = self.attention(x, x, x)[0]
        for layer in reversed(self.layers):
            x = layer(x).tanh()
        return x.square().mean()


@pytest.fixture(autouse=True)
def _restore(run_on):
    yield
    run_on(2, slow_down, 0)


def slow_down(rank, world, device, seconds, original=(gather._Launch.run, partition._FIRST_BUCKET_BYTES)):
    """Small buckets whose weights come late on CPU. On the simulator, a read that does not wait is a race."""

    def slow(*args):
        time.sleep(seconds if device == "cpu" else 0)
        original[0](*args)

    gather._Launch.run, partition._FIRST_BUCKET_BYTES = (slow, 256) if seconds else original


@cache
def other_group():
    """Any backward in the sharded model's own group would wait for its gather."""
    return dist.new_group()


class Twins:
    """The same model under a sharded optimizer that overlaps, and under a whole one."""

    def __init__(self, rank, world, device, make=Stack, config=OVERLAP, seconds=0.005):
        slow_down(rank, world, device, seconds)
        self.nets, self.models, self.optimizers = [], [], []
        for each, group in (({}, other_group()), (config, None)):
            torch.manual_seed(0)
            self.nets.append(make().to(device, torch.float64))
            self.models.append(gradhooks.DataParallel(self.nets[-1], process_group=group, config=each))
            self.optimizers.append(torch.optim.AdamW(self.nets[-1].parameters(), lr=0.05))
        torch.manual_seed(rank)
        self.x = torch.randn(3, 8, dtype=torch.float64).to(device)

    def step(self, read=lambda net: None):
        """`read` runs just after each optimizer's step, and must give the same for both."""
        seen = []
        for net, model, optimizer in zip(self.nets, self.models, self.optimizers, strict=True):
            optimizer.zero_grad()
            (loss := model(self.x)).backward()
            optimizer.step()
            seen.append([loss.item(), read(net)])
        assert_same(*seen)

    def pending(self):
        """Whether each guarded parameter's gather was left for a read to wait for."""
        guards = self.optimizers[1]._gradhooks_stepper.shardings[0].gather._guards
        return [not guard._has_waited for guard in guards]


def clamp(net):
    with torch.no_grad():
        net.layers[0].weight.clamp_(-0.2, 0.2)
    net.layers[1].weight.data = net.layers[1].weight.data * 0.9


def evaluate(net):
    with torch.no_grad():
        return net(torch.ones_like(net.layers[0].bias).expand(2, 8))


def copied(net):
    twin = copy.deepcopy(net)
    assert {type(p) for p in twin.parameters()} == {nn.Parameter}
    return list(twin.parameters())


def foreach(net):
    targets = [torch.empty(p.shape, dtype=p.dtype, device=p.device) for p in net.parameters()]
    with torch.no_grad():
        torch._foreach_copy_(targets, list(net.parameters()))
    return targets


def with_no_torch_function(net):
    """As C++ code does that is handed the parameter. Its gradient must not be lost either."""
    with torch._C.DisableTorchFunction():
        square = net.layers[0].weight.square().sum()
    return square.detach(), torch.autograd.grad(square, net.layers[0].weight)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return weight * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


READS = [
    lambda net: torch.tensor(net.layers[0].weight),
    lambda net: torch.as_tensor(net.layers[0].weight, dtype=torch.complex128).detach(),
    lambda net: torch.asarray(net.layers[0].weight, copy=True, requires_grad=False),
    lambda net: torch.ones(1, dtype=torch.float64).new_tensor(net.layers[0].weight),
    lambda net: net.layers[0].weight.as_subclass(torch.Tensor).detach().clone(),
    lambda net: torch.autograd.grad(Doubled.apply(net.layers[0].weight).sum(), net.layers[0].weight),
    lambda net: through_data(net.layers[0].weight),
    with_no_torch_function,
    lambda net: net.layers[0].weight.data.clone(),
    lambda net: copy.deepcopy(net.state_dict()),
    lambda net: saved(list(net.parameters())),
    lambda net: pickle.loads(pickle.dumps(net.layers[0].weight)),
    lambda net: net.layers[0].weight.tolist(),
    lambda net: F.linear(input=net.layers[1].weight, weight=net.layers[0].weight).detach(),
    lambda net: nn.utils.parameters_to_vector(net.parameters()).detach(),
    lambda net: torch.func.functional_call(
        net.layers[0], dict(net.layers[1].named_parameters()), net.layers[2].bias
    ).detach(),
    copied,
    foreach,
    clamp,
    evaluate,
]


def every_read(rank, world, device):
    twins = Twins(rank, world, device)
    twins.step()
    for read in READS:
        twins.step()
        assert all(twins.pending()) and len(twins.pending()) > 2
        twins.optimizers[1].zero_grad()
        assert [(p.shape, p.dtype, p.requires_grad, p.grad) for p in twins.nets[1].parameters()]
        assert all(twins.pending())
        twins.step(read)
    twins.step(lambda net: twins.models[twins.nets.index(net)].check_weights())
    return twins.optimizers[1]._gradhooks_stepper.shardings[0]._order


def test_the_step_returns_early_in_the_order_of_use_and_every_read_waits(run_on):
    first, second = run_on(2, every_read)
    assert first == second and first == [3, 4, 2, 1, 0]


def takes_the_address(rank, world, device):
    twins = Twins(rank, world, device)
    twins.step()
    twins.step()
    with pytest.raises(RuntimeError, match="data pointer|optimizer.overlap"), torch._C.DisableTorchFunction():
        twins.nets[1].layers[0].weight.data_ptr()
    twins.step()


def test_code_that_takes_the_address_unseen_gets_an_error(run_on):
    run_on(2, takes_the_address)


class WithBuffers(Stack):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x):
        return super().forward(self.norm(x))


def with_buffers(rank, world, device):
    twins = Twins(rank, world, device, WithBuffers)
    for _ in range(4):
        twins.step(lambda net: net.norm.running_mean.clone())
    replica, where = twins.models[1]._replica(), twins.x.device
    assert all(twins.pending())
    return replica.comm.broadcast_channel(where, 0) is replica.reducer.channels[where]


def test_a_forwards_broadcast_of_buffers_does_not_queue_behind_the_gather(run_on):
    assert run_on(2, with_buffers) == [False] * 2


def aliases(rank, world, device):
    twins = Twins(rank, world, device)
    twins.step()
    twins.step()
    assert all(twins.pending())
    early = {net: net.layers[1].bias.detach() for net in twins.nets}
    twins.step(lambda net: early[net].clone())
    assert twins.pending().count(False) == 1
    if device == "cpu" and hasattr(torch.jit, "script"):
        scripted = {net: torch.jit.script(net.layers[3]) for net in twins.nets}
        twins.step(lambda net: scripted[net](twins.x).detach())


def test_an_alias_or_a_script_module_is_waited_for_up_front(run_on):
    run_on(2, aliases)


class Unseen(Stack):
    """As a C++ extension would, it reads one weight with no torch function, and then again with one."""

    def forward(self, x):
        with torch._C.DisableTorchFunction():
            x = F.linear(x, self.layers[0].weight) * self.layers[1].bias
        return super().forward(x)


def unseen_reads(rank, world, device):
    twins = Twins(rank, world, device, Unseen)
    for _ in range(4):
        twins.step()
    assert any(twins.pending())


def test_a_read_that_no_guard_sees_is_waited_for_up_front(run_on):
    run_on(2, unseen_reads)


def compiled(rank, world, device, late):
    torch.compiler.reset()
    twins, graphs = Twins(rank, world, device), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for step in range(5):
        if step == (3 if late else 0):
            layer = twins.nets[1].layers[0]
            layer.forward = torch.compile(
                lambda x, layer=layer: x @ layer.weight.T + layer.bias, backend=backend, fullgraph=True
            )
        twins.step()
    assert len(graphs) == 1 and any(twins.pending())


@pytest.mark.parametrize("late", [False, True])
def test_a_compiled_part_gets_whole_weights_and_compiles_once(run_on, late):
    run_on(2, compiled, late)


def checked_often(rank, world, device):
    twins = Twins(rank, world, device, config=OVERLAP | {"watchdog": {"check_weights_every": 1}})
    for _ in range(8):
        twins.step()


def test_the_weight_check_waits_too(run_on):
    run_on(2, checked_often)


class TwoStreams(Stack):
    def forward(self, x):
        side, main = self.__dict__.setdefault("side", torch.cuda.Stream()), torch.cuda.current_stream()
        side.wait_stream(main)
        loss = super().forward(x)
        with side, torch.no_grad():
            seen = self.layers[0].weight.sum()
        main.wait_stream(side)
        seen.record_stream(main)
        return loss + seen


def two_streams(rank, world, device):
    twins = Twins(rank, world, device, TwoStreams if device == "cuda" else Stack)
    for _ in range(4):
        twins.step()
    assert all(twins.pending())


def test_each_stream_that_reads_waits_for_itself(run_on):
    run_on(2, two_streams)


def timed(rank, world, device, folder, config):
    slow_down(rank, world, device, 0.02)
    model = gradhooks.DataParallel(Stack().to(device), config=config | {"telemetry": {"dir": str(folder)}})
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(14):
        optimizer.zero_grad()
        model(torch.ones(3, 8, device=device)).backward()
        optimizer.step()
    time.sleep(0.1)
    stats = model.stats()
    flush_all()
    return stats


@pytest.mark.parametrize(("config", "place"), [(SHARD, 0), (OVERLAP, 1)], ids=["at once", "overlap"])
def test_the_wait_for_the_gather_is_communication_and_no_ones_work(run_on, device, tmp_path, config, place):
    stats = run_on(2, timed, tmp_path, config)[0]
    records = map(json.loads, (tmp_path / "rank-0.jsonl").read_text().splitlines())
    last = [record for record in records if record["kind"] == "step"][-1]
    assert stats["gather_ms"] > 0 and last["gather_ms"][place] > 0
    if device == "cpu":
        from typer.testing import CliRunner

        from gradhooks.cli import app

        report = json.loads(CliRunner().invoke(app, ["report", str(tmp_path), "--json"]).stdout)
        assert report["cause"] == "communication" and report["gather_ms"] > 0.5 * report["mean_step_ms"]
        text = " ".join(CliRunner().invoke(app, ["report", str(tmp_path)]).stdout.split())
        assert "new weights" in text and ("optimizer.overlap=true" in text) == (config is SHARD)
