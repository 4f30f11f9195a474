"""A model, its data, and one process that trains on every rank's batch, to compare with."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn

import gradhooks
from gradhooks.comm.state_server import StateServer
from gradhooks.sharded.tensor import ShardedTensor

SHARD = {"optimizer": {"shard": True}}
OVERLAP = {"optimizer": {"shard": True, "overlap": True}}


class Net(nn.Module):
    """Its tied table is most of the bytes. It has a scalar, a channels-last kernel and a spare layer."""

    def __init__(self, sparse=False):
        super().__init__()
        self.table = nn.Embedding(101, 12, sparse=sparse)
        self.conv = nn.Conv2d(12, 12, (3, 1), padding="same").to(memory_format=torch.channels_last)
        self.norm, self.up, self.down = nn.LayerNorm(12), nn.Linear(12, 19), nn.Linear(19, 12)
        self.spare, self.scale = nn.Linear(12, 12), nn.Parameter(torch.tensor(1.5))
        self.tied = not sparse

    def forward(self, ids, spare=False):
        x = self.table(ids)
        x = x + self.conv(x.transpose(1, 2).unsqueeze(-1)).squeeze(-1).transpose(1, 2)
        x = self.down(self.up(self.norm(x)).tanh()) * self.scale
        x = self.spare(x) if spare else x
        return (x @ self.table.weight.T if self.tied else x).tanh().square().mean()


def make_net(device, dtype=torch.float64, **options):
    torch.manual_seed(0)
    return Net(**options).to(device, dtype)


def batch(step, rank, device):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randint(101, (3, 5), generator=generator).to(device)


class Pair:
    """A wrapped model, and a plain one whose backward covers all ranks' batches."""

    def __init__(self, rank, world, device, make_optimizer, config=SHARD, **options):
        self.rank, self.world, self.device = rank, world, device
        self.net = make_net(device, **options)
        self.plain = copy.deepcopy(self.net)
        self.model = gradhooks.DataParallel(self.net, config=config)
        self.optimizer, self.plain_optimizer = make_optimizer(self.net), make_optimizer(self.plain)
        self.steps = 0

    def backward(self, **options):
        self.model(batch(self.steps, self.rank, self.device), **options).backward()
        for rank in range(self.world):
            (self.plain(batch(self.steps, rank, self.device), **options) / self.world).backward()
        self.steps += 1

    def train(self, steps, **options):
        for _ in range(steps):
            self.model.zero_grad()
            self.plain.zero_grad()
            self.backward(**options)
            self.step()
        return self

    def check(self, **tolerance):
        assert_same(dict(self.net.named_parameters()), dict(self.plain.named_parameters()), **tolerance)

    def check_gradients(self, **tolerance):
        assert_same(*([p.grad for p in net.parameters()] for net in (self.net, self.plain)), **tolerance)

    @property
    def sides(self):
        return (self.net, self.optimizer), (self.plain, self.plain_optimizer)

    def step(self):
        self.optimizer.step()
        self.plain_optimizer.step()

    def check_state(self):
        assert_same_state(self.optimizer.state_dict(), self.plain_optimizer.state_dict())


def assert_same(ours, theirs, tolerance=1e-9):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, check_device=False)


def assert_same_state(ours, theirs):
    assert ours["param_groups"] == theirs["param_groups"]
    assert_same(ours["state"], theirs["state"])
    assert {type(value) for state in ours["state"].values() for value in state.values()} <= {
        torch.Tensor,
        int,
    }


def adamw(net, **options):
    return torch.optim.AdamW(net.parameters(), lr=0.01, **options)


def state_bytes(optimizer):
    """What this rank holds."""
    values = [value for state in optimizer.state.values() for value in state.values()]
    values = [each.value.share if type(each) is ShardedTensor else each for each in values]
    return sum(value.untyped_storage().nbytes() for value in values if value.dim())


@contextmanager
def counting_fetches():
    """Gives a list that receives the key of each read from a peer's state server."""
    keys, read = [], StateServer.read

    def counted(server, rank, key, *rest):
        keys.append(key)
        return read(server, rank, key, *rest)

    with mock.patch.object(StateServer, "read", counted):
        yield keys
