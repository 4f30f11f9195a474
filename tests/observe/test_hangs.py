"""Every hang gets one warning, which says where each rank is and how the ranks came to differ."""

import logging
import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradhooks
from gradhooks.observe.loop_exits import JOIN_ADVICE, SAME_CALLS_ADVICE
from gradhooks.telemetry.places import users_line
from tests.observe.support import wrap
from tests.ranks import Ranks, gpu_env

CONFIG = {"watchdog": {"warn_after": 1}}


def line(marker):
    """Where in this file the comment is, as a message names it."""
    with open(__file__) as source:
        [number] = [n for n, text in enumerate(source, 1) if text.rstrip().endswith(f"# {marker}")]
    return f"{__file__}:{number} "


def one_rank_logs(rank, model, device):
    for step in range(3):
        model(torch.ones(2, 4, device=device)).sum().backward()
        if rank == 0 and step == 2:
            dist.all_reduce(torch.ones(3, device=device))  # the lone call
    dist.barrier()  # the barrier


def logs_in_mid_loop(rank, model, device):
    for step in range(4):
        model(torch.ones(2, 4, device=device)).sum().backward()
        if rank == 0 and step == 2:
            dist.barrier()


def runs_out_of_batches(rank, model, device):
    for _ in range(4 if rank else 3):
        model(torch.ones(2, 4, device=device)).sum().backward()
    dist.barrier()


def one_epoch(model, device, batches):
    for _ in range(batches):
        model(torch.ones(2, 4, device=device)).sum().backward()


def ends_an_epoch_early(rank, model, device):
    for _ in range(2):
        one_epoch(model, device, 2 + rank)
        dist.barrier()


def logs_after_an_epoch(rank, model, device):
    for _ in range(2):
        one_epoch(model, device, 2)
        if rank == 0:
            dist.barrier()


def gets_a_call_ahead(rank, model, device):
    if rank == 0:
        dist.all_reduce(torch.ones(1))  # the extra call
    dist.all_reduce(torch.ones(1))  # the shared call
    dist.barrier()


def never_comes(rank, model, device):
    if rank == 0:
        time.sleep(600)  # asleep
    dist.all_reduce(total := torch.ones(1, device=device), async_op=True).wait()  # the wait
    total.item()


def freezes(rank, model, device, frozen=1):
    if rank == frozen:
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.barrier()


def store_freezes(rank, model, device):
    freezes(rank, model, device, frozen=0)


class ToFile(logging.Handler):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def emit(self, record):
        with open(self.path, "a") as file:
            file.write(record.getMessage() + "\0")


def messages(path):
    return path.read_text().split("\0")[:-1] if path.exists() else []


def _hang(rank, world, script, kind, device, path):
    """The limit is short, so it is set only once the ranks have got through their slow start."""
    model = wrap(nn.Sequential(nn.Linear(4, 4)), kind, device)
    model(torch.ones(2, 4, device=device)).sum().backward()
    dist.barrier()
    logging.getLogger("gradhooks").addHandler(ToFile(path))
    model.reconfigure(CONFIG) if kind == "gradhooks" else gradhooks.watch(CONFIG)
    dist.barrier()
    script(rank, model, device)


def warning_of(tmp_path, script, kind, world=2, device="cpu", containing=""):
    """The job's first such message. Its ranks are still hung then, and are killed."""
    path, deadline = tmp_path / "messages", time.monotonic() + 90
    with Ranks(world, gpu_env(world) if device == "cuda" else None) as ranks:
        for pipe in ranks.pipes:
            pipe.send((_hang, (script, kind, device, path), {}))
        while not (found := [each for each in messages(path) if containing in each]):
            assert time.monotonic() < deadline, [ranks._output(rank) for rank in range(world)]
            time.sleep(0.05)
        assert all(process.is_alive() for process in ranks.processes)
        print(found[0])
        return found[0]


@pytest.mark.parametrize("kind", ["gradhooks", "ddp", "fsdp2"])
def test_a_call_on_one_rank_is_named_with_each_ranks_line(tmp_path, kind):
    warning = warning_of(tmp_path, one_rank_logs, kind, world=3)
    assert f"Rank 0: waiting in all_reduce at {line('the lone call')}" in warning
    assert f"Ranks 1, 2: waiting in barrier at {line('the barrier')}" in warning
    assert f"but rank 0 called all_reduce (3 float32) at {line('the lone call')}" in warning
    assert SAME_CALLS_ADVICE in warning and "join()" not in warning


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "kind", "is_uneven"),
    [
        (logs_in_mid_loop, "gradhooks", False),
        (ends_an_epoch_early, "gradhooks", True),
        (logs_after_an_epoch, "ddp", False),
        (runs_out_of_batches, "ddp", True),
    ],
)
def test_join_is_advised_only_for_uneven_data(tmp_path, script, kind, is_uneven):
    warning = warning_of(tmp_path, script, kind, containing="to train" * (kind == "gradhooks"))
    assert (JOIN_ADVICE if is_uneven else SAME_CALLS_ADVICE) in warning
    assert ("join()" in warning) == is_uneven


def test_calls_that_paired_up_by_chance_are_traced_back(tmp_path):
    warning = warning_of(tmp_path, gets_a_call_ahead, "by hand")
    assert "first differ at call 3 on the default group" in warning
    earlier = warning.partition("their call 2 came from different lines")[2]
    assert line("the extra call") in earlier and line("the shared call") in earlier


def test_a_rank_that_never_comes_is_named(tmp_path, device):
    warning = warning_of(tmp_path, never_comes, "by hand", device=device)
    assert "Rank 1: waiting " in warning and (device == "cuda" or line("the wait") in warning)
    assert f"Rank 0: in no collective, at {line('asleep')}" in warning and "rank 0 has yet to come" in warning


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "words"), [(freezes, "No answer from rank 1"), (store_freezes, "store does not answer")]
)
def test_a_frozen_rank_does_not_hold_the_warning_up(tmp_path, script, words):
    assert words in warning_of(tmp_path, script, "by hand")


def _long_barrier(rank, world, path):
    logging.getLogger("gradhooks").addHandler(ToFile(path))
    with gradhooks.watch(CONFIG):
        time.sleep(1.5)  # all ranks are busy, and none waits
        dist.barrier()
        assert rank or not path.exists()
        while rank == 0 and not path.exists():
            time.sleep(0.05)
        time.sleep(rank == 0)  # a second warning would come now
        dist.barrier()


def test_a_long_barrier_gets_one_warning_and_the_job_goes_on(tmp_path):
    with Ranks(3) as ranks:
        ranks.run(_long_barrier, tmp_path / "messages")
    assert len(messages(tmp_path / "messages")) == 1


def test_the_scripts_line_is_named_when_torch_is_in_another_folder(tmp_path, monkeypatch):
    def call():
        return users_line(sys._getframe(1))

    monkeypatch.setattr(torch, "__file__", str(tmp_path / "packages" / "torch" / "__init__.py"))
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(tmp_path / "train.py"), raising=False)
    libraries = "/other/site-packages/tqdm/std.py", "packages/torch/hub.py", "packages/accelerate/state.py"
    for file in (*libraries, "train.py"):
        call = eval(compile("lambda: inner()", str(tmp_path / file), "eval"), {"inner": call})
    assert call() == f"{tmp_path / 'train.py'}:1 in <lambda>"
