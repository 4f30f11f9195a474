"""Real training under each launcher."""

import json
import re
import sys

import pytest
import torch

from gradhooks.launch.environment import free_port
from tests.launch.hosts import Host, can_isolate
from tests.launch.jobs import GRADHOOKS, LAUNCHERS, SCRIPTS
from tests.launch.scripts import parity, resumable
from tests.launch.scripts.same_weights import make_net, train
from tests.launch.test_run import TORCHRUN


def records(folder, rank):
    return [json.loads(line) for line in (folder / f"rank-{rank}.jsonl").read_text().splitlines()]


def attempts_recorded(folder, rank):
    return {record["attempt"] for record in records(folder, rank) if "attempt" in record}


def assert_undisturbed(folder):
    for rank in range(2):
        torch.testing.assert_close(torch.load(folder / f"final-{rank}.pt"), resumable.undisturbed(2))


@pytest.mark.parametrize("world", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.slow
def test_every_strategy_gives_the_weights_of_ddp(launcher, world, start, work):
    if launcher == "ray":
        start(*GRADHOOKS, "run", f"--nproc-per-node={world - 1},1", SCRIPTS / "parity.py").finish()
    else:
        start(*TORCHRUN, f"--nproc-per-node={world}", SCRIPTS / "parity.py").finish()
    for rank in range(world):
        result = json.loads((work / f"parity-{rank}.json").read_text())
        assert result["moved"] > 0.1
        assert result["errors"] == pytest.approx(dict.fromkeys(parity.STRATEGIES, 0), abs=1e-4)
        if launcher == "ray":
            steps = [
                record for record in records(next(work.glob("runs/*")), rank) if record["kind"] == "step"
            ]
            assert len(steps) == parity.STEPS * (len(parity.STRATEGIES) + 1)  # the run of DDP is watched


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "fault", "notice"),
    [
        pytest.param("ray", "freeze", "rank 1 on node 0 was frozen", marks=pytest.mark.ray),
        ("torchrun", "kill", "restart 1 of 1"),
    ],
)
def test_a_restart_resumes_from_the_checkpoint(launcher, fault, notice, start, work):
    flags = ["--launcher", launcher, "--nproc-per-node=2", "--max-restarts=1", "--out=run"]
    flags += ["--set=watchdog.warn_after=2s", "--set=watchdog.abort_after=8s"] if fault == "freeze" else []
    job = start(
        *GRADHOOKS, "run", *flags, SCRIPTS / "resumable.py", work, fault, env={"OWN_INIT": 1}
    ).finish()
    assert_undisturbed(work)
    assert notice in job.stderr
    assert "[rank 1] attempt 1 starts at step 6" in job.stdout
    assert attempts_recorded(work / "run", rank=0) == {0, 1}
    assert job.processes() == []


@pytest.mark.slow
@pytest.mark.parametrize("plain", [True, False], ids=["torchrun", "gradhooks-run"])
def test_two_agents_recover_from_one_crash_with_one_restart(plain, start, work):
    """Under plain torchrun, the agent whose rank did not crash counts no restart."""
    address, common = f"127.0.0.1:{free_port()}", ["--nnodes=2", "--max-restarts=1"]
    if plain:
        words = [*TORCHRUN[:3], "--rdzv-backend=c10d", f"--rdzv-endpoint={address}", "--local-addr=127.0.0.1"]
    else:
        words = [*GRADHOOKS, "run", "--launcher=torchrun", f"--address={address}"]
    script = [SCRIPTS / "crash_once.py", work]
    agents = [start(*words, *common, *script, env={"GLOO_SOCKET_IFNAME": "lo"}) for _ in range(2)]
    counts = sorted(re.findall(r"restart count (\d)", agent.finish().stdout) for agent in agents)
    assert counts == [["0", "0" if plain else "1"], ["0", "1"]]
    for rank in range(2):
        torch.testing.assert_close(
            torch.load(work / f"{rank}.pt"), train(make_net(), 0, 1), atol=1e-6, rtol=0
        )


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [*LAUNCHERS, None])
def test_one_script_ends_with_the_weights_of_one_process(launcher, start, work):
    words = [*GRADHOOKS, "run", "--launcher", launcher] if launcher else TORCHRUN
    start(*words, "--nproc-per-node=3", SCRIPTS / "same_weights.py", work).finish()
    for rank in range(3):
        weights = torch.load(work / f"{rank}.pt")[1]
        torch.testing.assert_close(weights, train(make_net(), 0, 1), atol=1e-6, rtol=0)


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.skipif(not can_isolate(), reason="needs the right to make namespaces")
def test_the_demo_learns_and_addresses_nothing_but_loopback(start, work):
    """On a host with no network. Its /etc/hosts lacks ::1, which would send torch to DNS."""
    host = Host("alone", work.parent, hosts="127.0.0.1 localhost\n")
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto,sendmmsg", "-o", "../calls"]
    try:
        job = start(*host.enter(work), *strace, *GRADHOOKS, "demo", "--steps=20", "--out=demo").finish()
        left = host.shell("cat /proc/[0-9]*/comm").split()
    finally:
        host.power_off()

    calls = (work.parent / "calls").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', calls))
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert "htons(53)" not in calls
    assert set(left) <= {"bash", "cat", "sh"}

    losses = [
        float(loss) for loss in re.findall(r"^\[rank 0\] step .* loss (\S+)$", job.stdout, re.MULTILINE)
    ]
    assert losses[0] > 5 and losses[-1] < 4
    report = json.loads(start(*GRADHOOKS, "report", "demo", "--json").finish().stdout)
    assert (report["ranks"], report["steps"]) == (2, 20)
    assert "report.html" in job.stdout
    assert (work / "demo" / "report.html").exists()


@pytest.mark.slow
def test_with_no_ray_the_demo_takes_torchrun(start):
    program = "import sys; sys.modules['ray'] = None; from gradhooks.cli import main; main()"
    job = start(sys.executable, "-c", program, "demo", "--steps=3").finish()
    assert "through torchrun" in job.stderr and "step 3/3" in job.stdout
