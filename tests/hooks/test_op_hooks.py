import copy
import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradhooks import HookError, ParamOpHook, use_hooks
from gradhooks.op_hooks import current_op

FORWARD = ["pre_forward", "post_forward"]
BACKWARD = ["pre_backward", "post_backward"]


class Log(ParamOpHook):
    def __init__(self):
        self.calls, self.ops, self.params = [], [], []

    def note(self, call, params):
        self.calls.append(call)
        self.ops.append(current_op())
        self.params.append([id(param) for param in params])

    def pre_forward(self, params):
        self.note("pre_forward", params)

    def post_forward(self, params):
        self.note("post_forward", params)

    def pre_backward(self, params):
        self.note("pre_backward", params)

    def post_backward(self, params):
        self.note("post_backward", params)


def parameter(*shape):
    return nn.Parameter(torch.randn(shape))


def assign(a, b):
    x = torch.zeros(3, 2, 2)
    x[0] = a
    return x


@pytest.mark.parametrize(
    ("op", "name", "takes"),
    [
        (lambda a, b: F.linear(torch.ones(2), a, bias=b), "linear", "ab"),
        (lambda a, b: F.linear(torch.ones(3, 4, 2), a, b).relu_(), "linear", "ab"),
        (lambda a, b: torch.cat([a, torch.ones(1, 2), a]), "cat", "a"),
        (lambda a, b: torch.einsum("ij,j->i", [a, b]), "einsum", "ab"),
        (lambda a, b: a.unbind()[1], "unbind", "a"),
        (lambda a, b: torch.zeros(3, 2)[0].add_(b), "add_", "b"),
        (lambda a, b: a.T, "T", "a"),
        (assign, "__setitem__", "a"),
    ],
)
def test_four_callbacks_surround_an_op(op, name, takes):
    given = {"a": parameter(2, 2), "b": parameter(2)}
    with use_hooks(log := Log()):
        result = op(**given)
    assert log.calls == FORWARD
    result.sum().backward()
    assert log.calls == FORWARD + BACKWARD
    assert log.ops == [name] * 4
    assert log.params == [[id(given[key]) for key in takes]] * 4
    assert current_op() is None


def test_a_view_stands_for_its_parameter():
    weight = parameter(2, 2)
    with use_hooks(log := Log()):
        (torch.ones(2) @ weight.T).relu()
    assert log.ops == ["T", "T", "matmul", "matmul"]
    assert log.params == [[id(weight)]] * 4


def test_metadata_and_plain_tensors_are_not_ops():
    p = parameter(2)
    with use_hooks(log := Log()):
        assert (p.shape, p.size(), len(p), p.dtype, p.grad) == ((2,), (2,), 2, torch.float32, None)
        p.data, p.requires_grad = torch.zeros_like(p), True
        torch.ones(2, requires_grad=True).sum().backward()
    assert log.calls == []


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.conv = nn.Sequential(nn.Conv1d(5, 5, 1), nn.BatchNorm1d(5), nn.ReLU(inplace=True))
        self.lstm = nn.LSTM(8, 8, 2)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, dropout=0)

    def forward(self, tokens):
        x, (hidden, _) = self.lstm(self.conv(self.embed(tokens)))
        return (self.attention(x) @ self.embed.weight.T).square().mean() + hidden.sum()


@pytest.mark.filterwarnings("ignore:TF32")
@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_are_the_same_bits_and_callbacks_pair_up(autocast):
    plain, tokens = Mixed(), torch.randint(11, (3, 5))
    hooked = copy.deepcopy(plain)
    with torch.autocast("cpu", enabled=autocast), torch.backends.mkldnn.flags(enabled=False):
        plain(tokens).backward()
        with use_hooks(log := Log()):
            hooked(tokens).backward()
    for ours, theirs in zip(hooked.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)
    ops = len(log.calls) // 4
    assert log.calls == FORWARD * ops + BACKWARD * ops
    assert log.params == log.params[::-1]
    assert {key for keys in log.params for key in keys} == set(map(id, hooked.parameters()))


def test_blocks_nest_and_backward_remembers_them():
    outer, inner, p = Log(), Log(), parameter(2)
    with use_hooks(outer):
        loss = p.sum()
        with use_hooks(inner):
            loss = loss + p.mean()
            with use_hooks():
                loss = loss + p.norm()
        with pytest.raises(KeyError), use_hooks(inner):
            raise KeyError
        loss = loss + p.prod()
    with use_hooks(late := Log()):
        loss.backward()
    assert outer.ops == ["sum"] * 2 + ["prod"] * 4 + ["sum"] * 2
    assert inner.ops == ["mean"] * 4
    assert late.calls == []


def test_several_hooks_run_in_order():
    first, second, p = Log(), Log(), parameter(1)
    first.note = lambda call, params: second.calls.append("first")
    with use_hooks(first, second):
        p.sum().backward()
    assert second.calls == [entry for call in FORWARD + BACKWARD for entry in ("first", call)]


def test_threads_are_independent():
    here, there, p = Log(), Log(), parameter(2)
    inside = threading.Barrier(2, timeout=60)

    def work():
        p.norm()
        with use_hooks(there):
            inside.wait()
            p.mean()
            inside.wait()

    with use_hooks(here):
        (thread := threading.Thread(target=work)).start()
        inside.wait()
        p.sum()
        inside.wait()
    thread.join()
    assert (here.ops, there.ops) == (["sum"] * 2, ["mean"] * 2)


def test_pre_forward_may_replace_the_data():
    class Refill(ParamOpHook):
        def pre_forward(self, params):
            assert torch.is_grad_enabled()
            params[0].data = torch.full((2,), 3.0, dtype=torch.float64)

    p = nn.Parameter(torch.empty(0))
    with use_hooks(Refill()):
        p.square().sum().backward()
    assert p.grad.tolist() == [6, 6]


def test_a_frozen_parameter_gets_backward_callbacks_only_where_gradients_flow():
    layer = nn.Linear(2, 2).requires_grad_(False)
    with use_hooks(log := Log()):
        layer(layer(torch.ones(2)) + torch.ones(2, requires_grad=True)).sum().backward()
    assert log.calls == FORWARD * 2 + BACKWARD


def test_each_backward_pass_gets_a_pair_even_a_partial_one():
    layer, x = nn.Linear(2, 2), torch.ones(3, 4, 2, requires_grad=True)
    with use_hooks(log := Log()):
        loss = layer(x).sum()
    torch.autograd.grad(loss, x, retain_graph=True)
    torch.autograd.grad(loss, layer.bias, retain_graph=True)
    loss.backward()
    assert log.calls == FORWARD + BACKWARD * 3


def test_post_forward_runs_when_the_op_raises():
    p = parameter(2)
    with use_hooks(log := Log()), pytest.raises(RuntimeError, match="size"):
        p + torch.ones(3)
    assert log.calls == FORWARD


def test_nothing_outlives_the_block_and_its_graph():
    layer, log = nn.Linear(2, 2), Log()
    gc.disable()
    try:
        with use_hooks(log):
            result = layer(torch.ones(3, 4, 2))
        alive = weakref.ref(log)
        del log, result
        assert alive() is None
    finally:
        gc.enable()
    assert not torch.overrides.has_torch_function((layer.weight,))
    assert "__call__" not in vars(torch.jit.ScriptModule)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_around_a_checkpoint_warns(reentrant):
    layer, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    with pytest.warns(UserWarning, match="inside the checkpointed function"), use_hooks(Log()):
        checkpoint(layer, x, use_reentrant=reentrant)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_inside_a_checkpoint_sees_the_recomputation(reentrant):
    layer, log = nn.Linear(2, 2), Log()

    def block(x):
        with use_hooks(log):
            return layer(x).tanh()

    checkpoint(block, torch.ones(2, requires_grad=True), use_reentrant=reentrant).sum().backward()
    assert log.calls == FORWARD * 2 + BACKWARD


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_gets_forward_callbacks_and_no_warning(mode):
    p = parameter(1)
    with use_hooks(log := Log()), mode():
        p.sum()
    assert log.calls == FORWARD


def test_a_class_in_place_of_an_instance():
    with pytest.raises(HookError, match="instances of"), use_hooks(Log):
        pass
