"""One step through each codec, against sums computed in one process."""

import math
from functools import partial
from unittest import mock

import pytest
import torch

from gradhooks import codecs
from gradhooks.codecs import int8
from tests.codecs.support import NAMES, Wire, create, error, exact_sum, flat, gradients, reduce, same_bits

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64]
TOLERANCE = {"bf16": 0.008, "fp16": 0.001, "int8": 0.012, "powersgd": 1e-4}


def low_rank(rank, dtype=torch.float32):
    """Gradients whose sum over ranks has matrices of rank 1, of which PowerSGD loses nothing."""
    made = gradients(rank, dtype=dtype)
    for grad in made.values():
        if grad.dim() > 1 and grad.numel():
            row = grad[0].clone()
            grad.copy_(torch.stack([row * 2 ** (index % 3) for index in range(len(grad))]))
    return made


def each_dtype(rank, world, device, name):
    return [reduce(create(name), low_rank(rank, dtype), device) for dtype in DTYPES]


@pytest.mark.parametrize("world", [1, 2, 3, 4])
@pytest.mark.parametrize("name", NAMES)
def test_every_rank_gets_the_same_bits_near_the_sum(run_on, name, world):
    results = run_on(world, each_dtype, name)
    for dtype, (first, *others) in zip(DTYPES, zip(*results, strict=True), strict=True):
        assert all(same_bits(first, other) for other in others)
        tolerance = TOLERANCE[name] + torch.finfo(dtype).eps if world > 1 else 0
        assert error(first, exact_sum(world, partial(low_rank, dtype=dtype))) <= tolerance, dtype


def odd_sizes(rank):
    generator = torch.Generator().manual_seed(rank)
    return {f"n{size}": torch.randn(size, generator=generator) for size in (0, 1, 9, 10, 37, 100, 361, 1000)}


def small_tiles(rank, world, device):
    grads = odd_sizes(rank)
    with mock.patch.multiple(int8, HOST_TILE=60, DEVICE_TILE=60):
        return reduce(create("int8", block_size=9), grads, device, plan=[[name] for name in grads])


@pytest.mark.parametrize("world", [2, 3, 4])
def test_int8_at_the_edges_of_blocks_tiles_and_shards(run_on, world):
    peak = max(flat(odd_sizes(rank)).abs().max() for rank in range(world))
    for results in run_on(world, small_tiles):
        # Each peer's share, and then the sum, is off by at most half a step.
        assert (flat(results) - flat(exact_sum(world, odd_sizes))).abs().max() <= 2 * world * peak / 254


def magnitudes(rank):
    grads = torch.randn(4, 256, generator=torch.Generator().manual_seed(rank))
    return dict(zip("abcd", grads * torch.tensor([[1e30], [1e-20], [1], [0]]), strict=True))


def reduce_magnitudes(rank, world, device):
    return reduce(create("int8"), magnitudes(rank), device)


def test_int8_scales_each_block_on_its_own(run_on):
    results, expected = run_on(2, reduce_magnitudes)[0], exact_sum(2, magnitudes)
    assert all(error({name: results[name]}, {name: expected[name]}) < 0.012 for name in "abc")
    assert not results["d"].any()


def count_bytes(rank, world, device, name):
    wire = Wire()
    reduce(create(name), {"weight": torch.randn(256, 256)}, device, wire=wire)
    return wire.nbytes / (2 * 256 * 256 * 4)


@pytest.mark.parametrize(
    ("name", "share"), [("bf16", 0.5), ("fp16", 0.5), ("int8", 65 / 256), ("powersgd", 1 / 32)]
)
def test_bytes_on_the_wire(run_on, name, share):
    assert run_on(2, count_bytes, name) == [share, share]


def overflow_then_recover(rank, world, device, name):
    outcomes = []
    plan = [["matrix", "bias"], ["empty", "conv", "scalar", "t"]]
    for culprit, where, value in [(0, "matrix", math.inf), (1, "matrix", math.nan), (2, "bias", -math.inf)]:
        codec = create(name)
        # As when a loss scale is too high: one value overflows, and those in other buckets are merely huge.
        grads = {key: grad * 1e3 for key, grad in gradients(rank).items()}
        if rank == culprit:
            grads[where].view(-1)[5] = value
        spoiled = reduce(codec, grads, device, plan)[where].view(-1)[5]
        outcomes.append((spoiled.item(), reduce(codec, low_rank(rank), device, plan)))
    return outcomes


@pytest.mark.parametrize("name", NAMES)
def test_a_non_finite_value_reaches_every_rank_and_leaves_no_trace(run_on, name):
    for outcomes in run_on(3, overflow_then_recover, name):
        for spoiled, following in outcomes:
            assert not math.isfinite(spoiled)
            assert error(following, exact_sum(3, low_rank)) <= TOLERANCE[name]


def after_a_step_of_zeros(rank, world, device):
    codec, grad = create("powersgd"), torch.zeros(64, 64)
    idle = reduce(codec, {"table": grad}, device)["table"]
    grad[40] = 1
    return idle, reduce(codec, {"table": grad}, device)["table"], grad * world


def test_powersgd_recovers_from_a_zero_gradient(run_on):
    idle, result, expected = run_on(2, after_a_step_of_zeros)[0]
    assert not idle.any()
    torch.testing.assert_close(result, expected)


class Exact(codecs.Codec):
    def reduce(self, payload, transport):
        transport.all_reduce(payload.buffer)


def test_create():
    assert create("none") is None
    plugin = create(f"{__name__}:Exact", options={"level": 3})
    assert isinstance(plugin, Exact) and plugin.config.options == {"level": 3}
