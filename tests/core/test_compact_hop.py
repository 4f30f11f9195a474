"""Gradients that are exactly 16-bit values make their first hop in 16 bits, and the mean loses nothing."""

import json
import math
import random
from unittest import mock

import pytest
import torch
from torch import nn

import gradhooks
from gradhooks.errors import ConfigError
from gradhooks.plan import Plan
from gradhooks.report.summary import summarize
from gradhooks.strategies import Link
from gradhooks.telemetry import flush_all
from tests.core.compact import WIDTH, WORDS, Mixed, always_compact, assert_exact_means, loss_of
from tests.core.oracle import allowing_tcp, capture_steps, descend, inner, no_sync, own_gradients, transports
from tests.core.test_embedding_split import FAST_LINK, measuring, split_from_the_start
from tests.core.test_nonfinite import records

LAYER_BYTES, TABLE_BYTES = 77 * WIDTH * 4, WORDS * WIDTH * 4
SMALL = {"strategy": {"name": "size", "bucket_size": "24 KiB"}}


def slow(world):
    """A link on which the bytes decide, however busy the machine is."""
    return measuring(Link(10.0, 1e-2, 0.01, world))


def checked_step(model, rank, world, loop):
    own = own_gradients(model.module, world, loop)
    loop(model, rank)
    assert_exact_means(model.module, own, world)


def train(model, rank, world, device, steps, dtype=torch.bfloat16, penalty=0.0):
    def loop(model, rank):
        loss = loss_of(model, (rank, step), device, dtype)
        if penalty:
            loss = loss + penalty * sum(p.square().sum() for p in inner(model).second.parameters())
        loss.backward()

    for step in range(steps):  # noqa: B007
        model.zero_grad()
        checked_step(model, rank, world, loop)
        descend(model)
        if device == "cuda":
            torch.cuda.synchronize()  # so that the planner has its samples


def compact_names(model):
    return {name: bucket.compact for bucket in model.plan.buckets for name in bucket.names if bucket.compact}


def repaired(model, steps):
    model.stats()
    return [record.get("cut_off_bytes", 0) for record in steps]


def _planned(rank, world, device, dtype, tied, folder):
    torch.manual_seed(0)
    with slow(world):
        model = gradhooks.DataParallel(Mixed(tied).to(device), config={"telemetry.dir": str(folder)})
        steps = capture_steps(model)
        train(model, rank, world, device, 26, dtype)
    model.check_weights()
    result = compact_names(model), repaired(model, steps)[-1]
    flush_all()
    return result


@pytest.mark.parametrize(("world", "dtype", "tied"), [(2, "bfloat16", True), (3, "float16", False)])
def test_auto_finds_the_16_bit_gradients_and_repairs_only_the_others(run_on, tmp_path, world, dtype, tied):
    for names, cut_off_bytes in run_on(world, _planned, getattr(torch, dtype), tied, tmp_path):
        assert set(names.values()) == {dtype} and {"first.weight", "expert.weight", "second.weight"} < set(
            names
        )
        assert ("table.weight" in names) == tied
        assert cut_off_bytes == 77 * 4  # the gain, which lies between two layers
    report = summarize(tmp_path).to_json()
    saved = report["savings"]["saved_bytes"] / report["savings"]["gradient_bytes"]
    assert saved == pytest.approx(0.5 if tied else 0.95, abs=0.02)
    assert any(line.startswith("Bytes: A step saves") for line in report["verdict"])


def _stays_plain(rank, world, why):
    config = {"off": {"strategy.compact": False}, "codec": {"codec": "fp16"}, "size": SMALL}.get(why, {})
    with measuring(FAST_LINK) if why == "fast link" else slow(world):
        model = gradhooks.DataParallel(Mixed(), config=config)
        for step in range(12):
            model.zero_grad()
            if why == "accumulation":
                with model.no_sync():
                    loss_of(model, (rank, step, 1), "cpu").backward()
            loss_of(model, (rank, step), "cpu", None if why == "float32" else torch.bfloat16).backward()
            assert not compact_names(model)


@pytest.mark.parametrize("why", ["float32", "accumulation", "off", "codec", "size", "fast link"])
def test_the_hop_is_not_even_tried_where_it_cannot_pay(run, why):
    run(2, _stays_plain, why)


def _penalty_comes_and_goes(rank, world):
    torch.manual_seed(0)
    with slow(world), mock.patch("gradhooks.planning.compaction._FIRST_PARDON", 30):
        model, found = gradhooks.DataParallel(Mixed()), []
        for steps, penalty in [(21, 0.0), (30, 1e-3), (35, 0.0)]:
            train(model, rank, world, "cpu", steps, penalty=penalty)
            found.append(["first.weight" in compact_names(model), "second.weight" in compact_names(model)])
    return found


def test_a_gradient_that_keeps_needing_repair_leaves_the_hop_and_later_comes_back(run):
    assert run(2, _penalty_comes_and_goes) == [[[True, True], [True, False], [True, True]]] * 2


# The largest of each dtype, beyond them, their smallest, below them, one bit too many, and no numbers at all.
EDGES = [
    65504.0,
    65520.0,
    1e6,
    3.38e38,
    3.4e38,
    2.0**-24,
    2.0**-25,
    2.0**-126,
    1e-40,
    1 + 2.0**-8,
    1 + 2.0**-11,
]
EDGES += [math.inf, math.nan, 0.0, 1.0]


def _edges(rank, world, device, dtype):
    net = nn.ParameterList(torch.zeros(2 * len(EDGES)) for _ in EDGES).to(device)

    def loop(model, rank):
        """Rank 0 has one edge in each parameter. The others have all of them, or only values that fit."""
        others = (
            torch.tensor([*EDGES, *(-edge for edge in EDGES)]) if step % 2 else torch.ones(2 * len(EDGES))
        )
        grads = [others if rank else torch.full_like(others, edge) for edge in EDGES]
        torch.autograd.backward(list(inner(model)), [grad.to(device) for grad in grads])

    with always_compact(dtype):
        model = gradhooks.DataParallel(net, config={"strategy": "single", "watchdog.on_nonfinite": "ignore"})
        for step in range(3):  # noqa: B007
            model.zero_grad()
            checked_step(model, rank, world, loop)


@pytest.mark.parametrize(("world", "dtype"), [(2, "bfloat16"), (2, "float16"), (3, "bfloat16")])
def test_values_at_the_edges_of_16_bits_give_the_float32_mean(run_on, world, dtype):
    run_on(world, _edges, dtype)


def _nan(rank, world, device, folder, value):
    torch.manual_seed(0)
    with always_compact():
        model = gradhooks.DataParallel(Mixed().to(device), config=SMALL | {"telemetry.dir": str(folder)})
        for step in range(6):
            spoilt = [model.module.expert.weight, model.module.first.bias] if (rank, step) == (1, 3) else []
            handles = [parameter.register_hook(lambda grad: grad + value) for parameter in spoilt]
            model.zero_grad()
            loss_of(model, (rank, step), device).backward()
            assert model.module.expert.weight.grad.isfinite().all() == (step != 3)
            for handle in handles:
                handle.remove()
            if device == "cuda":
                torch.cuda.synchronize()
    del model
    return [(each["step"], each["ranks"], each["parameter"]) for each in records(folder, rank, "nonfinite")]


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_the_nan_check_names_the_first_parameter(run_on, tmp_path, value):
    assert run_on(2, _nan, tmp_path, value) == [[(3, [1], "expert.weight")]] * 2


def _scaled(rank, world, device):
    def job(config):
        torch.manual_seed(0)
        model = gradhooks.DataParallel(Mixed().to(device), config=SMALL | config)
        optimizer, scales = torch.optim.SGD(model.parameters(), 0.01), []
        scaler = torch.amp.GradScaler(device, init_scale=2.0**26, backoff_factor=0.25, growth_interval=2)
        for step in range(14):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, (rank, step), device, torch.float16)).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales, model.state_dict()

    scales, weights = job({})
    with always_compact("float16"):
        compact_scales, compact_weights = job({"watchdog.on_nonfinite": "error"})
    assert compact_scales == scales and scales[0] < 2.0**26 and scales[-1] > 2.0**10
    torch.testing.assert_close(compact_weights, weights)


def test_a_grad_scaler_skips_the_same_steps(run_on):
    run_on(2, _scaled)


def _compiled(rank, world, device, backend):
    torch.manual_seed(0)
    with slow(world):
        model = gradhooks.DataParallel(Mixed().to(device))
        twin, steps = Mixed().to(device), capture_steps(model)
        twin.load_state_dict(model.module.state_dict())
        compiled, compiled_twin = (torch.compile(each, backend=backend) for each in (model, twin))
        own = []
        for peer in range(world):
            twin.zero_grad()
            loss_of(compiled_twin, (peer,), device).backward()
            own.append([parameter.grad.double().cpu() for parameter in twin.parameters()])
        for _ in range(26):
            model.zero_grad()
            loss_of(compiled, (rank,), device).backward()
            assert_exact_means(model.module, list(zip(*own, strict=True)), world)
    assert "expert.weight" in compact_names(model) and repaired(model, steps)[-1] < LAYER_BYTES


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_model_takes_the_hop(run, backend):
    run(2, _compiled, "cpu", backend, timeout=300)


@pytest.mark.gpu
def test_a_compiled_model_takes_the_hop_on_cuda(run_nccl):
    run_nccl(2, _compiled, "cuda", "aot_eager", timeout=300)


def _pinned(rank, world, path):
    def job(config):
        torch.manual_seed(0)
        model = gradhooks.DataParallel(Mixed(tied=True), config=config)
        train(model, rank, world, "cpu", 3 if config else 21)
        return model

    with slow(world):
        tuned = job({})
    tuned.plan.save(path)
    assert job({"strategy.plan": path}).plan == tuned.plan and compact_names(tuned)
    assert "first hop in bfloat16" in str(tuned.plan)
    assert not compact_names(job({"strategy.plan": path, "strategy.compact": False}))
    for config, dtype in [({"codec": "bf16"}, torch.float32), ({}, torch.float64)]:
        assert not compact_names(
            gradhooks.DataParallel(Mixed(True).to(dtype), config={"strategy.plan": path, **config})
        )


def test_a_pinned_plan_records_the_choice(run, tmp_path):
    run(2, _pinned, str(path := tmp_path / "plan.json"))
    stored = json.loads(path.read_text())
    stored["buckets"][0]["compact"] = "int8"
    path.write_text(json.dumps(stored))
    with pytest.raises(ConfigError, match='the "compact" of bucket 0 is not'):
        Plan.load(path)


def _joined(rank, world, device):
    torch.manual_seed(0)
    with always_compact():
        model = gradhooks.DataParallel(Mixed().to(device), config=SMALL)

        def loop(model, rank):
            if step < 2 + rank:
                loss_of(model, (rank, step), device).backward()

        with model.join():
            for step in range(2 + rank):  # noqa: B007
                model.zero_grad()
                checked_step(model, rank, world, loop)


def test_a_rank_that_has_joined_sends_zeros(run_on):
    run_on(3, _joined)


def random_step(model, rank, key, device, dtype):
    """Each rank draws its own habits, and keeps them for a few steps. Now and then all of them are plain."""
    rng = random.Random(hash((key[0], key[1] // 3, rank)))
    is_odd, net = (key[0] + key[1] // 3) % 3 > 0 and rng.random() < 0.6, inner(model)

    def value(part):
        precision = rng.choice([dtype, None, torch.float16, torch.bfloat16]) if is_odd else dtype
        loss = loss_of(model, (*key, rank, part), device, precision, expert=rng.random() < 0.8)
        if is_odd and rng.random() < 0.4:
            loss = (
                loss + 1e-3 * rng.choice([net.first.weight, net.table.weight, net.second.bias]).square().sum()
            )
        return loss

    with no_sync(model):
        for part in range(rng.choice([0, 0, 1, 2]) if is_odd else 0):
            value(part).backward()
    value(9).backward()


def _random_loops(rank, world, device, seeds):
    """For each seed, the bytes that its steps with the compact hop had to repair."""
    found = []
    for seed in seeds:
        rng, net = random.Random(seed), Mixed(tied=seed % 2 == 0).to(device)
        name, config = rng.choice(["bfloat16", "float16"]), {"transport": rng.choice(transports(device))}
        config["overlap"] = rng.random() < 0.8
        with (
            always_compact(name),
            mock.patch("gradhooks.reducer.bucket_reducer._LEAST_PIECE", rng.choice([3000, 1 << 20])),
            split_from_the_start(net, "tied" if seed % 2 == 0 else "rows", **config) as pinned,
            allowing_tcp(pinned if rng.random() < 0.5 else config | SMALL) as chosen,
        ):
            model = gradhooks.DataParallel(net, config=chosen)
            steps = capture_steps(model)
            for step in range(9):
                arguments = (seed, step), device, getattr(torch, name)
                checked_step(
                    model, rank, world, lambda model, rank, given=arguments: random_step(model, rank, *given)
                )
                descend(net)
                if rng.random() < 0.9:  # or else the next backward adds to the mean
                    net.zero_grad(set_to_none=rng.random() < 0.7)
            model.check_weights()
            found += repaired(model, steps)
    return found


def assert_both_ways_were_taken(results):
    for cut_off_bytes in results:
        in_layers = [nbytes % TABLE_BYTES for nbytes in cut_off_bytes]
        assert 0 < min(in_layers) < LAYER_BYTES < max(in_layers)


@pytest.mark.parametrize("world", [2, 3])
def test_random_loops_give_the_exact_mean_with_and_without_repairs(run_on, device, world):
    seeds = range(10 * world, 10 * world + (4 if device == "cpu" else 2))
    assert_both_ways_were_taken(run_on(world, _random_loops, seeds, timeout=300))


@pytest.mark.parametrize("world", [4, 5])
@pytest.mark.slow
def test_random_loops_on_more_ranks(run, world):
    assert_both_ways_were_taken(
        run(world, _random_loops, "cpu", range(10 * world, 10 * world + 3), timeout=300)
    )
