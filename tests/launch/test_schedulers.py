"""`gradhooks.init()` under the real srun, sbatch and mpirun, on two hosts in namespaces."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.launch.hosts import HOSTS, Host, can_isolate
from tests.launch.jobs import SCRIPTS, clean_environment, until
from tests.launch.scripts.same_weights import make_net, train

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not can_isolate(), reason="needs the right to make namespaces"),
]
SCRIPT = SCRIPTS / "same_weights.py"
ADDRESSES = {"node08": "10.78.0.1", "node09": "10.78.0.2"}
SLURM_CONF = """
ClusterName=test
SlurmctldHost=node08(10.78.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
CommunicationParameters=NoAddrCache
NodeName=node[08-09] NodeAddr=10.78.0.[1-2] CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture
def hosts(tmp_path):
    names = HOSTS + "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
    first, second = both = [Host(name, tmp_path, hosts=names) for name in ADDRESSES]
    veth = f"ip link add eth0 netns {first.pid} type veth peer eth0 netns {second.pid}"
    subprocess.run(veth.split(), check=True)
    for host, address in zip(both, ADDRESSES.values(), strict=True):
        host.shell(f"ip addr add {address}/24 dev eth0; ip link set eth0 up")
    yield both
    for host in both:
        host.power_off()


def run_on(host, folder, *words, **env):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = clean_environment() | {"PATH": path, "OMP_NUM_THREADS": "1"} | env
    command = [*host.enter(folder), *map(str, words)]
    return subprocess.run(
        command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=150
    )


def places_after(done, folder):
    """Each rank's, once its weights are seen to be those of one process on the whole batch."""
    assert done.returncode == 0, done.stdout + done.stderr
    places = []
    for path in sorted(folder.glob("*.pt")):
        place, weights = torch.load(path)
        torch.testing.assert_close(weights, train(make_net(), 0, 1), rtol=1e-5, atol=1e-6)
        places.append(place)
        path.unlink()
    return places


ON_TWO_HOSTS = [(3, "node08", "0", "2"), (3, "node08", "1", "2"), (3, "node09", "0", "1")]


@pytest.fixture
def slurm(hosts, tmp_path_factory):
    """Runs one of SLURM's commands on the first host. Its daemons end with the hosts."""
    if not shutil.which("slurmctld"):
        pytest.skip("needs slurm-wlm")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "key").write_bytes(os.urandom(64))
    (folder / "key").chmod(0o600)
    files = " ".join(f"--{name}-file={folder}/munge.{name}" for name in ("pid", "log", "seed"))
    start = f"export SLURM_CONF={folder}/slurm.conf; exec >>{folder}/log 2>&1;"
    hosts[0].shell(f"{start} munged --force --key-file={folder}/key --socket={folder}/munge.socket {files}")
    hosts[0].shell(f"{start} slurmctld -D &")
    for host in hosts:
        host.shell(f"{start} slurmd -D &")

    def command(work, *words):
        return run_on(hosts[0], work, *words, SLURM_CONF=str(folder / "slurm.conf"))

    until(lambda: command(folder, "sinfo", "--noheader", "--format=%t %D").stdout == "idle 2\n", 60)
    return command


def test_sbatch_and_srun(slurm, work):
    recipe = Path(__file__).parents[2] / "examples" / "train.sbatch"
    done = slurm(work, "sbatch", "--wait", "--nodes=2", "--ntasks=3", recipe, SCRIPT, work)
    output = (work / "slurm-1.out").read_text()
    assert done.returncode == 0, output
    assert places_after(done, work) == ON_TWO_HOSTS
    assert "3 ranks" in output and (work / "runs" / "1" / "report.html").exists()

    done = slurm(work, "sbatch", "--wait", "--ntasks=2", f"--wrap=python {SCRIPT} {work}")
    assert [world for world, *_ in places_after(done, work)] == [1]


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_mpirun(hosts, work):
    mpirun = [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
        "-x",
        "OMP_NUM_THREADS",
    ]
    done = run_on(hosts[0], work, *mpirun, "-n", 2, sys.executable, SCRIPT, work)
    assert places_after(done, work) == [(2, "node08", "0", "2"), (2, "node08", "1", "2")]

    # In place of ssh, a daemon that the second host runs when it is given the command.
    os.mkfifo(work / "door")
    (agent := work / "agent").write_text(f'#!/bin/sh\nshift\necho "$@" >{work}/door\n')
    agent.chmod(0o700)
    hosts[1].shell(f"unset GLOO_SOCKET_IFNAME; exec >/dev/null 2>&1; (while :; do sh {work}/door; done) &")
    mpirun += ["--mca", "plm_rsh_agent", agent]
    done = run_on(hosts[0], work, *mpirun, "-H", "node08:2,node09:1", "-n", 3, sys.executable, SCRIPT, work)
    assert places_after(done, work) == ON_TWO_HOSTS
