"""Compiled, traced and exported modules under the wrapper."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import gradhooks
from tests.core.oracle import assert_gradients, batch, capture_steps, descend, mean_gradients


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layers = nn.Linear(8, 520), nn.ModuleList(nn.Linear(520, 520) for _ in range(3))

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x).tanh()
        return x


def _train(rank, world, device, model, net, reference, steps):
    for step in range(steps):

        def loop(model, rank, step=step):
            model(batch(rank, step, device=device)).square().mean().backward()

        reference.load_state_dict(net.state_dict())
        net.zero_grad()
        loop(model, rank)
        assert_gradients(net, mean_gradients(reference, world, loop))
        descend(net)


def _compiled(rank, world, device, outside, fullgraph):
    torch.compiler.reset()
    graphs, events = [], []

    def backward_compiler(graph, inputs):
        def run(args):
            events.append("compute")
            return graph(*args)

        run._boxed_call = True
        return run

    def forward_compiler(graph, inputs):
        graphs.append(graph)
        return graph

    class Launches(gradhooks.Tracer):
        @classmethod
        @contextlib.contextmanager
        def trace(cls, event_name, arg):
            events.append(event_name)
            yield

    options = {
        "backend": aot_autograd(fw_compiler=forward_compiler, bw_compiler=backward_compiler),
        "fullgraph": fullgraph,
    }
    net, config = Deep().to(device), {"strategy": {"bucket_size": "1 MiB"}}
    reference = copy.deepcopy(net)
    wrapper = gradhooks.DataParallel(net if outside else torch.compile(net, **options), config=config)
    model, records = torch.compile(wrapper, **options) if outside else wrapper, capture_steps(wrapper)
    _train(rank, world, device, model, net, reference, 1)
    compiled = len(graphs)
    with torch._dynamo.config.patch(error_on_recompile=True):
        _train(rank, world, device, model, net, reference, 11)
        wrapper.reconfigure({"strategy": {"name": "layer", "bucket_size": "1 MiB"}})
        _train(rank, world, device, model, net, reference, 1)
        events.clear()
        with gradhooks.add_tracer(Launches):
            _train(rank, world, device, model, net, reference, 1)
    assert len(graphs) == compiled >= 3
    assert (
        "compute" in events[events.index("gradhooks.launch") :]
    )  # a bucket left while backward had work to do
    assert device != "cpu" or records[-1]["buckets"][0]["launched"] < records[-1]["backward_end"]
    assert wrapper.plan.buckets[0].names[0].startswith("layers.2.")


@pytest.mark.parametrize(("outside", "fullgraph"), [(True, False), (False, False), (False, True)])
def test_compile_is_exact_overlaps_and_never_recompiles(run_on, outside, fullgraph):
    run_on(2, _compiled, outside, fullgraph)


def _captured(rank, world, device, kind):
    net, example = Deep().to(device), batch(0, 0, device=device)
    reference = copy.deepcopy(net)
    captured = {
        "fx": lambda: torch.fx.symbolic_trace(net),
        "jit": lambda: torch.jit.trace(net, example),
        "export": lambda: torch.export.export(net, (example,)).module(),
    }[kind]()
    model = gradhooks.DataParallel(captured)
    _train(rank, world, device, model, captured, reference, 3)
    plain = torch.fx.symbolic_trace(reference).code
    wrapped = gradhooks.DataParallel(reference)
    assert torch.fx.symbolic_trace(wrapped.module).code == plain


@pytest.mark.parametrize("kind", ["fx", "jit", "export"])
def test_a_captured_module_trains(run_on, kind):
    if kind == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    run_on(2, _captured, kind)


def _compiled_autograd(rank, world):
    torch.compiler.reset()
    model = gradhooks.DataParallel(nn.Linear(8, 8))
    loss = model(batch(rank, 0)).sum()
    with (
        pytest.raises(Exception, match="compiled autograd would trace"),
        torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")),
    ):
        loss.backward()
    with (
        torch._dynamo.config.patch(compiled_autograd=True),
        pytest.raises(Exception, match="compiled autograd would"),
    ):
        torch.compile(lambda: model(batch(rank, 0)).sum().backward(), backend="eager")()


def test_compiled_autograd_is_refused(run):
    run(2, _compiled_autograd)


def _backward_in_compiled_code(rank, world):
    from torch._dynamo.convert_frame import register_bytecode_hook

    torch.compiler.reset()
    model, compiled = gradhooks.DataParallel(torch.nn.Linear(1, 1, bias=False)), set()
    step = torch.compile(lambda x: model(x).sum().backward(), backend="eager")
    with register_bytecode_hook(lambda code, _: compiled.add((code.co_filename, code.co_name))):
        for _ in range(12):
            model.zero_grad()
            step(torch.tensor([1.0 + 2 * rank]))
    ours = {name for file, name in compiled if file.startswith(gradhooks.__path__[0])}
    return model.module.weight.grad.item(), ours


def test_dynamo_leaves_our_hooks_alone_when_backward_is_called_from_compiled_code(run):
    assert run(2, _backward_in_compiled_code) == [(2, {"call"})] * 2
