"""The rules for contexts, and for ending a communicator, that only a real cluster would otherwise show."""

import threading

import torch
import torch.distributed as dist

from tests.cudasim.support import ONLY_SIMULATED, fresh_ranks

pytestmark = ONLY_SIMULATED


def _started(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread


def _ends_within(thread, seconds):
    thread.join(seconds)
    return not thread.is_alive()


def _query_on_a_new_thread(rank, world):
    event = torch.cuda.current_stream().record_event()
    before = torch._C._cuda_hasPrimaryContext(0)
    _started(event.query).join()
    return before, torch._C._cuda_hasPrimaryContext(0)


def test_a_thread_that_set_no_device_makes_a_context_on_gpu_0():
    with fresh_ranks(1, TEST_GPU="2") as ranks:
        assert ranks.run(_query_on_a_new_thread) == [(False, True)]


def _abort_beside_a_waiting_kernel(rank, world):
    dist.group.WORLD.bound_device_id = None  # so that the groups are not split off it, and share no lock
    idle, waiting, value = dist.new_group(), dist.new_group(), torch.ones(1, device="cuda")
    for group in (idle, waiting):
        dist.all_reduce(value, group=group)
    torch.cuda.synchronize()
    if rank == 0:
        dist.all_reduce(value, group=waiting, async_op=True)
        first = _started(idle.abort)
        return _ends_within(first, 0.5), _ends_within(_started(waiting.abort), 20), _ends_within(first, 20)


def test_an_abort_waits_for_the_kernels_of_other_communicators():
    with fresh_ranks(2) as ranks:
        assert ranks.run(_abort_beside_a_waiting_kernel)[0] == (False, True, True)


def _abort_under_a_graph(rank, world):
    value, graph = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
    dist.all_reduce(value)
    with torch.cuda.graph(graph):
        dist.all_reduce(value)
    abort = _started(dist.group.WORLD.abort)
    ended_early = _ends_within(abort, 0.5)
    del graph
    return ended_early, _ends_within(abort, 20)


def test_a_communicator_ends_only_once_the_graphs_that_captured_it_are_gone():
    with fresh_ranks(2) as ranks:
        assert ranks.run(_abort_under_a_graph) == [(False, True)] * 2
