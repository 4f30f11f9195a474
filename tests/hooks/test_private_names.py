"""What the hooks assume of torch's private names. The hooks' own tests cover the rest by their effects."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradhooks._torch import capture, fx_hooks, op_nodes
from gradhooks._torch.trace_time import runs_at_trace_time


def test_nodes_are_numbered_and_known_inside_their_hooks():
    x, seen = torch.ones(1, requires_grad=True), []
    number = op_nodes.next_number()
    used, unused = x.sin(), x.cos()

    def hook(grad_inputs, grad_outputs):
        seen.append(op_nodes.number(op_nodes.running_node()))
        seen.append((op_nodes.running_backward() >= 0, op_nodes.will_run(unused.grad_fn)))
        op_nodes.after_backward(lambda: seen.append(x.grad is not None))

    used.grad_fn.register_hook(hook)
    used.sum().backward()
    assert seen == [number, (True, False), True]
    assert op_nodes.running_backward() == -1
    assert op_nodes.base_of(x[:1]) is x


def test_both_kinds_of_checkpoint_are_recognised():
    seen = []

    def look(x):
        seen.append((op_nodes.inside_custom_function(), op_nodes.inside_checkpoint()))
        return x * 2

    x = torch.ones(1, requires_grad=True)
    checkpoint(look, x, use_reentrant=True)
    checkpoint(look, x, use_reentrant=False)
    with torch.no_grad(), torch.autograd.graph.save_on_cpu():
        look(x)
    assert seen == [(True, False), (False, True), (False, False)]


def test_graph_modules_have_hook_lists():
    module = torch.fx.symbolic_trace(nn.ReLU())
    assert getattr(module, fx_hooks.CREATE) == getattr(module, fx_hooks.ERASE) == []


def test_dynamo_runs_marked_functions_once_or_leaves_them_alone():
    seen = []

    @runs_at_trace_time
    def once():
        seen.append("once")

    @capture.never_compiled
    def always():
        seen.append(torch.compiler.is_dynamo_compiling())

    @torch.compile(backend="eager")
    def function(x):
        once()
        return x + 1

    for _ in range(2):
        function(torch.ones(1))
    torch.compile(lambda x: (always(), x + 1), backend="eager")(torch.ones(1))
    assert seen == ["once", False]
    assert capture.uncompiled(torch.compile(net := nn.Linear(1, 1), backend="eager")) is net
