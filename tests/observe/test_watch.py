"""`gradhooks.watch()` on stock DDP, FSDP2 and a hand-written loop."""

import copy
import io
import sys
import time
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradhooks
from gradhooks._torch import patches
from gradhooks.observe.stopwatch import Stopwatch
from gradhooks.observe.watch.job import WatchedJob
from gradhooks.observe.watch.profile import DDPProfile
from tests.observe.support import STOCK, after_backward, observed, records, wrap
from tests.ranks import SIMULATED

STEPS = 12


class Tied(nn.Module):
    def __init__(self, rows=50):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.norm = nn.Embedding(rows, 32), nn.BatchNorm1d(32)
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, ids):
        hidden = self.norm(self.first(self.table(ids)))
        return self.second(nn.functional.dropout(hidden, 0.2, self.training)) @ self.table.weight.T


def train(model, device, rank, call=None, autocast=False):
    """With dropout, buffers, clipping, logging and validation. Returns the weights and the random state."""
    torch.manual_seed(rank)
    optimizer, call = torch.optim.AdamW(model.parameters(), 0.01), model if call is None else call
    for step in range(STEPS):
        ids = torch.randint(50, (8,)).to(device)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = call(ids).float().square().mean()
        loss.backward()
        after_backward(model)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss.detach())
        if step % 5 == 4:
            with torch.no_grad():
                model.eval()(ids)
            model.train()
    local = [each.to_local() if hasattr(each, "to_local") else each for each in model.state_dict().values()]
    return [each.cpu().clone() for each in local], torch.get_rng_state()


def _with_and_without(rank, world, device, folder, kind, compiled=None):
    def run(model):
        torch.compiler.reset()
        if compiled == "inside":
            model.module.compile(backend="aot_eager")
        call = torch.compile(model, backend="aot_eager") if compiled == "around" else None
        return train(model, device, rank, call)

    plain = run(wrap(Tied(), kind, device))
    with observed(Tied(), kind, device, folder) as model:
        watched = run(model)
    torch.testing.assert_close(watched, plain, rtol=0, atol=0)


def check_steps(folder, kind):
    for rank in range(2):
        assert records(folder, rank, "event") == []
        [model] = records(folder, rank, "model")
        assert model["watched"] == kind.replace("by hand", "other")
        steps = records(folder, rank, "step")
        assert [each["step"] for each in steps] == list(range(STEPS))
        assert [each["step"] for each in steps if "no_grad_ms" in each] == [5, 10]
        for each in steps[1:]:
            assert 0 < each["forward_start"] < each["backward_start"] < each["backward_end"] <= each["end"]
            assert each["optimizer_ms"] > 0
            assert any(site.startswith(f"all_reduce at {__file__}:") for site in each["sites"])
            assert kind != "fsdp2" or (each["gather_ms"][1] > 0 and each["reduction_ms"][2] > 0)


@pytest.mark.parametrize("kind", STOCK)
def test_a_watched_job_is_recorded_and_ends_with_the_same_bits(run_on, tmp_path, kind):
    run_on(2, _with_and_without, tmp_path, kind)
    check_steps(tmp_path, kind)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "compiled"), [("ddp", "around"), ("ddp", "inside"), ("fsdp2", "around")])
def test_it_works_under_torch_compile(run, tmp_path, kind, compiled):
    run(2, _with_and_without, "cpu", tmp_path, kind, compiled, timeout=200)
    check_steps(tmp_path, kind)


class Block(nn.Linear):
    def __call__(self, *args):  # as the layers of transformers have
        return super().__call__(*args)


def _compiles_alike(rank, world):
    def graphs(make):
        def backend(graph, _):
            found.append(graph.code)
            return graph

        found = []
        torch.compiler.reset()
        compiled = torch.compile(make(), backend=backend, fullgraph=True)
        for _ in range(3):
            compiled(torch.ones(2, 4)).sum().backward()
        return found

    def function():
        net = nn.Sequential(Block(4, 4), nn.Linear(4, 4))
        return lambda x: net(x) * 2

    makers = function, lambda: nn.Sequential(Block(4, 4), nn.ReLU()), lambda: Block(4, 4)
    plain = list(map(graphs, makers))
    with gradhooks.watch():
        assert list(map(graphs, makers)) == plain


def test_dynamo_makes_the_same_graphs_and_no_more(run):
    run(2, _compiles_alike)


def _leaves_no_mark(rank, world, folder):
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with observed(net, "ddp", "cpu", folder) as model:
        for _ in range(5):
            model(torch.ones(2, 4)).sum().backward()
        torch.save(net, file := io.BytesIO())
        assert b"gradhooks" not in file.getvalue()
        x = torch.ones(1, 4)
        exported = torch.export.export(net, (x,)).module()
        for other in copy.deepcopy(net), torch.jit.script(net), torch.fx.symbolic_trace(net), exported:
            assert torch.equal(other(x), net(x))
    assert records(folder, rank, "event") == []


def test_a_watched_model_is_saved_copied_and_traced_as_any_other(run, tmp_path):
    run(2, _leaves_no_mark, tmp_path)


def _fails_inside(rank, world, folder, owner, name):
    def broken(self, *args):
        if owner is not Stopwatch or self.on_failure:  # an earlier test's wrapper may still have a stopwatch
            raise ValueError("planted")

    plain = train(wrap(Tied(), "ddp", "cpu"), "cpu", rank)
    with (
        mock.patch("logging.Logger.warning") as warning,
        mock.patch.object(owner, name, broken),
        observed(Tied(), "ddp", "cpu", folder) as model,
    ):
        watched, deadline = train(model, "cpu", rank), time.monotonic() + 30
        while "watched steps" in patches.installed():  # one that was running hooks is removed a moment later
            assert time.monotonic() < deadline
            time.sleep(0.01)
    torch.testing.assert_close(watched, plain, rtol=0, atol=0)
    return [call.args[1] for call in warning.call_args_list]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (WatchedJob, "__init__"),
        (WatchedJob, "backward_returned"),
        (WatchedJob, "_end_computing"),
        (DDPProfile, "_gradient_came"),
        (Stopwatch, "wait_began"),
        (Stopwatch, "optimizer_began"),
        (Stopwatch, "pass_ended"),
    ],
)
def test_a_watch_that_fails_turns_itself_off_with_one_warning(run, tmp_path, owner, name):
    warning = "watching is off after ValueError: planted. Training goes on."
    assert run(2, _fails_inside, tmp_path, owner, name) == [[warning]] * 2


def _backward_raises(rank, world, folder):
    with observed(nn.Linear(2, 2), "by hand", "cpu", folder) as model:
        for step in range(4):
            output = model(torch.ones(2))
            output.register_hook(lambda grad, step=step: grad * (1 / (step - 2)))
            with pytest.raises(ZeroDivisionError) if step == 2 else nullcontext():
                output.sum().backward()


def test_a_backward_that_raises_is_no_step(run, tmp_path):
    run(2, _backward_raises, tmp_path)
    assert [each["step"] for each in records(tmp_path, 0, "step")] == [0, 1, 2]


def _watches_our_own(rank, world, folder):
    config = {"telemetry": {"dir": str(folder)}}
    with gradhooks.watch(config), observed(Tied(), "gradhooks", "cpu", folder) as model:
        train(model, "cpu", rank)
        assert "watched steps" not in patches.installed()


def test_our_own_wrapper_is_recorded_once(run, tmp_path):
    run(2, _watches_our_own, tmp_path)
    assert len(records(tmp_path, 0, "start")) == 1 and len(records(tmp_path, 0, "step")) == STEPS
    assert "watched" not in records(tmp_path, 0, "model")[0]


def _profiled(rank, world, device, folder):
    with observed(Tied(rows=10_000), "ddp", device, folder) as model:
        train(model, device, rank, autocast=True)
        data = model._get_ddp_logging_data()
    return [int(size) for size in str(data["rebuilt_bucket_sizes"]).split(",")]


def test_ddps_buckets_and_gradients_are_profiled(run_on, tmp_path):
    sizes, _ = run_on(2, _profiled, tmp_path)
    [plan], [profile] = records(tmp_path, 0, "plan"), records(tmp_path, 0, "profile")
    assert [bucket["bytes"] for bucket in plan["buckets"]] == sizes
    timings = {each["name"]: each for each in profile["parameters"]}
    table, second = timings["table.weight"], timings["second.weight"]
    assert 0 < table["dense_ready"] < second["ready"] < timings["first.weight"]["ready"] < table["ready"]
    assert table["row_bytes"] == 8 * 32 * 4
    assert table["fits"] == second["fits"] == "bfloat16" and "fits" not in timings["norm.weight"]


def _counts_waits_for_the_device(rank, world, folder, kind):
    def waits(model):
        counters = sys.modules["cudasim_kernels"].counters
        before = counters()["host_syncs"]
        train(model, "cuda", rank)
        return counters()["host_syncs"] - before

    waits(wrap(Tied(), kind, "cuda"))  # NCCL connects at first use
    plain = waits(wrap(Tied(), kind, "cuda"))
    with observed(Tied(), kind, "cuda", folder) as model:
        assert waits(model) == plain


@pytest.mark.gpu
@pytest.mark.skipif(not SIMULATED, reason="only the simulator counts the host's waits")
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_watching_never_makes_the_host_wait_for_the_device(run_nccl, tmp_path, kind):
    run_nccl(2, _counts_waits_for_the_device, tmp_path, kind)
