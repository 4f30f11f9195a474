"""Threads and connections end with the process group, and a communicator can start afresh."""

import copy
import json
import subprocess
import sys
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import gradhooks
from gradhooks.comm.communicator import Communicator
from tests.ranks import Ranks, gpu_env

# A fresh interpreter, since Dynamo's import holds on to the default group if that exists by then.
SCRIPT = """
import json, os, sys, threading, time
import psutil, torch, torch.distributed as dist
import gradhooks

rank, folder, device = int(sys.argv[1]), sys.argv[2], sys.argv[3]
assert "torch._dynamo" not in sys.modules
torch.set_num_threads(1)
if device == "cuda":
    torch.cuda.set_device(int(os.environ["TEST_GPU"]))
def held():
    return len(psutil.Process().net_connections()), psutil.Process().num_threads()
kept, left = [], []
for attempt in range(3):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store-{attempt}", rank=rank, world_size=2)
    kept.append(dist.group.WORLD)
    before = held()
    config = {"telemetry": {"dir": f"{folder}/run"}}
    model = gradhooks.DataParallel(torch.nn.Linear(1, 1).to(device), config=config)
    kept.append(model)
    model(torch.tensor([1.0 + 2 * rank], device=device)).backward()
    assert model.module.weight.grad.item() == 2
    dist.destroy_process_group()
    ours = [thread.name for thread in threading.enumerate() if thread.name.startswith("gradhooks")]
    # The kernel still counts a thread for a moment after `join` has returned.
    deadline = time.monotonic() + 10
    while (after := held())[1] > before[1] and attempt and time.monotonic() < deadline:
        time.sleep(0.01)
    left.append([ours, after[0] - before[0], after[1] - before[1]])

model.module(torch.ones(1, device=device)).backward()
with torch.no_grad():
    model(torch.ones(1, device=device))
try:
    model(torch.ones(1, device=device))
except gradhooks.GradhooksError as error:
    print(json.dumps([left, model.module.weight.grad.item(), model.stats()["steps"], str(error)]))
"""


def test_destroying_the_process_group_ends_our_threads_and_connections(tmp_path, monkeypatch, device):
    processes = []
    for rank in range(2):
        for name, value in gpu_env(2).items() if device == "cuda" else ():
            monkeypatch.setenv(name, value.format(rank=rank))
        command = [sys.executable, "-c", SCRIPT, str(rank), tmp_path, device]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]))
    try:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    for output in outputs:
        left, local_gradient, steps, error = json.loads(output.splitlines()[-1])
        assert [threads for threads, _, _ in left] == [[]] * 3
        # The first attempt also starts torch's own lasting threads.
        assert all(connections <= 0 and threads <= 0 for _, connections, threads in left[1:]), left
        assert (local_gradient, steps) == (3, 1) and "has been destroyed" in error


def _start_afresh(rank, world, device):
    survivors, device = dist.new_group([0, 2]), torch.empty(0, device=device).device
    comm, value = Communicator(dist.group.WORLD), torch.full((4,), 1.0 + rank, device=device)
    comm.connect()
    channel = comm.gradient_channel(device, "collective", 16)
    channel.submit(lambda transport: transport.all_reduce(value), "all three").wait()
    assert value.tolist() == [6] * 4
    if rank == 1:
        time.sleep(600)
    lost = torch.zeros(4, device=device)
    torch.get_device_module(device).synchronize()
    channel.submit(lambda transport: transport.all_reduce(lost), "one that rank 1 never joins")
    comm.restart(survivors)
    comm.connect()
    channel = comm.gradient_channel(device, "collective", 16)
    channel.submit(lambda transport: transport.all_reduce(value), "the survivors").wait()
    result = comm.rank, comm.world, value.tolist(), comm.control.all_gather_object("ranks", rank)
    comm.close()
    with pytest.raises(RuntimeError, match="destroyed"):
        comm.control.all_gather_object("ranks", rank)
    return result


def test_a_communicator_aborts_a_transfer_and_starts_afresh_on_fewer_ranks(device):
    with Ranks(3, gpu_env(3) if device == "cuda" else {}, once=True) as ranks:
        first, _, second = ranks.outcomes(_start_afresh, device, ignore=[1])
    assert (first.value or first.traceback) == (0, 2, [12] * 4, [0, 2])
    assert (second.value or second.traceback) == (1, 2, [12] * 4, [0, 2])


def _delete_at_once(rank, world, device):
    outlived = 0
    for _ in range(40):
        model = gradhooks.DataParallel(torch.nn.Linear(2, 2, device=device))
        model(torch.ones(2, device=device)).sum().backward()
        state = weakref.ref(model._gradhooks)
        del model
        outlived += state() is not None
    return outlived


def test_a_wrapper_goes_when_it_is_deleted_though_autograds_thread_may_lag(run_on):
    assert run_on(2, _delete_at_once) == [0, 0]


class SlowSGD(torch.optim.SGD):
    def step(self):
        time.sleep(0.3 * dist.get_rank())
        super().step()


def _destroy_while_gathering(rank, world, device, when):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.Linear(600, 600)).to(device)
    twin, x = copy.deepcopy(net), torch.randn(2, 600).to(device)
    config = {"optimizer": {"shard": True, "overlap": True, "trust_elementwise": ["SlowSGD"]}}
    for model, kind in ((twin, torch.optim.SGD), (gradhooks.DataParallel(net, config=config), SlowSGD)):
        optimizer = kind(model.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    try:
        raise StopIteration("early stopping")
    except StopIteration as error:
        sys.last_value = error if when == "after a notebook's error" else None
        if when == "in except":
            dist.destroy_process_group()
    if dist.is_initialized():
        dist.destroy_process_group()
    torch.testing.assert_close(net.state_dict(), twin.state_dict())


@pytest.mark.parametrize("when", ["in except", "after a notebook's error"])
def test_an_error_that_does_not_end_the_process_aborts_no_transfer(device, when):
    with Ranks(2, gpu_env(2) if device == "cuda" else {}, once=True) as ranks:
        ranks.run(_destroy_while_gathering, device, when)


ENDING = """
import atexit, multiprocessing.util, runpy, sys
ending_error = runpy.run_path(sys.argv[1])["ending_error"]
def say():
    print(repr(ending_error()))
def child():
    multiprocessing.util.Finalize(None, say, exitpriority=1)
    raise KeyError(1)
"""


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("atexit.register(say); raise KeyError(1)", "KeyError(1)"),
        ("atexit.register(say); sys.exit(3)", "None"),
        ("try: raise KeyError(1)\nexcept KeyError: say()", "None"),
        ("atexit.register(say); import code; code.InteractiveInterpreter().runsource('1 / 0')", "None"),
        ("multiprocessing.get_context('fork').Process(target=child).start()", "KeyError(1)"),
    ],
)
def test_only_an_uncaught_exception_ends_the_process(script, expected):
    command = [sys.executable, "-c", ENDING + script, gradhooks.errors.__file__]
    assert subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.strip() == expected
