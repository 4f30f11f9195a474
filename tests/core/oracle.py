"""The mean gradient, computed in one process with no wrapper, and the models that the tests share."""

import contextlib
import copy
from unittest import mock

import torch
from torch import nn

import gradhooks
from gradhooks.comm.cpu import arena

WIDE = 136  # a square float32 weight of this width takes the path for large gradients
SMALL_BUCKETS = {"strategy": {"name": "size", "bucket_size": "2 KiB"}}


def seeded(*key):
    return torch.Generator().manual_seed(hash(key) % (1 << 31))


def batch(rank, step, width=8, device="cpu", part=0):
    return torch.randn(4, width, generator=seeded(rank, step, part)).to(device)


def inner(model):
    return getattr(model, "module", model)


def no_sync(model):
    return model.no_sync() if hasattr(model, "no_sync") else contextlib.nullcontext()


def mlp():
    return nn.Sequential(nn.Linear(8, WIDE), nn.Tanh(), nn.Linear(WIDE, WIDE), nn.Tanh(), nn.Linear(WIDE, 8))


class Net(nn.Module):
    """Four blocks, and a forward that the caller supplies."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([mlp(), nn.Linear(8, 8), mlp(), nn.Linear(8, 8)])
        self.scale = nn.Parameter(torch.ones(8))

    def forward(self, x, path=(0, 1, 2, 3)):
        if callable(path):
            return path(self, x)
        for index in path:
            x = self.blocks[index](x).tanh()
        return x


def own_gradients(net, world, loop):
    """For each parameter, what `loop(model, rank)` leaves in `.grad` on each rank that has one."""
    everyone = []
    for rank in range(world):
        replica = copy.deepcopy(net)
        for mine, theirs in zip(replica.parameters(), net.parameters(), strict=True):
            mine.grad = None if theirs.grad is None else theirs.grad.detach().clone()
        loop(replica, rank)
        everyone.append([parameter.grad for parameter in replica.parameters()])
    return [[grad for grad in grads if grad is not None] for grads in zip(*everyone, strict=True)]


def mean_gradients(net, world, loop):
    """The same, averaged over ranks. None where no rank has one."""
    return [
        sum(grad.detach().to_dense() / world for grad in grads) if grads else None
        for grads in own_gradients(net, world, loop)
    ]


def assert_gradients(net, expected, narrow=None, **tolerance):
    """`narrow` is another tolerance, for 16-bit gradients. Large parts of those may cancel, but not their
    rounding, so it is at least the rounding of the tensor's largest value."""
    for (name, parameter), mean in zip(net.named_parameters(), expected, strict=True):
        assert (parameter.grad is None) == (mean is None), name
        if mean is not None:
            actual = parameter.grad.detach().to_dense()
            within = tolerance
            if narrow and mean.element_size() == 2:
                rounding = mean.abs().max().item() * torch.finfo(mean.dtype).eps / 2
                within = narrow | {"atol": max(narrow["atol"], rounding)}
            torch.testing.assert_close(actual, mean, msg=lambda text, name=name: f"{name}: {text}", **within)


def descend(net, rate=0.05):
    with torch.no_grad():
        for parameter in net.parameters():
            if parameter.grad is not None:
                parameter.add_(parameter.grad, alpha=-rate)


def transports(device):
    """On CUDA they are all NCCL."""
    return ["collective", "tcp", "auto"] if device == "cpu" else ["auto"]


@contextlib.contextmanager
def allowing_tcp(config):
    """Lets a test name the transport "tcp", which `auto` picks on one host if /dev/shm has no room."""
    if not isinstance(config, dict) or config.get("transport") != "tcp":
        yield config
        return
    with mock.patch.object(arena, "free_bytes", return_value=0):
        yield config | {"transport": "auto"}


def train_against_oracle(rank, world, device, loop, make=Net, config=None, steps=4, change=None, **tolerance):
    """Run `loop(model, rank, step, device)` wrapped, and compare each step with the oracle."""
    torch.manual_seed(rank)
    net = make().to(device)
    with allowing_tcp(config) as config:
        model = gradhooks.DataParallel(net, config=config)
        for step in range(steps):
            if change:
                change(net, step)
            expected = mean_gradients(net, world, lambda plain, r, step=step: loop(plain, r, step, device))
            loop(model, rank, step, device)
            assert_gradients(net, expected, **tolerance)
            descend(net)
            net.zero_grad(set_to_none=step % 3 != 1)
    model.check_weights()
    return model


def capture_steps(model):
    """A list that receives the wrapper's step records."""
    records, recorder = [], model._replica().log.recorder
    emit = recorder.emit
    recorder.emit = lambda record: (record["kind"] == "step" and records.append(record), emit(record))
    return records


def launched_early(record):
    return sum(bucket["launched"] < record["backward_end"] for bucket in record["buckets"])
