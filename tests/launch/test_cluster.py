"""`gradhooks run --address` on a cluster from `ray start`, whose nodes have their own addresses and files."""

import json
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from gradhooks.selftest.checks import CHECKS
from tests.launch.hosts import Cluster, can_isolate
from tests.launch.jobs import GRADHOOKS, SCRIPTS, until
from tests.launch.test_run import described
from tests.launch.test_training import assert_undisturbed, attempts_recorded

pytestmark = [
    pytest.mark.slow,
    pytest.mark.ray,
    pytest.mark.xdist_group("cluster"),  # one worker starts the cluster, and runs these in order
    pytest.mark.skipif(not can_isolate(), reason="needs the right to make namespaces"),
]
HAS_JOB_SERVER = all(map(find_spec, ["aiohttp_cors", "opencensus", "grpc"]))


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster()
    try:
        cluster.start_head(f"--include-dashboard={HAS_JOB_SERVER}")
        cluster.wait_until_up(cluster.add_worker(gpus=2), cluster.add_worker(gpus=2))
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def project(cluster):
    """A folder that only the head sees, with the scripts in src/."""
    folder = Path(tempfile.mkdtemp(dir=cluster.private))
    (folder / "src").mkdir()
    for name in ("describe.py", "misbehave.py", "resumable.py"):
        (folder / "src" / name).write_text((SCRIPTS / name).read_text())
    return folder


@pytest.fixture
def submit(cluster, project, start):
    def submit(*words, env=cluster.token, address=cluster.address):
        return start(*cluster.head.enter(project), *GRADHOOKS, "run", "--address", address, *words, env=env)

    return submit


def test_nodes_get_the_folder_the_config_chosen_variables_and_their_gpus(cluster, project, submit):
    (project / "src" / "words.txt").write_text("data")
    (project / "src" / ".git").mkdir()
    (project / "src" / ".git" / "HEAD").write_text("left behind")
    (project / "plan.json").write_text(plan := '{"format": 1, "strategy": "pinned", "buckets": []}')
    env = cluster.token | {"MY_A": "1", "MY_B": "2", "SECRET": "3"}
    flags = [
        "--nproc-per-node=2,1",
        "--env=MY_*",
        "--env=MODE=a=b",
        "--set=strategy.plan=plan.json",
        "--out=run",
    ]

    job = submit(*flags, "src/describe.py", "--save", env=env).finish()

    ranks = described(job.stdout)
    assert ranks[0]["host"] == ranks[1]["host"] != ranks[2]["host"]
    gpus = [rank["env"]["CUDA_VISIBLE_DEVICES"] for rank in ranks]
    assert gpus[:2] == ["0,1", "0,1"] and gpus[2] in ("0", "1")
    assert [rank["env"].get("OMP_NUM_THREADS") for rank in ranks] == ["1", "1", "1"]
    for number, rank in enumerate(ranks):
        assert rank["env"]["MASTER_ADDR"] == f"10.77.0.{ranks[0]['host'].removeprefix('worker')}"
        assert [rank["env"].get(name) for name in ("MY_A", "MY_B", "MODE", "SECRET")] == [
            "1",
            "2",
            "a=b",
            None,
        ]
        assert "src/words.txt" in rank["files"] and "src/.git" not in rank["files"]
        assert rank["plan"] == plan
        assert json.loads((project / "run" / f"rank-{number}.jsonl").read_text())["host"] == rank["host"]
        assert f"{rank['cwd']} on {rank['host']}" in job.stderr
        assert cluster.workers[rank["host"]].shell(f"cat {rank['cwd']}/model.txt") == "weights"


def test_nodes_that_share_the_files_run_in_place(cluster, start):
    words = ["run", "--nnodes=2", "--device=cpu", SCRIPTS / "describe.py"]
    env = cluster.token | {"RAY_ADDRESS": cluster.address}
    ranks = described(start(*cluster.head.enter(cluster.shared), *GRADHOOKS, *words, env=env).finish().stdout)
    assert [(rank["cwd"], rank["env"]["CUDA_VISIBLE_DEVICES"]) for rank in ranks] == [
        (str(cluster.shared), "")
    ] * 2


def test_the_clusters_nodes_decide_the_device_and_the_ranks(submit):
    job = submit("--nnodes=2", "--nproc-per-node=gpu", "src/describe.py").finish()
    assert (
        "starting 4 ranks on 2 nodes of the Ray cluster at 10.77.0.1:6379, on CUDA;"
        in job.stderr.split("\n")[0]
    )
    assert len(described(job.stdout)) == 4
    job = submit("--nproc-per-node=auto", "--cpus-per-rank=2", "--device=cpu", "src/describe.py").finish()
    assert [rank["env"]["OMP_NUM_THREADS"] for rank in described(job.stdout)] == ["2"]


def test_a_function_runs_on_nodes_that_share_no_files(cluster, project, start):
    call = f"launch.run(lambda: os.uname().nodename, nnodes=2, address='{cluster.address}')"
    code = f"import os; from gradhooks import launch; print(sorted({call}))"
    job = start(*cluster.head.enter(project), sys.executable, "-c", code, env=cluster.token)
    assert job.finish().stdout == "['worker2', 'worker3']\n"


def test_what_cannot_start_says_why(cluster, project, submit):
    too_large = submit("--nnodes=3", "--nproc-per-node=2", "--wait=1", "src/describe.py")
    no_token = submit("src/describe.py", env={"HOME": project})
    wrong_token = submit("src/describe.py", env=cluster.token | {"RAY_AUTH_TOKEN": "0" * 32})
    no_cluster = submit("src/describe.py", address="10.77.0.1:6380")
    assert (
        "no room after 1 s (see --wait): the job needs 3 nodes with 2 CPUs and 2 GPUs"
        in too_large.finish(2).stderr
    )
    assert "2 nodes with 2 CPUs and 2 GPUs" in too_large.stderr
    assert "wants its token" in no_token.finish(2).stderr
    assert "wants its token" in wrong_token.finish(2).stderr
    assert "no Ray cluster answers at 10.77.0.1:6380" in no_cluster.finish(2).stderr
    assert list(project.glob("runs/*")) == []


def test_selftest_on_two_nodes_that_share_no_files(cluster, project, start):
    words = [*GRADHOOKS, "selftest", "--nnodes=2", "--device=cpu", "--address", cluster.address]
    output = (
        start(*cluster.head.enter(project), *words, env=cluster.token | {"TMPDIR": cluster.private})
        .finish()
        .stdout
    )
    assert " on worker2: gradhooks" in output and " on worker3: gradhooks" in output
    assert f"{len(CHECKS)} passed, 0 failed, 1 skipped" in output


def test_killing_the_command_ends_the_ranks_on_every_node(cluster, submit):
    def running():
        listing = "cat /proc/[0-9]*/comm 2>/dev/null || true"
        return sum(host.shell(listing).split().count("sleep") for host in cluster.workers.values() if host.on)

    job = submit("--nnodes=2", "src/misbehave.py", "hang").wait_for("ready", 2)
    assert running() == 2
    next(process for process in job.processes() if process.ppid() == job.process.pid).kill()
    until(lambda: running() == 0, timeout=60)


@pytest.mark.skipif(not HAS_JOB_SERVER, reason='needs "ray[default]"')
def test_inside_ray_job_submit(cluster, project, start):
    ray = [sys.executable, "-m", "ray.scripts.scripts", "job", "submit", "--address=http://127.0.0.1:8265"]
    words = [*GRADHOOKS, "run", "--nnodes=2", f"--out={project}/run", "src/describe.py"]
    job = start(
        *cluster.head.enter(project), *ray, "--working-dir=.", "--", *words, env=cluster.environment()
    )
    assert "of the Ray cluster at" in job.finish().stdout
    assert len({json.loads(path.read_text())["host"] for path in project.glob("run/rank-*.jsonl")}) == 2


def test_a_killed_rank_and_a_replaced_node_change_no_weight(cluster, project, submit):
    folder = Path(tempfile.mkdtemp(dir=cluster.shared))
    flags = ["--nnodes=2", "--device=cpu", "--max-restarts=2", "--wait=120", "--out=run"]
    job = submit(*flags, "src/resumable.py", folder, "kill", "wait").wait_for("] wait on ")
    lost = job.stdout.partition("] wait on ")[2].split()[0]
    cluster.workers[lost].power_off()
    replacement = cluster.add_worker(gpus=2)

    job.finish()
    assert_undisturbed(folder)
    assert f"rank 1 on {lost} (10.77.0.{lost[-1]}) was killed by SIGKILL" in job.stderr
    assert f"{lost} (10.77.0.{lost[-1]}) was lost, with rank 1" in job.stderr
    assert "[rank 1] attempt 1 starts at step 6" in job.stdout
    assert f"[rank 1] attempt 2 starts at step 12 on {replacement}" in job.stdout
    assert attempts_recorded(project / "run", rank=0) == {0, 1, 2}


def test_a_drain_notice_reaches_the_ranks_and_the_job_waits_for_another_node(cluster, submit, start):
    job = submit("--nproc-per-node=1", "--max-restarts=1", "src/misbehave.py", "save", 1).wait_for("ready")
    drained = job.stdout.split()[-1]
    for name, host in cluster.workers.items():
        if name != drained:
            host.power_off()
    start(*cluster.drain(drained), env=cluster.environment()).finish()
    until(lambda: "waiting for room" in job.stderr or job.process.poll() is not None)
    assert "[rank 0] saved" in job.stdout and f"Ray is draining {drained}" in job.stderr
    assert " of 600 s so far" in job.stderr
    replacement = cluster.add_worker(gpus=2)
    assert f"ready in attempt 1 on {replacement}" in job.finish().stdout


AUTOSCALER = """
import sys
from ray._raylet import GcsClient
from ray.core.generated.autoscaler_pb2 import ClusterConfig
config = ClusterConfig()
config.node_group_configs.add(name="head", max_count=1, resources={"CPU": 0})
config.node_group_configs.add(name="gpu", max_count=4, resources={"CPU": 2, "GPU": 2})
GcsClient(address=sys.argv[1]).report_cluster_config(config.SerializeToString())
"""


def test_auto_waits_for_the_gpu_nodes_that_an_autoscaler_can_start(cluster, submit, start):
    """The node types are reported to Ray as its autoscaler does it, and the test starts the node."""
    for host in cluster.workers.values():
        host.power_off()
    until(
        lambda: "no GPU found; --device cuda waits" in submit("--wait=1", "src/describe.py").finish(2).stderr
    )
    start(
        *cluster.head.enter(), sys.executable, "-c", AUTOSCALER, cluster.address, env=cluster.environment()
    ).finish()
    job = submit("--nproc-per-node=gpu", "src/describe.py")
    until(lambda: "of 600 s so far" in job.stderr or job.process.poll() is not None)
    cluster.add_worker(gpus=2)
    assert [rank["env"]["CUDA_VISIBLE_DEVICES"] for rank in described(job.finish().stdout)] == ["0,1"] * 2
