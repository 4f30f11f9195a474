"""Each private torch name that the reducer uses still does what it relies on."""

import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch.autograd.graph import get_gradient_edge
from torch.distributed.algorithms.join import Join, Joinable
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from gradhooks._torch import autograd, ddp, distributed, nccl
from gradhooks.comm.collective import Gloo, finished
from gradhooks.reducer.backward_end import at_end_of_backward


def leaf():
    return torch.ones(3, requires_grad=True)


def test_a_callback_runs_after_the_outermost_backward_or_is_dropped():
    events, x, inner = [], leaf(), leaf()
    inner.register_hook(
        lambda _: at_end_of_backward(lambda: events.append("end"), lambda: events.append("raise"))
    )
    x.register_hook(lambda _: events.append(autograd.in_backward()))
    checkpoint(lambda y: y * inner, x * 2, use_reentrant=True).sum().backward()
    assert events == [True, "end"] and not autograd.in_backward()
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        try:
            checkpoint(lambda y: y * inner, x * 2, use_reentrant=True).sum().backward()
        finally:
            assert events[-1] == "raise"


def test_the_engine_says_which_leaves_will_accumulate():
    used, unused, answers = leaf(), leaf(), []
    output = (used * 2).sum()
    nodes = [get_gradient_edge(tensor).node for tensor in (used, unused)]
    output.register_hook(lambda _: answers.append([autograd.will_accumulate(node) for node in nodes]))
    torch.autograd.grad(output, used, retain_graph=True)
    output.backward()
    assert answers == [[False, False], [True, False]]
    assert autograd.is_accumulator(nodes[0]) and not autograd.is_accumulator(output.grad_fn)


def test_post_accumulate_hooks_run_in_the_order_of_their_table():
    x, calls = leaf(), []
    first = x.register_post_accumulate_grad_hook(lambda _: calls.append(1))
    x.register_post_accumulate_grad_hook(lambda _: calls.append(2))
    table = autograd.post_accumulate_hooks(x)
    table[first.id] = table.pop(first.id)
    x.sum().backward()
    assert calls == [2, 1] and not autograd.has_grad_hooks(x)
    x.register_hook(id)
    assert autograd.has_grad_hooks(x)


def test_owners_and_versions_are_counted():
    x, holder = torch.zeros(3), leaf()
    storages, tensors = autograd.storage_owners(x), sys.getrefcount(x)
    alias, holder.grad = x.detach(), x
    autograd.foreach_copy([alias], [torch.ones(3)])
    assert (autograd.storage_owners(x), sys.getrefcount(x)) == (storages + 1, tensors + 1)
    assert autograd.version(x) == 1 and x.tolist() == [1, 1, 1]


@pytest.mark.parametrize("padding", [None, 2])
def test_a_lookups_node_gives_its_indices(padding):
    table, ids = torch.nn.Embedding(5, 2, padding_idx=padding), torch.tensor([1, 1, 4])
    node = table(ids).grad_fn
    assert autograd.is_plain_lookup(node) and autograd.lookup_indices(node) == (ids, padding)
    assert not autograd.is_plain_lookup(checkpoint(table, ids, use_reentrant=False).grad_fn)
    assert list(autograd.module_tables(table)[0]) == ["weight"]
    table.sparse = True
    table(ids).sum().backward()
    assert autograd.sparse_parts(table.weight.grad)[0].tolist() == [[1, 1, 4]]


def _backend(rank, world):
    backend = distributed.gloo_backend(
        dist.PrefixStore("own", dist.group.WORLD.get_group_store()), rank, world
    )
    issued, value = distributed.collectives_issued(dist.group.WORLD), torch.tensor([rank + 1.0])
    if rank == 0:
        work = distributed.all_reduce(backend, value, True)
        assert not finished(work, 0.01)  # and it goes on
    dist.barrier()
    work = work if rank == 0 else distributed.all_reduce(backend, value, True)
    assert finished(work, 60) and value.item() == 3
    assert distributed.collectives_issued(dist.group.WORLD) == issued + 1
    transport, out = Gloo(backend, threading.Event()), torch.zeros(2)
    transport.all_to_all(out, torch.tensor([0.0, 1.0]) + 2 * rank)
    assert out.tolist() == [rank, rank + 2]
    transport.broadcast(out, 1)
    transport.all_gather(both := torch.zeros(4), out)
    assert both.tolist() == [1, 3, 1, 3]


def test_gloo_on_a_named_interface():
    assert distributed.gloo_backend(dist.HashStore(), 0, 1, "lo").size() == 1
    with pytest.raises(RuntimeError, match="nosuch0"):
        distributed.gloo_backend(dist.HashStore(), 0, 1, "nosuch0")


def test_a_backend_of_our_own(run):
    run(2, _backend)


def _synchronous(rank, world):
    store = dist.PrefixStore("synchronous", dist.group.WORLD.get_group_store())
    own = nccl.OwnBackend(store, dist.group.WORLD, torch.device("cuda", torch.cuda.current_device()), 60)
    backend, sums = own.collectives, []
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):  # the first call connects, and blocks the host
            value = torch.full((1 << 20,), rank + 1.0, device="cuda")
            distributed.all_reduce(backend, value, False)
            sums.append(value.mean())  # on the simulator, a race unless the collective was on this stream
        sums = [each.item() for each in sums]
    backend.shutdown()
    return sums


@pytest.mark.gpu
def test_a_synchronous_collective_is_ordered_on_the_current_stream_with_no_wait(run_nccl):
    assert run_nccl(2, _synchronous) == [[3, 3]] * 2


def test_ddps_private_names():
    previous = ddp.set_active_ddp("ours")
    assert DistributedDataParallel._get_active_ddp_module() == "ours" == ddp.set_active_ddp(previous)
    net = torch.nn.Linear(1, 1)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["bias"])
    assert ddp.ignored_names(net) == {"bias"}
    assert ddp.map_tensors(torch.neg, {"a": [torch.ones(())], "b": 1}) == {"a": [-1], "b": 1}
    assert ddp.inputs_to_device((), {}, torch.device("cpu")) == ((), {})
    assert ddp.inputs_to_device((1,), {"x": torch.ones(1)}, torch.device("cpu")) == ((1,), {"x": 1})
    assert not ddp.compiled_autograd_is_on()


def _join_settings(rank, world):
    class Member(Joinable):
        join_device, join_process_group = torch.device("cpu"), dist.group.WORLD

        def __init__(self):
            super().__init__()

        def join_hook(self, **kwargs):
            return None

    member = Member()
    before = ddp.join_settings(member)
    Join([member], throw_on_early_termination=True)
    return before, ddp.join_settings(member)


def test_join_settings(run):
    assert run(2, _join_settings)[0] == ((False, False), (True, True))


def test_tensors_are_flattened_into_new_memory_and_back():
    tensors = [torch.arange(6.0).view(2, 3).T, torch.ones(())]
    flat = autograd.flatten(tensors)
    assert all(map(torch.equal, autograd.unflatten(flat, tensors), tensors))
    assert autograd.flatten([flat]).data_ptr() != flat.data_ptr()
    autograd.foreach_zero(tensors)
    assert flat.sum() == 16 and not any(tensor.any() for tensor in tensors)


def _destroyed(rank, world):
    group, calls = dist.new_group(), []
    distributed.on_destroy(group, lambda: calls.append("destroyed"))
    assert dist.get_process_group_ranks(group) == [0, 1] and not calls
    dist.destroy_process_group(group)
    return calls


def test_destroying_a_group_that_is_still_held_is_noticed(run):
    assert run(2, _destroyed) == [["destroyed"]] * 2
