"""`gradhooks bench` on real ranks. These check what it measures, never how fast anything is."""

import json
import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest
import torch

from gradhooks.bench import link, sequences

BENCH = [sys.executable, "-m", "gradhooks", "bench", "--device", "cpu"]
MIB = 1 << 20


@pytest.mark.slow
def test_one_run_gives_times_weights_memory_and_telemetry(tmp_path):
    options = ["-w", "tensors", "-c", "floor,ddp,gradhooks", "--steps", "4", "--batch", "5", "--json"]
    done = subprocess.run([*BENCH, *options, "--out", tmp_path / "run"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (entry,) = json.loads(done.stdout)["workloads"]
    floor, ddp, ours = entry["contenders"]
    assert entry["batch"] == 5
    assert len(ours["step_ms"]) == 4 and ours["speedup"]["ddp"] == ddp["median_ms"] / ours["median_ms"]
    assert ours["weights_match"] and "match DDP's" in done.stderr
    assert floor["weight_gap"] > 0.25 and floor["gradient_gap"] > 0.25  # so the check can fail
    if sys.platform == "linux":  # default DDP holds each gradient twice
        assert floor["peak_bytes"] > 2 * entry["bytes"]
        assert ddp["peak_bytes"] - floor["peak_bytes"] > 0.9 * entry["bytes"]
    records = [json.loads(line) for line in (tmp_path / "run" / "rank-1.jsonl").read_text().splitlines()]
    assert sum(record["kind"] == "step" for record in records) == 22 + 4


@pytest.mark.slow
def test_balanced_batches_hold_the_tokens_of_ddps_and_give_the_slowest_rank_fewer():
    options = ["--lengths", "packed", "--steps", "2", "--json"]
    done = subprocess.run([*BENCH, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (entry,) = json.loads(done.stdout)["workloads"]
    ddp, grouped, ours = entry["contenders"]
    lengths = torch.tensor(sequences.draw_lengths(128))
    shares = lengths[torch.randperm(128, generator=torch.manual_seed(0))].view(2, 32, 2).sum(1)
    assert ddp["slowest_tokens"] == shares.amax(1).tolist()
    assert ours["slowest_tokens"] == pytest.approx((shares.sum(1) / 2).tolist(), rel=0.005)
    assert ours["speedup"] == {
        "best_ddp": ddp["mean_ms"] / ours["mean_ms"],
        "grouped": grouped["mean_ms"] / ours["mean_ms"],
    }


@pytest.mark.gpu
def test_a_step_on_cuda_launches_no_more_than_ddp_and_never_syncs_the_host():
    options = ["--host-time", "--ranks", "1", "-w", "resnet18", "--steps", "3", "--json"]
    done = subprocess.run([*BENCH[:-2], *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (entry,) = json.loads(done.stdout)["host_time"]
    floor, ddp, ours = entry["contenders"]
    assert ours["over_ddp"] == ours["median_ms"] / ddp["median_ms"] and len(ours["step_ms"]) == 3
    assert floor["launches"] < ours["launches"] <= ddp["launches"] and ours["host_syncs"] == 0


SERVER = """
import socket, time
with socket.create_server(("10.0.0.1", 5000)) as server:
    print(flush=True)
    peer, start = server.accept()[0], time.monotonic()
    peer.send(b"!")
    received = len(peer.makefile("rb").read())
    print(received, time.monotonic() - start)
"""
CLIENT = (
    "import socket; s = socket.create_connection(('10.0.0.1', 5000)); s.recv(1); s.sendall(bytes(4 << 20))"
)


@pytest.mark.parametrize("world", [2, 3])
def test_the_link_carries_data_no_faster_than_its_rate(namespaces, world):
    with (
        link.places(world, 100 * 10**6) as places,
        subprocess.Popen([*places[0].prefix, sys.executable, "-c", SERVER], stdout=subprocess.PIPE) as server,
    ):
        server.stdout.readline()
        subprocess.run([*places[-1].prefix, sys.executable, "-c", CLIENT], check=True, timeout=60)
        received, seconds = map(float, server.stdout.read().split())
    assert received == 4 * MIB and received * 8 / seconds < 110 * 10**6


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_sigkill_leaves_no_rank_and_no_namespace(namespaces):
    with psutil.Popen(
        [*BENCH, "-w", "tensors", "-c", "ddp", "--steps", "100000", "--link", "2gbit"]
    ) as bench:
        try:
            wait_until(lambda: len(bench.children(recursive=True)) >= 6)  # holders, ranks, and their jobs
            family = bench.children(recursive=True)
            networks = {os.readlink(f"/proc/{process.pid}/ns/net") for process in family}
        finally:
            bench.kill()
    assert len(networks - {os.readlink("/proc/self/ns/net")}) == 2
    wait_until(lambda: not any(map(alive, family)))  # nothing else holds a namespace that has no name


def test_a_killed_rank_ends_the_benchmark_with_an_error():
    command = [*BENCH, "-w", "tensors", "-c", "floor", "--steps", "100000"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as bench:
        try:
            wait_until(lambda: bench.children())
            bench.children()[0].kill()
            assert "The benchmark failed on rank" in bench.communicate(timeout=60)[1]
        finally:
            if bench.poll() is None:
                bench.kill()


def test_without_the_right_to_make_namespaces_it_says_so(namespaces):
    if not shutil.which("setpriv"):
        pytest.skip("needs setpriv, to drop a capability")
    command = ["setpriv", "--bounding-set=-sys_admin", *BENCH, "--link", "2gbit"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "lacks the right" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_adamw_runs_beside_the_peers_that_shard():
    contenders = "ddp-25,zero,fsdp2,shard-overlap"
    options = [
        "-w",
        "transformer",
        "--batch",
        "1",
        "--optimizer",
        "AdamW",
        "-c",
        contenders,
        "--steps",
        "3",
        "--no-memory",
        "--json",
    ]
    done = subprocess.run([*BENCH, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (entry,) = json.loads(done.stdout)["workloads"]
    _, zero, fsdp2, ours = entry["contenders"]
    assert ours["weights_match"] and max(zero["weight_gap"], fsdp2["weight_gap"]) < 0.01
    assert [ours["speedup"][peer["name"]] for peer in (zero, fsdp2)] == [
        peer["median_ms"] / ours["median_ms"] for peer in (zero, fsdp2)
    ]
