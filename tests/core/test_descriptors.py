"""A rank holds few file descriptors for each peer, and names the limit on them when that is in the way."""

import resource

import psutil
import pytest
import torch

import gradhooks
from tests.core.oracle import mlp
from tests.core.test_faults import assert_next_step_is_right
from tests.ranks import Ranks


def _train(rank, world, spare=None, is_hard=True):
    before = psutil.Process().num_fds()
    if spare is not None and rank == world - 1:
        hard = before + spare if is_hard else resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (before + spare, hard))
    model = gradhooks.DataParallel(mlp())
    for _ in range(3):
        assert_next_step_is_right(model, rank, world, "cpu")
    transport = model._replica().reducer.channels[torch.device("cpu")].transports[0]
    if transport.name == "ring":
        _check_collectives(transport, rank, world)
    return transport.name, psutil.Process().num_fds() - before


def _check_collectives(transport, rank, world):
    for count in (0, 1, 7, 300_000):
        inputs = [torch.arange(world * count) * (1 + each) for each in range(world)]
        transport.all_reduce(total := inputs[rank].clone())
        assert torch.equal(total, sum(inputs))
        transport.all_gather(gathered := total.new_empty(world * world * count), inputs[rank])
        assert torch.equal(gathered, torch.cat(inputs))
        transport.all_to_all(swapped := torch.empty_like(total), inputs[rank])
        assert torch.equal(swapped, torch.cat([each.tensor_split(world)[rank] for each in inputs]))
        transport.broadcast(copy := inputs[rank].clone(), 1)
        assert torch.equal(copy, inputs[1])


def test_a_further_peer_costs_under_four_descriptors():
    counts = []
    for world in (4, 8):
        with Ranks(world) as ranks:
            counts.append(ranks.run(_train)[-1][1])  # rank 0 also holds the store
    assert (counts[1] - counts[0]) / 4 < 4


@pytest.mark.parametrize(
    ("spare", "is_hard", "transport"), [(9, False, "shared_memory"), (25, True, "gloo"), (9, True, "ring")]
)
def test_a_low_limit_is_raised_or_else_named_and_worked_within(spare, is_hard, transport):
    with Ranks(3, once=True) as ranks:
        outcomes = ranks.outcomes(_train, spare, is_hard)
    assert [each.traceback or each.value[0] for each in outcomes] == [transport] * 3
    assert ("ulimit -n" in outcomes[0].output) == is_hard


def test_every_rank_hears_of_a_limit_that_leaves_no_room_at_all():
    with Ranks(3, once=True) as ranks:
        assert all("ulimit -n" in each.error for each in ranks.outcomes(_train, 3))
