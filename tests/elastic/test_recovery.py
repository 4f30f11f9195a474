"""Real ranks leave and join, and the job ends with the weights of one undisturbed process."""

import os
import random
import signal
import time
from collections import Counter

import pytest
import torch

from tests.elastic.jobs import SEEDS, undisturbed
from tests.elastic.scripts.train import SIZE
from tests.launch.jobs import until

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("action", ["kill", "kill_in_backward", "kill_after_step"])
def test_the_survivors_of_a_kill_go_on_in_their_processes(fork, logs, device, rank, action):
    job = fork(3, f"--at=7:{rank}:{action}", device=device).finish()

    logs.assert_undisturbed()
    entries = logs("enters")
    assert [(each["world"], each["step"], each["device"]) for each in entries] == [
        *[(3, 0, device)] * 3,
        *[(2, 7, device)] * 2,
    ]
    assert [each["modes"] for each in entries] == [[True, True]] * 3 + [[True, False]] * 2
    survivors = {process.pid for number, process in enumerate(job.processes) if number != rank}
    assert {end["pid"] for end in logs("ends")} == survivors
    assert [[each["rank"] for each in change["left"]] for change in job.changes] == [[rank]]


@pytest.mark.gpu
@pytest.mark.parametrize("network", ["0", "1"], ids=["nvlink", "network"])
def test_a_survivor_with_kernels_waiting_on_several_communicators_recovers(fork, logs, network):
    orders = "--at=7:0:start_a_collective", "--at=7:1:kill_when_collective_waits", "--side-group"
    job = fork(2, *orders, device="cuda", env={"CUDASIM_NETWORK": network}).finish()

    logs.assert_undisturbed()
    assert [end["pid"] for end in logs("ends")] == [job.processes[0].pid]
    # torch's watchdog would sleep for a minute after the network's error.
    assert logs("enters")[-1]["time"] - logs("acts")[-1]["time"] < 45


def test_a_survivor_of_a_kill_during_the_planners_probe_goes_on(fork, logs, device):
    job = fork(2, "--at=0:1:kill_in_a_probe", device=device).finish()

    logs.assert_undisturbed()
    assert [end["pid"] for end in logs("ends")] == [job.processes[0].pid]


def test_a_survivor_does_not_compute_the_rest_of_a_broken_backward(fork, logs, device):
    orders = "--at=7:0:await_a_loss_in_backward", "--at=7:1:kill_when_awaited"
    job = fork(2, *orders, device=device, config='strategy.name = "per_parameter"').finish()

    logs.assert_undisturbed()
    assert [each["step"] for each in logs("reaches the first layer", pid=job.processes[0].pid)] == [
        *range(27)
    ]


def test_no_sample_is_skipped_or_seen_twice_with_prefetching_and_accumulation(fork, logs):
    fork(3, "--at=4:1:kill", "--at=12:0:kill_in_backward", "--workers=2", "--accumulation=2").finish()

    logs.assert_undisturbed()
    by_step = {step: set() for step in range(1, 28)}
    for each in logs("steps"):
        by_step[each["step"]] |= set(each["seen"])
    assert Counter(sample for seen in by_step.values() for sample in seen) == dict.fromkeys(range(SIZE), 3)


@pytest.mark.parametrize(
    ("orders", "flags"),
    [
        (["4:3:kill_in_backward", "9:1:kill_in_validation", "18:0:kill_while_saving"], []),
        (["8:0:kill", "9:2:kill_after_step", "27:0:kill_while_saving"], ["--workers=1", "--accumulation=2"]),
    ],
    ids=["plain", "prefetching"],
)
def test_each_step_and_each_end_of_an_epoch_takes_effect_once(fork, logs, device, orders, flags):
    fork(4, "--validate", *flags, *(f"--at={order}" for order in orders), device=device).finish()
    assert len(logs("acts")) == 3 and len(logs("ends")) == 1
    logs.assert_validated_as_undisturbed()


@pytest.mark.slow
@pytest.mark.parametrize("action", ["freeze", "freeze_after_step", "hang", "hang_after_step"])
def test_a_rank_that_stops_is_put_out(fork, logs, device, action):
    job = fork(3, f"--at=7:0:{action}", device=device, abort_after=4).finish()

    logs.assert_undisturbed()
    assert {end["pid"] for end in logs("ends")} == {process.pid for process in job.processes[1:]}
    assert "rank 0 on here was put out" in job.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_dies_while_gloo_connects_takes_no_other_with_it(fork, logs, rank):
    job = fork(3, f"--at=3:{rank}:kill_while_connecting", "--at=7:2:kill", abort_after=4).finish()
    assert [end["pid"] for end in logs("ends")] == [job.processes[1 - rank].pid]
    logs.assert_undisturbed()


@pytest.mark.slow
def test_a_frozen_rank_that_wakes_disturbs_nothing(fork, logs, device):
    logs.hold()
    job = fork(3, "--at=7:1:freeze", device=device, abort_after=4)
    job.await_step(world=2)

    os.kill(job.processes[1].pid, signal.SIGCONT)
    until(lambda: job.processes[1].exitcode == 1)
    logs.release()

    assert "this rank was put out of the job" in job.finish().output
    assert len(job.changes) == 1 and max(each["step"] for each in logs("steps", world=3)) == 7
    logs.assert_undisturbed()


def test_a_rank_that_has_just_joined_knows_that_the_schedule_moves_at_every_step(fork, logs):
    logs.hold()
    job = fork(1, "--leave-to-a-newcomer")
    until(lambda: logs("steps", step=3))
    job.add()
    until(lambda: job.processes[0].exitcode)
    logs.release()
    job.finish()
    assert len(logs("steps", pid=job.processes[1].pid, world=2)) == 1
    logs.assert_undisturbed()


def test_a_loss_before_the_schedule_has_shown_its_pace_is_not_silent(fork):
    assert "it is now one step behind" in fork(2, "--at=1:0:kill_after_step").finish().output


def join_and_outlive_the_first_ranks(job, logs):
    job.await_step(world=2)
    job.add()
    job.await_step(world=3)
    job.processes[0].kill()
    job.processes[1].kill()
    job.await_step(world=1)
    job.add()
    job.await_step(world=2)
    logs.release()
    job.finish()
    assert {end["pid"] for end in logs("ends")} == {process.pid for process in job.processes[2:]}
    assert all(each["modes"] == [True, False] for each in logs("enters") if each["step"] > 3)


@pytest.mark.parametrize("flags", [[], ["--scaler"], ["--accumulation=3"]], ids=str)
def test_ranks_that_join_get_the_state_and_can_hand_it_on(fork, logs, device, flags):
    logs.hold()
    join_and_outlive_the_first_ranks(fork(2, *flags, device=device), logs)
    logs.assert_undisturbed(overflows="--scaler" in flags)


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ("optimizer.master_weights = true", ["--dtype=bfloat16"]),
        ('codec.name = "int8"', ["--dtype=float32"]),
        ('codec.name = "powersgd"', ["--dtype=float32"]),
        ("", ["--norm=BatchNorm1d"]),
    ],
)
@pytest.mark.slow
def test_what_is_not_exact_is_still_the_same_on_every_rank(fork, logs, device, config, flags):
    logs.hold()
    join_and_outlive_the_first_ranks(fork(2, *flags, device=device, config=config), logs)
    logs.assert_alike()


@pytest.mark.gpu
@pytest.mark.parametrize("action", ["kill", "kill_in_backward"])
def test_sync_batch_norm_keeps_the_weights_and_its_statistics_exact(fork, logs, action):
    fork(3, f"--at=7:1:{action}", "--norm=SyncBatchNorm", device="cuda").finish()
    logs.assert_undisturbed(norm=torch.nn.BatchNorm1d)
    saved = torch.load(logs.folder / f"weights-{logs('ends')[0]['name']}.pt")
    torch.testing.assert_close(saved, undisturbed(3, norm=torch.nn.BatchNorm1d), rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("action", "said"),
    [
        ("raise", "ValueError: a bad batch"),
        ("raise_in_backward", "ValueError: a bad batch"),
        ("mismatch", "RuntimeError: inconsistent tensor size"),
        ("exit", "exited with 7"),
    ],
)
def test_an_error_in_the_script_ends_the_job(fork, logs, device, action, said):
    job = fork(2, f"--at=7:1:{action}", device=device).finish(fails=True)

    assert said in job.roster.view.reason and ("rank 1" in job.roster.view.reason or action == "exit")
    assert action == "exit" or 'train.py", line' in (logs.folder / "1.out").read_text()
    assert len(logs("enters")) == 2 and not logs("ends")
    assert all(process.exitcode > 0 for process in job.processes)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_storm_of_kills_and_joins(fork, logs, device, seed):
    """These ranks start at once, so far more faults fall inside a change than on Ray's nodes."""
    draw = random.Random(seed)
    logs.hold()
    flags = [f"--accumulation={draw.randint(1, 2)}", *["--validate"] * (seed % 2)]
    job = fork(3, "--pace=0.002", *flags, device=device)
    job.await_step(world=3)
    until(lambda: logs("steps", step=2))  # a loss in the first step is not exact, and has a test of its own
    living = list(job.processes)
    for _ in range(30):
        time.sleep(draw.random() * 0.6)
        holders = {each["pid"] for each in logs("enters")} & {process.pid for process in living}
        victim = draw.choice(living)
        if len(living) < draw.randint(2, 4):
            living.append(job.add())
        elif holders - {victim.pid}:
            victim.kill()
            living.remove(victim)
    job.await_step(world=len(living))
    logs.release()
    job.finish()

    logs.assert_validated_as_undisturbed() if "--validate" in flags else logs.assert_undisturbed()
    assert {end["pid"] for end in logs("ends")} == {process.pid for process in living}


@pytest.mark.slow
def test_twenty_changes_leave_threads_descriptors_and_memory_flat(fork, logs, device):
    logs.hold()
    job = fork(2, "--gauges", device=device)
    job.await_step(world=2)
    for _ in range(12):
        newcomer = job.add()
        job.await_step(world=3)
        newcomer.kill()
        job.await_step(world=2)
    logs.release()
    job.finish()

    logs.assert_undisturbed()
    entries = logs("enters", pid=job.processes[0].pid, world=2)
    early, late = entries[1:4], entries[-3:]
    assert len(entries) == 13 and len(job.changes) == 24
    slack = {"threads": 0, "descriptors": 0, "device_bytes": 0, "objects": 200, "rss": 4 << 20}
    for gauge, most in slack.items():
        assert min(each[gauge] for each in late) <= max(each[gauge] for each in early) + most, gauge
