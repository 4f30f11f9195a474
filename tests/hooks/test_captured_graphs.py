"""Hooks under torch.compile, symbolic_trace, jit.trace and export."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

from gradhooks import ParamOpHook, UnsupportedError, add_tracer, register_grad_hook, trace, use_hooks
from gradhooks.tracing import ProfilerTracer, spans
from tests.hooks.test_op_hooks import FORWARD, Log
from tests.hooks.test_tracing import logger

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")
X = torch.ones(1, 2)
needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()
    spans._compiled_away.clear()


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x):
        return self.layer(x + 1).relu()


class Busy(ParamOpHook):
    def pre_forward(self, params):
        params[0].data.mul_(1)


class Hooked(Plain):
    @trace("forward")
    def forward(self, x):
        with trace("layer", 1), use_hooks(Busy()):
            hidden = self.layer(x + 1)
        register_grad_hook(hidden, torch.neg)
        return hidden.relu()


OPS = {
    "torch.fx.symbolic_trace": lambda net: [n.target for n in torch.fx.symbolic_trace(net).graph.nodes],
    "torch.jit.trace": lambda net: [
        n.kind() for n in torch.jit.trace(net, X, check_trace=False).inlined_graph.nodes()
    ],
    "torch.export": lambda net: [n.target for n in torch.export.export(net, (X,)).graph.nodes],
    "torch.export strict": lambda net: [
        n.target for n in torch.export.export(net, (X,), strict=True).graph.nodes
    ],
}
TOOLS = [pytest.param(tool, marks=[needs_jit] if tool == "torch.jit.trace" else []) for tool in OPS]


@pytest.mark.parametrize("tool", TOOLS)
def test_hooks_inside_forward_leave_nothing_in_the_graph_and_say_so(tool):
    with add_tracer(ProfilerTracer), pytest.warns(UserWarning) as caught:
        hooked = OPS[tool](Hooked())
    assert hooked == OPS[tool](Plain())
    said = " ".join(str(warning.message) for warning in caught)
    assert f"op hooks do not run under {tool.split()[0]}" in said
    assert f"gradient hook registered under {tool.split()[0]}" in said


@pytest.mark.filterwarnings("ignore:gradhooks")
@pytest.mark.parametrize("tool", TOOLS)
def test_hooks_from_outside_leave_nothing_in_the_graph(tool):
    net = Plain()
    plain = OPS[tool](net)
    with register_grad_hook(net.layer.weight, torch.neg), use_hooks(Busy()):
        assert OPS[tool](net) == plain


def test_op_hooks_work_on_traced_and_exported_modules():
    for module in (torch.fx.symbolic_trace(Plain()), torch.export.export(Plain(), (X,)).module()):
        with use_hooks(log := Log()):
            module(X).sum().backward()
        assert len(log.calls) == 4


@needs_jit
def test_op_hooks_say_that_they_miss_torchscript():
    module = torch.jit.trace(Plain(), X)
    with use_hooks(Log()), pytest.warns(UserWarning, match="TorchScript"):
        module(X)


def test_spans_keep_a_full_graph_and_tracers_cause_no_recompile():
    @trace("decorated")
    def function(x):
        with trace("inside", 1):
            return x.sin()

    counter, log = CompileCounter(), []
    compiled = torch.compile(function, backend=counter, fullgraph=True)
    compiled(X)
    with pytest.warns(UserWarning, match="inside compiled code .'decorated', 'inside'"):
        handle = add_tracer(logger(log))
    with handle, trace("outside"):
        assert torch.equal(compiled(X), X.sin())
    assert log == ["<outside", "outside>"]
    assert (counter.frame_count, counter.op_count) == (1, 1)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_op_hooks_refuse_compiled_code_and_do_it_no_harm(fullgraph):
    counter = CompileCounter()
    compiled = torch.compile(Plain(), backend=counter, fullgraph=fullgraph)
    for _ in ("before it is compiled", "and after"):
        with use_hooks(Log()), pytest.raises(UnsupportedError, match=r"inside torch\.compile"):
            compiled(X)
        compiled(X)
    assert (counter.frame_count, counter.op_count) == (1, 3)
    with torch.compiler.set_stance("force_eager"), use_hooks(log := Log()):
        compiled(X)
    assert log.calls == FORWARD


def test_a_block_inside_compiled_code_is_refused():
    with pytest.raises(UnsupportedError, match=r"inside torch\.compile"):
        torch.compile(Hooked(), backend="eager")(X)


def test_compiled_code_without_parameters_runs_inside_a_block():
    net, loss = Plain(), torch.compile(lambda y: y.square().sum(), backend="aot_eager", fullgraph=True)
    with use_hooks(log := Log()):
        loss(net(X)).backward()
    assert len(log.calls) == 4


def test_gradient_hooks_run_with_compiled_code():
    def function(x):
        hidden = x * 3
        register_grad_hook(hidden, lambda grad: grad * 10)
        return hidden.sum()

    x = torch.ones(1, requires_grad=True)
    register_grad_hook(x, lambda grad: grad + 1)
    compiled = torch.compile(function, backend="aot_eager")
    for _ in range(2):
        compiled(x).backward()
    assert x.grad.item() == 2 * 31
