"""`gradhooks.init()`'s errors, and the interface that hosts meet on."""

import socket

import pytest

import gradhooks
from gradhooks.comm import addresses


def test_half_of_torchruns_variables_is_an_error(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(gradhooks.GradhooksError, match="MASTER_ADDR.*torchrun"):
        gradhooks.init("gloo")


@pytest.mark.parametrize(
    ("env", "address", "expected"),
    [
        ({"GLOO_SOCKET_IFNAME": "eth1,eth10", "NCCL_SOCKET_IFNAME": "ib"}, "127.0.1.1", "eth1"),
        ({"NCCL_SOCKET_IFNAME": "bond,ib"}, "192.0.2.1", "ib0"),
        ({"NCCL_SOCKET_IFNAME": "=eth10"}, "192.0.2.1", "eth10"),
        ({"NCCL_SOCKET_IFNAME": "^docker"}, "192.0.2.1", None),
        ({}, "127.0.1.1", "default0"),
    ],
)
def test_the_interface_between_hosts(monkeypatch, env, address, expected):
    settings = {"GLOO_SOCKET_IFNAME": "", "NCCL_SOCKET_IFNAME": ""}
    for name, value in (settings | env).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(socket, "if_nameindex", lambda: list(enumerate(["lo", "eth1", "eth10", "ib0"])))
    monkeypatch.setattr(socket, "gethostbyname", lambda name: address)
    monkeypatch.setattr(addresses, "_default_route", lambda: "default0")
    assert addresses.choose_interface() == expected
