"""What runs under DDP runs here."""

import copy
import gc
import pickle
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _BufferCommHookLocation

import gradhooks
from gradhooks.integrations.replace_ddp import replace_ddp
from tests.core.oracle import batch, mlp

aten = torch.ops.aten


def one_weight(device="cpu"):
    return nn.Linear(1, 1, bias=False).to(device)


def gradient(model, rank, device="cpu"):
    """2 if it was reduced over two ranks."""
    model.zero_grad()
    model(torch.tensor([1.0 + 2 * rank], device=device)).sum().backward()
    return next(model.parameters()).grad.item()


class Forwarding(gradhooks.DataParallel):
    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.module, name)


def _namesakes(rank, world):
    def net():
        made = one_weight()
        made.config, made.plan, made.stats = types.SimpleNamespace(hidden_size=1), "theirs", {"own": 1}
        return made

    forwarding = Forwarding(net())
    assert (forwarding.config.hidden_size, forwarding.plan, forwarding.stats) == (1, "theirs", {"own": 1})
    assert gradient(forwarding, rank) == 2 and Forwarding(one_weight()).config.overlap
    model = gradhooks.DataParallel(net(), config={"overlap": False})
    assert not model.config.overlap and model.plan.buckets
    model.config = model.module.config
    model.plan = model._group = model._local = model._defaults = "assigned"
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert (each.config.hidden_size, each.plan, each._defaults) == (1, "assigned", "assigned")
        assert gradient(each, rank) == 2 and not each.gradhooks_config.overlap


def test_the_wrappers_attributes_give_way_to_the_models(run):
    run(2, _namesakes)


def _shallow_copy(rank, world, device):
    first = gradhooks.DataParallel(one_weight(device))
    model = type(first).__new__(type(first))
    model.__dict__.update(first.__dict__)
    del first
    gc.collect()
    with model.no_sync():
        local = gradient(model, rank, device)
    return local, gradient(model, rank, device)


def test_a_copy_of_the_wrappers_dict_is_the_same_wrapper(run_on):
    assert run_on(2, _shallow_copy) == [(1, 2), (3, 2)]


def _replicated(rank, world, device):
    from torch.distributed._composable.replicate import replicate

    with replace_ddp() as replacement:
        model = replicate(one_weight(device))
        reduced = gradient(model, rank, device)
    model.set_requires_gradient_sync(False)
    return replacement.wrappers, reduced, gradient(model, rank, device)


def test_torchs_replicate_under_replace_ddp(run_on):
    assert run_on(2, _replicated) == [(1, 2, 1), (1, 2, 3)]


def _ignored(rank, world, outer, way):
    net = nn.Sequential(
        gradhooks.DataParallel(one_weight()) if way == "inner" else one_weight(), one_weight()
    )
    net[1].weight.data.fill_(1)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["0.module.weight", "0.weight"])
    return gradient(outer(torch.compile(net, backend="eager") if way == "compiled" else net), rank)


def test_ignore_lists_hold_whatever_wraps_the_module(run):
    assert run(2, _ignored, gradhooks.DataParallel, "compiled") == [1, 3]
    assert run(2, _ignored, gradhooks.DataParallel, "inner") == [2, 2]
    assert run(2, _ignored, DistributedDataParallel, "inner") == [2, 2]


class Packed(torch.Tensor):
    """Like a quantised weight, it knows only the ops that DDP needs."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, plain):
        return torch.Tensor._make_wrapper_subclass(cls, plain.shape, dtype=plain.dtype, device=plain.device)

    def __init__(self, plain):
        self.plain = plain

    @classmethod
    def __torch_dispatch__(cls, op, kinds, args, kwargs=None):
        if op in (aten.detach.default, aten.view.default):
            return Packed(op(args[0].plain, *args[1:]))
        if op is aten.cat.default:
            return torch.cat([getattr(each, "plain", each) for each in args[0]])
        if op is aten.copy_.default:
            args[0].plain.copy_(args[1])
            return args[0]
        raise NotImplementedError(str(op))


def _quantised(rank, world, device, dtype):
    net = one_weight(device)
    net.base = nn.Parameter(Packed(torch.full((2, 2), 1.0 + rank, dtype=dtype, device=device)), False)
    return gradient(gradhooks.DataParallel(net), rank, device), net.base.plain.sum().item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_frozen_tensor_subclass_is_copied_from_rank_0(run_on, dtype):
    assert run_on(2, _quantised, dtype) == [(2, 4), (2, 4)]


def _sum_buffers(state, buffers):
    for buffer in buffers.values():
        dist.all_reduce(buffer)


def _buffer_hook(rank, world, device, location):
    torch.manual_seed(0)
    net = nn.Sequential(mlp(), nn.BatchNorm1d(8, momentum=0.5)).to(device)
    models = DistributedDataParallel(copy.deepcopy(net)), gradhooks.DataParallel(net)
    for model in models:
        model._register_buffer_comm_hook(None, _sum_buffers, location)
        for step in range(3):
            model(batch(rank, step, device=device)).pow(3).sum().backward()
    torch.testing.assert_close(*(list(model.buffers()) for model in models))


def test_buffer_communication_hooks(run_on):
    run_on(2, _buffer_hook, _BufferCommHookLocation.PRE_FORWARD)
    run_on(2, _buffer_hook, _BufferCommHookLocation.POST_FORWARD)


def _mesh(rank, world):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "others"))["replicas"]
    model = gradhooks.DataParallel(one_weight(), device_mesh=mesh)
    return model.device_mesh is mesh, gradient(model, rank)


def test_a_slice_of_a_device_mesh(run):
    assert run(4, _mesh) == [(True, 3), (True, 5)] * 2


def _profiled(rank, world, device):
    model = gradhooks.DataParallel(one_weight(device))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(2):
            gradient(model, rank, device)
    name = "nccl:all_reduce" if device == "cuda" else "gradhooks shared_memory: bucket 0 (weight)"
    return sum(event.name == name for event in profile.events()) >= 2


def test_transfers_show_in_torchs_profiler(run_on):
    assert run_on(2, _profiled) == [True, True]


def _two_groups(rank, world, device):
    first = gradhooks.DataParallel(one_weight(device), config={"overlap": device == "cpu"})
    second = gradhooks.DataParallel(
        one_weight(device), process_group=dist.new_group(), config={"overlap": device == "cpu"}
    )
    for model in (first, second):
        model.module.weight.data.fill_(1)
    both = nn.Sequential(*[first, second][:: 1 - 2 * rank])
    return [gradient(both, rank, device) for _ in range(3)]


def test_wrappers_on_two_groups_in_another_order_on_each_rank(run_on):
    assert run_on(2, _two_groups) == [[2, 2, 2]] * 2


def _optimizer_in_backward(rank, world, device, before_wrapping):
    net = one_weight(device)
    net.weight.data.zero_()
    if before_wrapping:
        _apply_optimizer_in_backward(torch.optim.SGD, net.parameters(), {"lr": 1})
    model = gradhooks.DataParallel(net)
    if not before_wrapping:
        _apply_optimizer_in_backward(torch.optim.SGD, net.parameters(), {"lr": 1})
    for _ in range(3):
        model(torch.tensor([1.0 + 2 * rank], device=device)).backward()
    return net.weight.item(), net.weight.grad


@pytest.mark.parametrize("before_wrapping", [True, False])
def test_an_optimizer_in_backward_steps_on_the_mean(run_on, before_wrapping):
    assert run_on(2, _optimizer_in_backward, before_wrapping) == [(-6, None)] * 2
