"""`gradhooks.init()`'s errors, and the interface that hosts meet on."""

import os
import socket
from types import SimpleNamespace

import psutil
import pytest
import torch

import gradhooks
from gradhooks.comm import addresses, launchers, startup


def test_half_of_torchruns_variables_is_an_error(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(gradhooks.GradhooksError, match="MASTER_ADDR.*torchrun"):
        gradhooks.init("gloo")


@pytest.mark.parametrize(
    ("env", "address", "expected"),
    [
        ({"GLOO_SOCKET_IFNAME": "eth1,eth10", "NCCL_SOCKET_IFNAME": "ib"}, "127.0.1.1", "eth1"),
        ({"NCCL_SOCKET_IFNAME": "bond,ib"}, "192.0.2.1", "ib2"),
        ({"NCCL_SOCKET_IFNAME": "=eth10"}, "192.0.2.1", "eth10"),
        ({"NCCL_SOCKET_IFNAME": "^docker"}, "192.0.2.1", None),
        ({"NCCL_SOCKET_IFNAME": "^eth"}, "192.0.2.1", "ib2"),
        ({"NCCL_SOCKET_IFNAME": "^=eth1"}, "192.0.2.1", "eth10"),
        ({"NCCL_SOCKET_IFNAME": "ib0"}, "127.0.1.1", "default0"),
        ({}, "127.0.1.1", "default0"),
    ],
)
def test_the_interface_between_hosts(monkeypatch, env, address, expected):
    settings = {"GLOO_SOCKET_IFNAME": "", "NCCL_SOCKET_IFNAME": ""}
    for name, value in (settings | env).items():
        monkeypatch.setenv(name, value)
    # ib0 is down, and ib1 has only the address that the kernel gives to every interface.
    own = {"lo": "127.0.0.1", "eth1": "192.0.2.1", "eth10": "192.0.2.2", "ib0": "192.0.2.3", "ib1": "fe80::1"}
    own["ib2"] = "192.0.2.4"
    found = {
        name: [SimpleNamespace(family=socket.AF_INET6 if ":" in each else socket.AF_INET, address=each)]
        for name, each in own.items()
    }
    monkeypatch.setattr(socket, "if_nameindex", lambda: list(enumerate(own)))
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {n: SimpleNamespace(isup=n != "ib0") for n in own})
    monkeypatch.setattr(socket, "gethostbyname", lambda name: address)
    monkeypatch.setattr(addresses, "_default_route", lambda: "default0")
    assert addresses.choose_interface() == expected


SRUN = {
    "SLURM_JOB_ID": "812",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "6",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "3",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
    "SLURM_STEP_NODELIST": "rack[1-2]-gpu[07-08,12],cpu1",
}
MPIRUN = {
    "OMPI_COMM_WORLD_RANK": "0",
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_LOCAL_RANK": "0",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
    "PMIX_RANK": "0",
}


def variables_from(monkeypatch, environ):
    monkeypatch.setattr(os, "environ", environ := {"GLOO_SOCKET_IFNAME": "lo", **environ})
    launchers.set_torchruns_variables()
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"
    return " ".join(environ.get(name, "-") for name in names)


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        (SRUN, "6 7 0 1 rack1-gpu07"),
        (SRUN | {"PMI_RANK": "6", "WORLD_SIZE": "7", "RANK": "", "MASTER_ADDR": "head"}, "6 7 0 1 head"),
        (SRUN | {"RANK": "49", "WORLD_SIZE": "56"}, "49 56 - - -"),
        (SRUN | {"RANK": "2", "WORLD_SIZE": "7", "TORCHELASTIC_RUN_ID": "a"}, "2 7 - - -"),
        (SRUN | {"WORLD_SIZE": "1"}, "- 1 - - -"),
        (SRUN | MPIRUN | {"OMPI_COMM_WORLD_RANK": "1", "SLURM_JOB_NODELIST": "n[3-4]"}, "1 4 0 2 n3"),
        (MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, "0 4 0 4 127.0.0.1"),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, "- - - - -"),
        ({"PMI_RANK": "0", "PMI_SIZE": "1"}, "- - - - -"),
        ({"RANK": "0", "LOCAL_RANK": "0"}, "0 - 0 - -"),
    ],
)
def test_a_launchers_variables_become_torchruns(monkeypatch, environ, expected):
    assert variables_from(monkeypatch, environ) == expected


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        (SRUN | {"RANK": "0", "WORLD_SIZE": "7"}, "RANK is 0, but srun started this process as rank 6"),
        (SRUN | {"WORLD_SIZE": "8"}, "WORLD_SIZE is 8"),
        (SRUN | {"SLURM_PTY_PORT": "1"}, "srun --pty"),
        (SRUN | {"SLURM_PROCID": ""}, "SLURM_PROCID is ''"),
        (SRUN | {"MPI_LOCALRANKID": "0"}, "MPICH's or Intel's"),
        (MPIRUN, "which host rank 0 is on"),
        (MPIRUN | {"OMPI_MCA_orte_hnp_uri": "1.0;tcp://192.0.2.1:5"}, "which host rank 0 is on"),
        ({"PMI_RANK": "0", "PMI_SIZE": "2"}, "PMI_RANK is set"),
        ({"RANK": "3"}, "RANK is set"),
    ],
)
def test_a_launcher_that_is_not_understood_is_an_error(monkeypatch, environ, message):
    with pytest.raises(gradhooks.GradhooksError, match=message):
        variables_from(monkeypatch, environ)


@pytest.mark.parametrize(
    ("environ", "raises"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, True),
        ({"CUDA_VISIBLE_DEVICES": "GPU-8f6d"}, True),
        ({"SLURM_GPUS_ON_NODE": "8"}, True),
        ({"SLURM_GPUS_ON_NODE": "8", "CUDA_VISIBLE_DEVICES": ""}, False),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, False),
        ({"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, False),
    ],
)
def test_gpus_that_torch_cannot_use_never_give_a_silent_cpu_run(monkeypatch, environ, raises):
    monkeypatch.setattr(os, "environ", environ)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    if raises:
        with pytest.raises(gradhooks.GradhooksError, match=r"was given GPUs .* cannot use them"):
            gradhooks.init()
    else:
        assert startup._default_backend() == "gloo"


@pytest.mark.parametrize(
    ("more", "warns"),
    [
        ({"SLURM_GPUS_PER_TASK": "1"}, True),
        ({"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu=1"}, True),
        ({"SLURM_TRES_PER_TASK": "cpu=8"}, False),
        ({"SLURM_GPUS_PER_TASK": "1", "SLURM_STEP_TASKS_PER_NODE": "1(x7)"}, False),
    ],
)
def test_srun_that_hides_the_neighbours_gpus_gets_a_warning(monkeypatch, caplog, more, warns):
    variables_from(monkeypatch, SRUN | {"SLURM_NODEID": "0", "MASTER_ADDR": "192.0.2.1"} | more)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    assert startup._claim_gpu() == torch.device("cuda", 0)
    assert ("--gpus-per-node" in caplog.text) == warns
