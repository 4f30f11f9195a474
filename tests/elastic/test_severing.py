"""A recovery ends Gloo's and the store's connections, and none of the script's."""

import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from gradhooks.comm.severing import Sockets, connected_to, made_by_gloo


def _connect_beside_the_script(rank, world):
    sockets, timeout = Sockets(), timedelta(seconds=12.6)
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with sockets.noting(made_by_gloo(timeout), connected_to(server.port)):
        group = dist.new_group(backend="gloo", timeout=timeout)
        store = dist.TCPStore("127.0.0.1", server.port, timeout=timedelta(seconds=1))
        listener = socket.create_server(("127.0.0.1", 0))
        logger = socket.create_connection(listener.getsockname(), timeout=12.6)
        dashboard, _ = listener.accept()
    dist.barrier()
    sockets.sever()

    with listener, logger, dashboard:
        logger.sendall(b"loss")
        assert dashboard.recv(4) == b"loss"
    with pytest.raises(RuntimeError, match="(?i)connection|broken pipe"):
        dist.all_reduce(torch.ones(1), group=group)
    with pytest.raises(dist.DistError):
        store.num_keys()
    dist.destroy_process_group(group)


def test_only_the_libraries_connections_are_severed(run):
    run(2, _connect_beside_the_script)
