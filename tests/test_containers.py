"""The files in docker/, against what KubeRay's operator and NCCL expect of them. No container runs."""

import re
import shlex
from pathlib import Path

import pytest
import typer.main
import yaml

from gradhooks.cli import app
from gradhooks.launch.shipping import MAX_BYTES

DOCKER = Path(__file__).parents[1] / "docker"
JOB = yaml.safe_load((DOCKER / "rayjob.yaml").read_text())["spec"]
CLUSTER = JOB["rayClusterSpec"]
HEAD, (WORKERS,) = CLUSTER["headGroupSpec"], CLUSTER["workerGroupSpecs"]
TEMPLATES = [JOB["submitterPodTemplate"], HEAD["template"], WORKERS["template"]]


def container(template):
    (only,) = template["spec"]["containers"]
    return only


def size(quantity):
    return int(quantity.removesuffix("Gi")) << 30


def instructions(image, kind):
    text = (DOCKER / f"Dockerfile.{image}").read_text().replace("\\\n", "")
    return re.findall(rf"^{kind} (.*)", text, re.MULTILINE)


def variables(image, kind):
    return dict(pair.split("=", 1) for line in instructions(image, kind) for pair in line.split())


def test_the_operator_owns_the_token():
    """It leaves a pod's own RAY_AUTH_TOKEN in place, and would then be refused with the one that it made."""
    assert CLUSTER["authOptions"] == {"mode": "token"}
    names = [variable["name"] for pod in TEMPLATES for variable in container(pod).get("env", [])]
    assert not [name for name in names if name.startswith("RAY_AUTH")]


def test_the_jobs_command_is_valid_and_its_ranks_fit_on_the_workers_alone():
    program, name, *arguments = shlex.split(JOB["entrypoint"])
    options = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    assert (program, name, options["address"]) == ("gradhooks", "demo", "auto")
    head, worker = (container(group["template"])["resources"]["limits"] for group in (HEAD, WORKERS))
    assert HEAD["rayStartParams"]["num-cpus"] == "0" and "nvidia.com/gpu" not in head
    assert WORKERS["minReplicas"] >= 2 and 1 <= worker["nvidia.com/gpu"] < int(worker["cpu"])


@pytest.mark.parametrize("group", [HEAD, WORKERS], ids=["head", "workers"])
def test_shared_memory_holds_the_object_store_and_fits_in_the_pod(group):
    ray = container(group["template"])
    (name,) = (mount["name"] for mount in ray["volumeMounts"] if mount["mountPath"] == "/dev/shm")
    (volume,) = (each["emptyDir"] for each in group["template"]["spec"]["volumes"] if each["name"] == name)
    store = int(group["rayStartParams"]["object-store-memory"])
    assert volume["medium"] == "Memory"
    assert MAX_BYTES < store < size(volume["sizeLimit"]) <= size(ray["resources"]["limits"]["memory"]) / 2


@pytest.mark.parametrize("image", ["cpu", "cuda"])
def test_the_job_names_the_images_ray_and_user(image):
    assert variables(image, "ARG")["RAY_VERSION"] == CLUSTER["rayVersion"]
    assert len({container(pod)["image"] for pod in TEMPLATES}) == 1
    users = {"{runAsUser}:{runAsGroup}".format(**pod["spec"]["securityContext"]) for pod in TEMPLATES}
    assert users == set(instructions(image, "USER"))


def test_the_cuda_image_finds_infiniband_and_a_mounted_driver():
    (apt,) = (line for line in instructions("cuda", "RUN") if "apt-get install" in line)
    assert {"libibverbs1", "ibverbs-providers"} <= set(apt.split())
    env = variables("cuda", "ENV")
    assert "/usr/local/nvidia/lib64" in env["LD_LIBRARY_PATH"].split(":")
    assert "/usr/local/nvidia/bin" in env["PATH"].split(":")
