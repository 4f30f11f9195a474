import copy
import pickle
from xml.etree import ElementTree

import pytest
import torch
from torch import nn
from torch.fx.passes.infra.pass_base import PassResult

from gradhooks import HookError, add_tracer, fx
from tests.hooks.test_tracing import logger


class Net(nn.Module):
    def forward(self, x):
        x.cos()
        return torch.relu(x + 1).neg().abs().exp()


@pytest.fixture
def module():
    return torch.fx.symbolic_trace(Net())


def relu_to_tanh(module):
    for node in module.graph.find_nodes(op="call_function", target=torch.relu):
        with module.graph.inserting_after(node):
            node.replace_all_uses_with(module.graph.call_function(torch.tanh, node.args))
        module.graph.erase_node(node)


def names(nodes):
    return [node.name for node in nodes]


def test_observers_are_removed_one_by_one(module):
    first, second = [], []
    with fx.observe(module, on_create=second.append, on_erase=second.append):
        with fx.observe(module, on_create=first.append, on_erase=first.append):
            relu_to_tanh(module)
        module.graph.eliminate_dead_code()
    module.graph.placeholder("unseen")
    assert names(first) == ["tanh", "relu"]
    assert names(second) == ["tanh", "relu", "cos"]


def test_an_observer_that_removes_itself_does_not_hide_the_event_from_others(module):
    seen = []
    handle = fx.observe(module, on_erase=lambda node: seen.append(handle.remove()))
    fx.observe(module, on_erase=lambda node: seen.append(node.name))
    relu_to_tanh(module)
    module.graph.eliminate_dead_code()
    assert seen == [True, "relu", "cos"]


def test_copies_are_not_observed(module):
    seen = []
    with fx.observe(module, on_create=lambda node: seen.append(node)):
        relu_to_tanh(copy.deepcopy(module))
        relu_to_tanh(pickle.loads(pickle.dumps(module)))
    assert seen == []


def test_mistakes_are_named(module):
    with pytest.raises(HookError, match="GraphModule, not Graph"):
        fx.observe(module.graph, on_create=print)
    with pytest.raises(HookError, match="on_create"):
        fx.observe(module)


def test_the_log_of_passes(module, tmp_path):
    log, spans = fx.PassLog(), []
    with add_tracer(logger(spans)):
        assert log.run("swap", relu_to_tanh, module) is module
        with log.record("<dce>", module):
            module.graph.erase_node(module.graph.placeholder("scratch"))
            module.graph.eliminate_dead_code()
    summary = [(p.name, names(p.added), names(p.removed), p.temporary) for p in log.passes]
    assert summary == [("swap", ["tanh"], ["relu"], 0), ("<dce>", [], ["cos"], 1)]
    assert spans[::2] == ["<gradhooks.pass swap", "<gradhooks.pass <dce>"]
    assert [line.split()[2:] for line in str(log).splitlines()] == [
        ["added", "removed"],
        ["1:", "tanh", "1:", "relu"],
        ["0", "1:", "cos"],
    ]
    log.save_svg(tmp_path / "passes.svg")
    texts = [element.text for element in ElementTree.parse(tmp_path / "passes.svg").findall(".//{*}text")]
    assert texts[:7] == ["swap", "... 2 unchanged", "add", "- relu", "+ tanh", "neg", "... 3 unchanged"]
    assert "<dce>" in texts


def test_passes_that_copy_retarget_or_raise(module):
    def on_a_copy(module):
        relu_to_tanh(other := copy.deepcopy(module))
        return PassResult(other, True)

    log = fx.PassLog()
    assert log.run("copy", on_a_copy, module) is not module
    with pytest.raises(KeyError), log.record("retarget", module):
        module.graph.find_nodes(op="call_method", target="exp")[0].target = "log"
        raise KeyError
    changes = [[node.target for node in record.removed + record.added] for record in log.passes]
    assert changes == [["relu", "tanh"], ["exp", "log"]]
