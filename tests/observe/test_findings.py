"""Each planted mistake gets one finding, and sound jobs get none."""

import random
import re
from itertools import combinations

import pytest
import torch
from torch import nn

import gradhooks
from gradhooks.observe.findings.memory import Growth
from gradhooks.observe.findings.spikes import RecentNorms
from gradhooks.report.page import render
from gradhooks.report.summary import summarize
from tests.core import compact
from tests.core.oracle import batch, mlp
from tests.observe import mistakes
from tests.observe.mistakes import SPIKE_STEP, train
from tests.observe.support import observed, records

EXPECTED = {
    "same_data": ("same_data", [0, 1], "ranks 0, 1 train on the same samples, so 50% of"),
    "repeated_epoch": ("repeated_epoch", [], r"Call sampler\.set_epoch\(epoch\)"),
    "unneeded_sync": ("unneeded_sync", [], r"gradients 2 times.* costs [\d.]+ ms.*no_sync"),
    "spike": (
        "spike",
        [1],
        rf"at step {SPIKE_STEP} .* on rank 1 only, most of all in '.*\.weight'.* the batch",
    ),
    "spike on all": ("spike", [0, 1], rf"at step {SPIKE_STEP} .* on all ranks.* the learning rate"),
    "memory_growth": (
        "memory_growth",
        [1],
        r"rank 1 grows by (1\.0|0\.9)\d MiB in each step.* about [\d,]+ steps",
    ),
}


def assert_found(folder, mistake):
    kind, ranks, words = EXPECTED[mistake]
    report = summarize(folder)
    [found] = report.to_json()["findings"]
    assert (found["kind"], found["ranks"]) == (kind, ranks) and re.search(words, found["message"]), found
    assert kind != "spike" or found["step"] == SPIKE_STEP
    assert any(label == "Finding" for label, _ in report.lines) and "is healthy" not in report.headline
    assert sum(len(records(folder, rank, "finding")) for rank in range(2)) == 1
    assert all(str(int(mistakes.SECRET)) + "." not in path.read_text() for path in folder.glob("*.jsonl"))


@pytest.mark.parametrize("mistake", EXPECTED)
def test_a_mistake_is_found_in_a_plain_loop(run_on, tmp_path, mistake):
    run_on(2, train, tmp_path, "gradhooks", mistake)
    assert_found(tmp_path, mistake)


@pytest.mark.parametrize(
    ("kind", "mistake"),
    [
        *(("ddp", each) for each in ("same_data", "repeated_epoch", "unneeded_sync", "memory_growth")),
        ("fsdp2", "same_data"),
    ],
)
def test_it_is_found_in_a_watched_job_too(run_on, tmp_path, kind, mistake):
    run_on(2, train, tmp_path, kind, mistake)
    assert_found(tmp_path, mistake)


@pytest.mark.parametrize("mistake", [each for each in EXPECTED if each != "spike on all"])
def test_one_key_turns_each_off(run, tmp_path, mistake):
    run(2, train, "cpu", tmp_path, "gradhooks", mistake, findings={mistake: False})
    assert summarize(tmp_path).findings == []


HABITS = (
    "warms up",
    "scales",
    "accumulates",
    "validates",
    "varies lengths",
    "never shuffles",
    "overfits",
    "fills a cache",
)


def _sound_runs(rank, world, device, folder):
    pairs = random.Random(0).sample(list(combinations(HABITS, 2)), 14)
    for seed, habits in enumerate([(), *((each,) for each in HABITS), *pairs]):
        train(
            rank, world, device, folder / str(seed), ("gradhooks", "ddp")[seed % 3 == 2], None, seed, habits
        )
    for seed, kind in enumerate(["gradhooks", "gradhooks", "ddp", "ddp"]):
        mistakes.train_gan(rank, world, device, folder / f"gan {seed}", kind, seed)
    for seed, how in enumerate(["wrapped", "by hand", "DTensor"]):
        mistakes.train_tensor_parallel(rank, world, device, folder / how, how, seed)


@pytest.mark.slow
def test_thirty_sound_runs_have_no_finding(run, tmp_path):
    run(2, _sound_runs, "cpu", tmp_path, timeout=250)
    reports = {folder.name: summarize(folder) for folder in tmp_path.iterdir()}
    assert len(reports) == 30 and all(report.steps >= 20 for report in reports.values())
    assert {name: report.findings for name, report in reports.items() if report.findings} == {}


def test_norms_that_vary_widely_or_climb_slowly_are_no_spike():
    chance = random.Random(0)
    for make in (
        (lambda n: chance.lognormvariate(0, 1.5)),
        (lambda n: 1.1**n),
        (lambda n: 1 + 50 * (n % 16 == 3)),
    ):
        recent = RecentNorms(0)
        assert not any(jump and jump.is_spike for jump in (recent.see(n, make(n), "w") for n in range(3000)))


def test_only_steady_growth_counts_however_slow_it_is():
    def rate(used):
        growth = Growth()
        return next(filter(None, (growth.see(step, used(step)) for step in range(0, 20_000, 2))), None)

    assert rate(lambda step: 4096 * step + (step * 7919 % 13 << 16)) == pytest.approx(4096, rel=0.2)
    assert rate(lambda step: 1 << 30 if step > 500 else 0) is None
    assert rate(lambda step: min(step, 25) << 24) is None
    assert rate(lambda step: step.bit_length() << 26) is None


def _norms(rank, world, device, folder, how):
    def loss(model, rank):
        with torch.autocast(device, torch.bfloat16, enabled=how == "compact"):
            return model(batch(rank, 0, device=device)).float().square().mean()

    def norm(grads):
        return torch.linalg.vector_norm(torch.cat([grad.reshape(-1) for grad in grads])).item()

    torch.manual_seed(0)
    net = mlp().append(nn.Linear(8, 70_000) if how == "large" else nn.Identity()).to(device)
    each = [torch.autograd.grad(loss(net, peer), list(net.parameters())) for peer in range(world)]
    own, mean = norm(each[rank]), norm(sum(grads) / world for grads in zip(*each, strict=True))
    scaler = torch.amp.GradScaler(device, enabled=how == "scaled")
    config = {"optimizer": {"shard": how == "sharded"}}
    with (
        compact.always_compact() if how == "compact" else torch.enable_grad(),
        observed(net, "ddp" if how == "watched" else "gradhooks", device, folder, **config) as model,
    ):
        for _ in range(24 if how == "compact" else 4):
            model.zero_grad(set_to_none=how != "zeroed")
            scaler.scale(loss(model, rank)).backward()
            torch.ones(1, device=device).item()
        stats = gradhooks.stats()
        assert how != "compact" or any(bucket.compact for bucket in model.plan.buckets)
        assert how == "watched" or stats == model.stats()
    assert stats["grad_norm"] == pytest.approx(mean, rel=1e-4)
    assert stats["own_grad_norm"] == pytest.approx(0 if how == "watched" else own, rel=1e-4)
    assert stats["memory_bytes"] > sum(p.nbytes for p in net.parameters())


@pytest.mark.parametrize("how", ["plain", "large", "zeroed", "scaled", "sharded", "compact", "watched"])
def test_the_norms_are_those_of_one_process(run_on, tmp_path, how):
    run_on(2, _norms, tmp_path, how)
    report = summarize(tmp_path)
    assert 0.5 < sum(report.to_json()["largest_layers"].values()) <= 1.001
    if how == "plain":
        page = render(report)
        assert all(f'id="{name}"' in page for name in ("norms-0", "memory-0", "layers"))
