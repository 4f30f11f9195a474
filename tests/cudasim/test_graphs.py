"""Captured work runs at each replay and only then, and is checked for races there."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.cudasim.support import ONLY_SIMULATED, alone, error_of, fresh_ranks

pytestmark = ONLY_SIMULATED


def _replay_twice():
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    source, target = torch.zeros(2).pin_memory(), torch.zeros(2).pin_memory()
    constant = torch.tensor(2.0)
    with torch.cuda.graph(graph):
        x += source.to("cuda", non_blocking=True)
        y = x * constant
        target.copy_(y, non_blocking=True)
    seen = [(x.tolist(), y.isnan().all().item(), target.tolist())]
    constant.zero_()
    for value in (1, 10):
        source.fill_(value)
        graph.replay()
        seen.append((x.tolist(), y.tolist(), target.tolist()))
    return seen


def test_kernels_and_copies_run_only_at_replay():
    assert alone(_replay_twice) == [
        ([1, 1], True, [0, 0]),
        ([2, 2], [4, 4], [4, 4]),
        ([12, 12], [24, 24], [24, 24]),
    ]


def _draw_twice():
    graph, weights = torch.cuda.CUDAGraph(), torch.ones(1000, dtype=torch.int64, device="cuda")
    with torch.cuda.graph(graph):
        drawn = torch.randint(10**6, (1000,), device="cuda") // weights
    graph.replay()
    first = drawn.clone()
    graph.replay()
    return torch.equal(first, drawn)


def test_each_replay_draws_new_random_numbers():
    assert alone(_draw_twice) is False


def _replay_branches(waits):
    x, side, graph = torch.ones(2, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        x += 1
        if waits:
            side.wait_stream(main)
        with torch.cuda.stream(side):
            x.neg_()
        main.wait_stream(side)
    return error_of(graph.replay) or x.tolist()


def test_a_race_within_a_graph_is_found():
    assert alone(_replay_branches, True) == [-2, -2]
    assert alone(_replay_branches, False).startswith("cudasim: race: neg")


def _replay_on_side_stream(waits_before, waits_after):
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        y = x.neg()
    x += 1
    if waits_before:
        side.wait_stream(main)
    with torch.cuda.stream(side):
        before = error_of(graph.replay)
    if waits_after:
        main.wait_stream(side)
    return before is not None, error_of(y.abs) is not None


@pytest.mark.parametrize(("before", "after"), [(True, True), (False, True), (True, False)])
def test_a_replay_is_ordered_on_the_stream_that_launches_it(before, after):
    assert alone(_replay_on_side_stream, before, after) == (not before, not after)


def _time_with_external_events():
    start, end = (torch.cuda.Event(enable_timing=True, external=True) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        start.record()
        torch.cuda._sleep(30 * 10**6)
        end.record()
    graph.replay()
    end.synchronize()
    return start.elapsed_time(end)


def test_external_events_are_recorded_at_replay():
    assert alone(_time_with_external_events) >= 30


def _replay_after_free():
    x, graph = torch.ones(2**20, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.neg_()
    del x
    torch.cuda.empty_cache()
    return error_of(graph.replay)


def test_a_replay_on_freed_memory_is_an_error():
    assert "illegal memory access" in alone(_replay_after_free)


def _model():
    torch.manual_seed(0)
    layers = nn.Embedding(9, 8), nn.Linear(8, 8), nn.SyncBatchNorm(8), nn.ReLU(), nn.Linear(8, 3)
    return nn.Sequential(*layers).cuda()


def _train_ddp(rank, world, captures):
    """The whole step is captured as torch's notes on CUDA graphs lay out for DDP."""
    import cudasim_kernels

    generator = torch.Generator().manual_seed(rank)
    batches = torch.randint(9, (14, 6), generator=generator)
    model, side = _model(), torch.cuda.Stream()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, capturable=True)
    x = batches[0].cuda()

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(ddp(x), x % 3).backward()
        optimizer.step()

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        ddp = DistributedDataParallel(model, bucket_cap_mb=0.0002)
        for batch in batches[:11]:
            x.copy_(batch)
            step()
    torch.cuda.current_stream().wait_stream(side)
    cudasim_kernels.clear_collectives()
    if captures:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
    for batch in batches[11:]:
        x.copy_(batch)
        graph.replay() if captures else step()
    calls = [each.captured for each in cudasim_kernels.collectives()]
    return {name: value.cpu() for name, value in model.state_dict().items()}, calls


@pytest.mark.parametrize("backend", ["nccl", "nccl2"])
def test_a_captured_step_of_ddp_trains_as_the_eager_one(backend):
    with fresh_ranks(2, backend) as ranks:
        eager, replayed = ranks.run(_train_ddp, False), ranks.run(_train_ddp, True)
    for (expected, eager_calls), (state, calls) in zip(eager, replayed, strict=True):
        torch.testing.assert_close(state, expected, rtol=0, atol=0)
        assert calls and all(calls) and eager_calls == [False] * (3 * len(calls))
    torch.testing.assert_close(replayed[0][0], replayed[1][0], rtol=0, atol=0)


def _train_graphed(how):
    import cudasim_kernels

    torch.manual_seed(0)
    eager = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).cuda()
    graphed, batches = copy.deepcopy(eager), torch.randn(4, 3, 4, device="cuda")
    if how == "make_graphed_callables":
        graphed = torch.cuda.make_graphed_callables(graphed, (batches[0].clone(),))
    else:
        graphed = torch.compile(graphed, backend="cudagraphs")
    for model in (eager, graphed):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in batches:
            optimizer.zero_grad()
            model(batch).square().sum().backward()
            optimizer.step()
    weights = [[each.detach().cpu() for each in model.parameters()] for model in (eager, graphed)]
    return *weights, cudasim_kernels.counters()["replays"]


@pytest.mark.parametrize("how", ["make_graphed_callables", "compile"])
def test_torchs_graphed_modules_train_as_eager_ones(how):
    eager, graphed, replays = alone(_train_graphed, how)
    torch.testing.assert_close(graphed, eager)
    assert replays >= 4


_SKIPPED = """
import torch, cudasim_kernels
x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    x += 1
before = cudasim_kernels.counters()
graph.replay()
x.neg_()
after = cudasim_kernels.counters()
print({name: after[name] - count for name, count in before.items() if after[name] > count})
"""


def test_skipped_kernels_are_captured_and_counted(monkeypatch):
    monkeypatch.setenv("CUDASIM_SKIP_KERNELS", "1")
    command = [sys.executable, "-W", "error:The CUDA Graph is empty", "-c", _SKIPPED]
    assert subprocess.check_output(command, text=True).strip() == "{'kernels': 1, 'replays': 1}"
