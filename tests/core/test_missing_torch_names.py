"""On a torch that lacks a private name, a fast path falls back, and anything else says what is wrong."""

import importlib
import pkgutil
import re

import pytest
import torch
from torch import nn

import gradhooks
from gradhooks import _torch
from gradhooks._torch import autograd, cuda, names, op_nodes, products
from tests.core import test_early_products
from tests.ranks import Ranks


def forget(module, *paths):
    """Make this process one in which `module` was imported with these names gone from torch."""
    for path in paths:
        owner, _, name = path.rpartition(".")
        delattr(pkgutil.resolve_name(owner), name)
    importlib.reload(module)


def test_this_torch_has_every_name():
    for module in pkgutil.iter_modules(_torch.__path__):
        importlib.import_module(f"gradhooks._torch.{module.name}")
    assert not names.missing


def test_a_function_whose_names_exist_is_left_as_it_is():
    assert names.needs("torch:Tensor._version")(print) is print


@pytest.mark.parametrize("name", ["torch._C:_gone", "torch._gone:name", "torch:Tensor._gone.name"])
def test_a_missing_name_raises_at_the_call_or_gives_way(name, monkeypatch):
    monkeypatch.setattr(names, "missing", set())
    function = names.private(name)
    message = f"{name.replace(':', '.')}, which torch {torch.__version__} does not have"
    with pytest.raises(gradhooks.UnsupportedError, match=re.escape(message)):
        function()
    assert names.private(name, abs)(-2) == 2 and names.missing == {name}


def _op_hooks(rank, world):
    forget(op_nodes, "torch.autograd._get_sequence_nr")
    with gradhooks.use_hooks(gradhooks.ParamOpHook()):
        nn.Linear(1, 1)(torch.ones(1))


def test_op_hooks_name_the_torch_that_they_cannot_run_on():
    with Ranks(1) as ranks:
        error = ranks.outcomes(_op_hooks)[0].error
    assert error.startswith("UnsupportedError") and f"torch {torch.__version__}" in error


def test_fx_observers_do_too():
    module = torch.fx.symbolic_trace(nn.ReLU())
    del module._create_node_hooks
    with pytest.raises(gradhooks.UnsupportedError, match=re.escape(torch.__version__)):
        gradhooks.fx.observe(module, on_create=print)


def _early_products(rank, world, module, path):
    before = test_early_products._use(rank, world, "linear")
    forget(importlib.import_module(module), path)
    return before > 0, test_early_products._use(rank, world, "linear") > 0


@pytest.mark.parametrize(
    ("module", "path", "still_early"),
    [
        (products.__name__, "torch._C._pop_torch_dispatch_stack", False),
        (autograd.__name__, "torch._C._functions.EmbeddingBackward0", True),
    ],
)
def test_a_fast_path_stands_back_and_the_mean_still_comes(module, path, still_early):
    with Ranks(2) as ranks:
        assert ranks.run(_early_products, module, path) == [(True, still_early)] * 2


def _one_by_one(rank, world):
    vars(torch).pop("foreach", None)
    forget(
        autograd,
        "torch._foreach_copy_",
        "torch._foreach_zero_",
        "torch._utils._flatten_dense_tensors",
        "torch._utils._unflatten_dense_tensors",
    )
    tensors = [torch.arange(4.0).view(2, 2).T, torch.ones(())]
    flat = autograd.flatten(tensors)
    autograd.foreach_zero(tensors)
    assert flat.tolist() == [0, 2, 1, 3, 1] and not any(tensor.any() for tensor in tensors)
    autograd.foreach_copy(tensors, autograd.unflatten(flat, tensors))
    return [tensor.tolist() for tensor in tensors]


def test_tensors_are_copied_one_by_one_without_the_batched_calls():
    with Ranks(1) as ranks:
        assert ranks.run(_one_by_one) == [[[[0, 2], [1, 3]], 1]]


@pytest.mark.gpu
def test_the_slower_way_to_name_a_stream_gives_the_same_key():
    with torch.cuda.stream(torch.cuda.Stream(0)):
        assert cuda._stream_key(0) == cuda.stream_key_reader()(0)
