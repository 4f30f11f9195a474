"""The simulated NCCL, under both of torch's backends for it."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.cudasim.support import ONLY_SIMULATED, error_of, fresh_ranks

pytestmark = ONLY_SIMULATED


@pytest.fixture(scope="module", params=["nccl", "nccl2"])
def ranks(request):
    with fresh_ranks(2, request.param) as ranks:
        yield ranks


def _each_collective(rank, world):
    def mine(dtype=torch.float32):
        return torch.tensor([1, 2], dtype=dtype, device="cuda") + 10 * rank

    def empty(count):
        return torch.empty(count, device="cuda")

    got = {"sum": mine(), "avg": mine(), "int avg": mine(torch.int64), "broadcast": mine()}
    got |= {"gather": empty(4), "scatter": empty(1), "to all": empty(2), "uneven": empty(4 * rank)}
    dist.all_reduce(got["sum"], async_op=True).wait()
    dist.all_reduce(got["avg"], dist.ReduceOp.AVG)
    dist.all_reduce(got["int avg"], dist.ReduceOp.AVG)
    dist.broadcast(got["broadcast"], src=1)
    dist.all_gather_single(got["gather"], mine())
    dist.reduce_scatter_single(got["scatter"], mine())
    dist.all_to_all_single(got["to all"], mine())
    dist.all_to_all_single(got["uneven"], mine(), [2 * rank] * 2, [0, 2])
    gathered, swapped = [empty(2), empty(2)], [empty(1), empty(1)]
    dist.all_gather(gathered, mine())
    dist.all_to_all(swapped, list(mine().chunk(2)))
    got |= {"gather list": torch.cat(gathered), "to all list": torch.cat(swapped)}
    return {name: tensor.tolist() for name, tensor in got.items()}


def test_collectives_give_the_right_values(ranks):
    for rank, got in enumerate(ranks.run(_each_collective)):
        assert got == {
            "sum": [12, 14],
            "avg": [6, 7],
            "int avg": [6, 7],
            "broadcast": [11, 12],
            "gather": [1, 2, 11, 12],
            "gather list": [1, 2, 11, 12],
            "scatter": [[12], [14]][rank],
            "to all": [[1, 11], [2, 12]][rank],
            "to all list": [[1, 11], [2, 12]][rank],
            "uneven": [[], [1, 2, 11, 12]][rank],
        }


def _sum_more_than_a_ring_holds(rank, world):
    values = torch.arange(200_001, device="cuda")
    total = values * (rank + 1)
    dist.all_reduce(total)
    return torch.equal(total, values * 3)


def test_a_large_collective_moves_in_pieces(ranks):
    assert ranks.run(_sum_more_than_a_ring_holds) == [True, True]


def _read_before_wait(rank, world):
    x = torch.ones(4, device="cuda")
    work = dist.all_reduce(x, async_op=True)
    error = error_of(x.neg)
    work.wait()
    return error


def test_reading_before_the_wait_is_a_race(ranks):
    for error in ranks.run(_read_before_wait):
        assert error.startswith("cudasim: race: neg reads") and "AllReduce writes" in error


def _call_on_new_group(rank, world):
    import cudasim_kernels

    options = dist.ProcessGroupNCCL.Options()
    options.config.min_ctas, options.config.max_ctas = 2, 7
    group = dist.new_group(pg_options=options)
    dist.barrier(group)
    cudasim_kernels.clear_collectives()
    dist.all_reduce(torch.ones(3, dtype=torch.bfloat16, device="cuda"), dist.ReduceOp.AVG, group)
    dist.broadcast(torch.ones(5, device="cuda"), 0, group)
    calls = cudasim_kernels.collectives()
    return calls, cudasim_kernels.communicators()[calls[0].communicator]


def test_calls_and_configs_are_listed(ranks):
    for rank, (calls, communicator) in enumerate(ranks.run(_call_on_new_group)):
        assert [(each.call, each.bytes, each.dtype, each.op) for each in calls] == [
            ("AllReduce", 6, torch.bfloat16, "avg"),
            ("Broadcast", 20, torch.float32, None),
        ]
        assert (communicator.rank, communicator.min_ctas, communicator.max_ctas) == (rank, 2, 7)


def _disagree(rank, world, difference):
    differs = difference if rank else None
    dtype = torch.int32 if differs == "dtype" else torch.float32
    x = torch.ones(8 if differs == "size" else 4, dtype=dtype, device="cuda")
    if differs == "call":
        dist.all_gather_single(torch.empty(8, device="cuda"), x)
    else:
        dist.all_reduce(x, dist.ReduceOp.AVG if differs == "op" else dist.ReduceOp.SUM)
    return error_of(x.neg)


@pytest.mark.parametrize(
    ("difference", "found"),
    [
        ("call", "AllGather of 16 on rank 1"),
        ("size", "AllReduce of 32 on rank 1"),
        ("dtype", "AllReduce of 16 on rank 1, with another dtype"),
        ("op", "AllReduce of 16 on rank 1, with another reduce op"),
    ],
)
def test_mismatched_collectives_are_a_fault(difference, found):
    with fresh_ranks(2) as ranks:
        errors = ranks.run(_disagree, difference)
    assert errors[0] == f"cudasim: AllReduce of 16 bytes met {found}"
    assert "on rank 0" in errors[1]


def _train_norm(norm, device, rows, affine):
    """Two steps on `rows` of a batch of 8. Gradients of the parameters are summed over the ranks."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 1, bias=False), norm(3, affine=affine)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, y in zip(torch.randn(2, 8, 2, 4, 4), torch.randn(2, 8, 3, 4, 4), strict=True):
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)  # a rank with no rows gets no gradients
        (model(x[rows].to(device)) * y[rows].to(device)).sum().backward()
        if device == "cuda":
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
        optimizer.step()
    return {name: value.cpu() for name, value in model.state_dict().items()}


def _train_sync_norm(rank, world, edge, affine):
    return _train_norm(nn.SyncBatchNorm, "cuda", slice(edge, None) if rank else slice(edge), affine)


@pytest.mark.parametrize(("edge", "affine"), [(3, True), (3, False), (0, True)])
def test_sync_batch_norm_equals_batch_norm_on_the_whole_batch(ranks, edge, affine):
    expected = _train_norm(nn.BatchNorm2d, "cpu", slice(None), affine)
    for state in ranks.run(_train_sync_norm, edge, affine):
        torch.testing.assert_close(state, expected)
