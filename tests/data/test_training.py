"""Balanced training and uneven validation on real ranks, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradhooks
from gradhooks import data, elastic
from gradhooks.errors import ConfigError

SIZE, BATCH, EPOCHS = 38, 12, 2


def _sequences():
    generator = torch.Generator().manual_seed(0)
    lengths = torch.empty(SIZE).log_normal_(1, 1, generator=generator).ceil().int().tolist()
    return [torch.randn(length, 3, generator=generator, dtype=torch.float64) for length in lengths]


def _parts():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double()
    return net, torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)


def _train(rank, world, padded, accumulation, saved, stop_at):
    sequences, (net, optimizer) = _sequences(), _parts()
    model, lengths = gradhooks.DataParallel(net), list(map(len, sequences))
    options = {"accumulation": accumulation, "lengths": lengths, "padded": padded}
    sampler = data.BatchSampler(SIZE, BATCH, EPOCHS, **options)
    for part, state in zip((net, optimizer, sampler), saved, strict=False):
        part.load_state_dict(copy.deepcopy(state))  # the ranks were given the same memory
    for _ in sampler.each_epoch():
        for number, x in enumerate(DataLoader(sequences, batch_sampler=sampler, collate_fn=torch.cat), 1):
            model.weighted((model(x) - x[:, :1].sin()).square().mean(), len(x)).backward()
            if number % accumulation == 0:
                optimizer.step()
                optimizer.zero_grad()
                if sampler.step == stop_at:
                    return [part.state_dict() for part in (net, optimizer, sampler)]
    return net.state_dict()


@pytest.mark.parametrize("padded", [False, True])
def test_a_job_that_resumes_in_mid_epoch_on_other_ranks_has_the_weights_of_one_process(run, padded):
    sequences, (net, optimizer) = _sequences(), _parts()
    for batch in list(data.BatchSampler(SIZE, BATCH, EPOCHS)):
        x = torch.cat([sequences[sample] for sample in batch])
        optimizer.zero_grad()
        (net(x) - x[:, :1].sin()).square().mean().backward()
        optimizer.step()

    saved = run(3, _train, padded, 1, (), 5)[0]
    for weights in run(2, _train, padded, 2, saved, None):
        torch.testing.assert_close(weights, net.state_dict(), rtol=0, atol=1e-12)


def _validate(rank, world, size, config):
    """Returns the metric over the ranks' shares, and the same from rank 0's model on the whole set."""
    torch.manual_seed(0)
    net, held_out = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), torch.randn(size, 3)
    model = gradhooks.DataParallel(net, config=config)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        model.train()
        model(torch.randn(4, 3) + rank).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        model.eval()
        sums = torch.zeros(2)
        with torch.no_grad():
            for (x,) in DataLoader(TensorDataset(held_out), 2, sampler=data.EvalSampler(size)):
                sums += torch.tensor([model(x).square().sum(), len(x)])
            dist.all_reduce(sums)
            whole = net(held_out).square().sum().item()
    return sums.tolist(), whole


@pytest.mark.parametrize("config", [{}, {"optimizer": {"shard": True, "overlap": True}}], ids=["", "sharded"])
@pytest.mark.parametrize("size", [0, 1, 7])
def test_uneven_validation_gives_the_metric_of_one_process(run, size, config):
    results = run(3, _validate, size, config)
    for sums, _ in results:
        assert sums == [pytest.approx(results[0][1], rel=1e-5), size]


@pytest.mark.parametrize("world", [1, 2, 5])
@pytest.mark.parametrize("size", [0, 1, 4, 11])
def test_each_held_out_sample_goes_to_one_rank(as_rank, size, world):
    shares = [as_rank(data.EvalSampler(size), rank, world) for rank in range(world)]
    assert sorted(sample for share in shares for sample in share) == list(range(size))
    assert max(map(len, shares)) == -(-size // world)


def test_names_and_a_dataset_in_place_of_its_size():
    assert elastic.BatchSampler is data.BatchSampler
    with pytest.raises(ConfigError, match="size must be a whole number, 0 or more, and is a list"):
        data.EvalSampler([1, 2])
