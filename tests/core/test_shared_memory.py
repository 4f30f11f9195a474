"""The shared-memory transport: when it is chosen, several hosts, and a /dev/shm with no room."""

import gc
import os
import resource
import signal
import stat
import subprocess
import sys
from unittest import mock

import pytest
import torch

import gradhooks
from gradhooks.comm.cpu import arena
from tests.core.oracle import SMALL_BUCKETS, seeded, train_against_oracle
from tests.core.test_loops import branch_by_rank_and_step
from tests.ranks import Ranks


def _train(rank, world, hosts=None, config=SMALL_BUCKETS, full_on=None):
    if hosts:
        os.environ["GRADHOOKS_HOST_ID"] = hosts[rank]
    no_room = mock.patch.object(os, "posix_fallocate", side_effect=OSError(28, "No space left on device"))

    kept = []

    def fill_up(net, step):
        if (rank, step) == (full_on, 0):
            no_room.start()
        if full_on is not None and step == 2:  # an alias of a gradient makes the buffer move
            kept.append(next(p.grad for p in net.parameters() if p.grad is not None).detach())

    model = train_against_oracle(rank, world, "cpu", branch_by_rank_and_step, config=config, change=fill_up)
    return model._replica().reducer.channels[torch.device("cpu")].transports[0].name


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [("aa", "shared_memory"), ("ab", "tcp"), ("aabb", "shared_memory+tcp"), ("aba", "shared_memory+tcp")],
)
def test_auto_shares_memory_within_each_host(hosts, expected):
    with Ranks(len(hosts)) as ranks:
        assert ranks.run(_train, hosts) == [expected] * len(hosts)


def test_asking_for_shared_memory_across_hosts_is_an_error():
    with Ranks(2) as ranks:
        for outcome in ranks.outcomes(_train, "ab", {"transport": "shared_memory"}):
            assert "ConfigError" in outcome.error and "share a host" in outcome.error


@pytest.mark.parametrize("hosts", ["aa", "aabb"])
def test_running_out_of_room_mid_run_on_one_rank(hosts):
    with Ranks(len(hosts)) as ranks:
        outcomes = ranks.outcomes(_train, hosts, full_on=1)
    assert [outcome.traceback for outcome in outcomes] == [""] * len(hosts)
    assert outcomes[1].output.count("/dev/shm is full") == 1


def _share_the_sum(rank, world):
    """Whether this rank summed, for each choice of who is behind. The bits must not depend on it."""
    model = gradhooks.DataParallel(torch.nn.Linear(2, 2))
    transport = model._replica().reducer.channels[torch.device("cpu")].transports[0]
    host, outcomes = transport._host, []
    cases = [([None] * 3, True), ([1, 3, 2], True), ([5, None, None], True), ([1, 3, 2], False)]
    for busy_since, crowded in cases:
        tensor = transport.empty(700_001, torch.float32, torch.device("cpu"))
        tensor.copy_(torch.randn(700_001, generator=seeded(rank)))
        with (
            mock.patch.object(transport, "busy_since", busy_since[rank]),
            mock.patch.object(host, "is_crowded", return_value=crowded),
            mock.patch.object(host, "copies", wraps=host.copies) as copies,
        ):
            transport.all_reduce(tensor)
        assert torch.equal(tensor, sum(torch.randn(700_001, generator=seeded(r)) for r in range(world)))
        outcomes.append(copies.called)
    return outcomes


def test_on_a_crowded_host_the_rank_furthest_behind_does_not_sum(run):
    assert list(zip(*run(3, _share_the_sum), strict=True)) == [
        (True, True, True),
        (True, False, True),
        (False, True, True),
        (True, True, True),
    ]


def _mount(rank, world, folder):
    arena.DIRECTORY = folder
    return _train(rank, world)


def test_a_small_dev_shm_falls_back_with_a_warning(tmp_path):
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", tmp_path], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a small tmpfs")
    try:
        with Ranks(2) as ranks:
            outcomes = ranks.outcomes(_mount, str(tmp_path))
    finally:
        subprocess.run(["umount", "-l", tmp_path], check=True)
    assert [outcome.value for outcome in outcomes] == ["tcp", "tcp"]
    assert "--shm-size" in outcomes[0].output


def _inspect_and_die(rank, world):
    model = gradhooks.DataParallel(torch.nn.Linear(300, 300))
    model(torch.ones(1, 300)).sum().backward()
    memory = model._replica().reducer.channels[torch.device("cpu")].transports[0]._host.arena
    assert memory.offset(model.module.weight.grad) is not None  # no extra copy
    facts = os.fstat(memory.descriptor)
    assert (facts.st_nlink, stat.S_IMODE(facts.st_mode)) == (0, 0o600)  # no name to leave behind
    torch.distributed.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def test_gradients_live_in_private_nameless_memory():
    with Ranks(2) as ranks:
        assert [outcome.exit_code for outcome in ranks.outcomes(_inspect_and_die)] == [-signal.SIGKILL] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
def test_the_arena_reuses_and_returns_memory():
    memory = arena.Arena()
    kept, dropped = memory.empty(1000, torch.float32).fill_(7), memory.empty(1 << 20, torch.float32)
    place, alias = memory.offset(dropped), dropped[5:]
    del dropped
    assert memory.offset(memory.empty(1 << 20, torch.float32)) != place
    del alias
    assert memory.empty(10, torch.float32) is not None
    assert os.fstat(memory.descriptor).st_blocks * 512 <= 1 << 16 and kept.eq(7).all()


def _bytes_in_use(arena):
    return os.fstat(arena.descriptor).st_blocks * 512


def _given_back(rank, world):
    model = gradhooks.DataParallel(torch.nn.Linear(2048, 2048))
    model(torch.ones(2048)).sum().backward()
    [channel] = model._replica().reducer.channels.values()
    own = channel.transports[0]._host.arena
    before = _bytes_in_use(own)
    del model
    gc.collect()
    return before - _bytes_in_use(own)


def test_a_deleted_wrappers_memory_goes_back_to_the_system(run):
    assert min(run(2, _given_back)) >= 16 << 20


def _dumped_bytes(rank, world):
    _train(rank, world)
    with open("/proc/self/smaps") as maps:
        fields = [line.split() for line in maps if line.startswith(("Size:", "VmFlags:"))]
    pairs = zip(fields[::2], fields[1::2], strict=True)
    return sum(int(size[1]) << 10 for size, flags in pairs if "sh" in flags and "dd" not in flags)


def test_the_arenas_stay_out_of_core_dumps(run):
    assert max(run(2, _dumped_bytes)) < 1 << 30


def _without(rank, world, lack):
    if lack == "memfd_create":
        vars(os).pop(lack, None)  # conda's Python never has it
    elif rank == 1:  # as under `ulimit -v`
        resource.setrlimit(resource.RLIMIT_AS, (64 << 30, 64 << 30))
    return _train(rank, world)


@pytest.mark.parametrize(("lack", "transport"), [("memfd_create", "shared_memory"), ("addresses", "tcp")])
def test_memory_that_can_be_shared_is_optional(lack, transport):
    with Ranks(2) as ranks:
        assert ranks.run(_without, lack) == [transport] * 2
