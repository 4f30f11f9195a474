"""Our own TCP connections: their collectives, who may connect, and when Gloo takes over."""

import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import pytest
import torch

from gradhooks.comm.addresses import own_address
from gradhooks.comm.cpu.arena import Arena
from gradhooks.comm.cpu.tcp import bootstrap, congestion
from gradhooks.comm.cpu.tcp.transport import Tcp
from gradhooks.comm.handshake import Handshake
from gradhooks.comm.sockets import Mesh
from gradhooks.comm.transport import ConnectionLost
from tests.core.oracle import seeded
from tests.core.test_faults import _signal_in_backward
from tests.core.test_shared_memory import _train
from tests.ranks import Ranks

APART = {"GRADHOOKS_HOST_ID": "host-{rank}"}
NO_MEMFD = not hasattr(os, "memfd_create")  # as in conda's Python


def connect(world, before_answering=lambda addresses: None):
    """Transports over real sockets, one for each thread that stands for a rank."""
    with ExitStack() as stack:
        handshakes = [stack.enter_context(Handshake(rank, {*range(world)} - {rank})) for rank in range(world)]
        addresses = [handshake.listen(socket.AF_INET, "127.0.0.1") for handshake in handshakes]
        before_answering(addresses)
        for rank, handshake in enumerate(handshakes):
            for peer in range(rank):
                handshake.call(peer, addresses[peer], 5)
        assert all(handshake.answer(5) for handshake in handshakes)
        meshes = [Mesh(handshake.take_connections(), threading.Event()) for handshake in handshakes]
        return [Tcp(rank, mesh, Arena(shared=NO_MEMFD)) for rank, mesh in enumerate(meshes)]


def on_each(transports, action):
    with ThreadPoolExecutor(len(transports)) as pool:
        return list(pool.map(action, transports))


def values(rank, numel, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order and dtype."""
    return torch.randint(-20, 20, (numel,), generator=seeded(rank, numel)).to(dtype)


@pytest.mark.parametrize("world", [2, 3, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_all_reduce_at_each_size_and_in_each_memory(world, dtype):
    transports = connect(world)
    for numel in (0, 1, 7, 40_001, 1_700_003):

        def reduce(transport, numel=numel):
            # Odd ranks send from ordinary memory, and even ones from their arena.
            tensor = values(transport.rank, numel, dtype)
            if transport.rank % 2 == 0:
                tensor = transport.empty(numel, dtype, tensor.device).copy_(tensor)
            transport.all_reduce(tensor)
            return tensor

        expected = sum(values(rank, numel, dtype) for rank in range(world))
        assert all(torch.equal(result, expected) for result in on_each(transports, reduce))


def test_two_ranks_get_the_same_bits_while_the_link_is_measured():
    def reduce(transport):
        results = []
        for transport.measuring in (False, True):
            results.append(torch.randn(100_001, generator=seeded(transport.rank)))
            transport.all_reduce(results[-1])
        return results

    expected = sum(torch.randn(100_001, generator=seeded(rank)) for rank in range(2))
    assert all(torch.equal(each, expected) for results in on_each(connect(2), reduce) for each in results)


def test_ranks_with_smaller_inboxes_get_the_same_bits():
    def reduce(transport):
        tensor = torch.randn(900_001, generator=seeded(transport.rank))
        transport.all_reduce(tensor)
        return tensor

    transports = connect(3)
    expected = on_each(transports, reduce)[0]
    for transport, nbytes in zip(transports, (0, 500_000, 1 << 30), strict=True):
        transport.limit_inboxes(nbytes)
    assert all(torch.equal(result, expected) for result in on_each(transports, reduce))
    assert [t._inboxes[torch.float32][0][0].nbytes >> 10 for t in transports] == [64, 192, 1024]


def test_rounded_sums_have_the_same_bits_on_every_rank_and_run():
    def reduce(transport):
        tensors = [torch.randn(n, generator=seeded(transport.rank)) for n in (100, 300_000)]
        time.sleep(ord(os.urandom(1)) / 1e4)
        for tensor in tensors:
            transport.all_reduce(tensor)
        return torch.cat(tensors)

    results = [result for _ in range(3) for result in on_each(connect(4), reduce)]
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("numel", [0, 3, 1_500_000])
def test_gather_all_to_all_and_broadcast(numel):
    def exchange(transport):
        mine, gathered, swapped = (
            values(transport.rank, 3 * numel),
            torch.empty(9 * numel),
            torch.empty(3 * numel),
        )
        transport.all_gather(gathered, mine)
        transport.all_to_all(swapped, mine)
        transport.broadcast(mine, 1)
        return gathered, swapped, mine

    everyone = torch.stack([values(rank, 3 * numel).view(3, numel) for rank in range(3)])
    for rank, (gathered, swapped, copied) in enumerate(on_each(connect(3), exchange)):
        assert torch.equal(gathered, everyone.flatten()) and torch.equal(copied, everyone[1].flatten())
        assert torch.equal(swapped, everyone[:, rank].flatten())


def test_a_rank_may_overwrite_its_result_while_a_peer_is_slow_to_read():
    fast, slow = connect(2)
    add = slow._add_incoming

    def dawdle(*arguments):
        add(*arguments)
        wait = slow._mesh.wait

        def send_then_sleep():
            slow._mesh.wait = wait
            while slow._peers[0].outgoing:
                slow._peers[0].write()
            time.sleep(0.3)
            wait()

        slow._mesh.wait = send_then_sleep

    def reduce(transport):
        tensor = transport.empty(524_288, torch.float32, torch.device("cpu")).fill_(1)
        transport.all_reduce(tensor)
        result = tensor.clone()
        tensor.zero_()
        return result

    slow._add_incoming = dawdle
    assert all(result.eq(2).all() for result in on_each([fast, slow], reduce))


def test_a_closed_or_stopped_mesh_raises():
    first, second = connect(2)
    first._mesh._stopped.set()
    with pytest.raises(ConnectionLost, match="shutting down"):
        first.all_reduce(torch.ones(1))
    del first
    with pytest.raises(ConnectionLost):
        second.all_reduce(torch.ones(1 << 20))


def test_callers_without_the_token_are_turned_away_and_the_port_closes():
    strangers, ports = [], []

    def intrude(addresses):
        ports.append(addresses[0].port)
        for greeting in (b"", b"GET / HTTP/1.0\r\n\r\n", bytes(19) + b"\1"):
            strangers.append(socket.create_connection(("127.0.0.1", ports[0]), 5))
            strangers[-1].sendall(greeting)

    tensors, transports = [torch.ones(3), torch.ones(3)], connect(2, intrude)
    on_each(transports, lambda transport: transport.all_reduce(tensors[transport.rank]))
    assert tensors[0].tolist() == tensors[1].tolist() == [2, 2, 2]
    for stranger in strangers:
        with stranger:
            try:
                assert stranger.recv(100) == b""
            except ConnectionResetError:
                continue
    socket.create_server(("127.0.0.1", ports[0])).close()  # it would be refused if ours still listened


@pytest.mark.parametrize(
    ("before", "near", "after"),
    [(b"bbr", True, {b"cubic", b"reno"}), (b"bbr", False, {b"bbr"}), (b"reno", True, {b"reno"})],
)
def test_only_bbr_is_replaced_and_only_to_a_near_peer(before, near, after, monkeypatch):
    monkeypatch.setattr(congestion, "_NEAR_MICROSECONDS", 1_000_000 if near else 0)
    transports, option = connect(2), (socket.IPPROTO_TCP, socket.TCP_CONGESTION)
    connection = transports[1]._peers[0].socket
    try:
        connection.setsockopt(*option, before)
    except OSError:
        pytest.skip(f"this kernel does not offer {before.decode()}")
    congestion.stop_pacing(connection)
    assert connection.getsockopt(*option, 16).rstrip(b"\0") in after
    sums = [values(rank, 40_001) for rank in range(2)]
    on_each(transports, lambda transport: transport.all_reduce(sums[transport.rank]))
    assert all(torch.equal(each, values(0, 40_001) + values(1, 40_001)) for each in sums)


def test_an_interface_gives_its_address():
    assert own_address("lo") == (socket.AF_INET, "127.0.0.1")
    with pytest.raises(OSError, match="nosuch0"):
        own_address("nosuch0")


def _hindered(rank, world, hindrance):
    if hindrance == "many ranks":
        bootstrap.MOST_RANKS = world - 1
    elif hindrance == "two interfaces" and rank == 1:
        listen = bootstrap.TcpBootstrap._listen

        def with_two(*arguments):
            with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo,lo"):
                return listen(*arguments)

        bootstrap.TcpBootstrap._listen = with_two
    elif hindrance == "refused" and rank == 2:
        mock.patch.object(bootstrap, "_call", side_effect=ConnectionRefusedError("no way")).start()
    return _train(rank, world)


@pytest.mark.parametrize("hindrance", ["many ranks", "two interfaces", "refused"])
def test_gloo_takes_over_on_every_rank(hindrance):
    with Ranks(3, APART) as ranks:
        outcomes = ranks.outcomes(_hindered, hindrance)
    assert [outcome.value or outcome.traceback for outcome in outcomes] == ["gloo"] * 3
    warnings = outcomes[0].output.count("rank 2 could not connect to its peers: no way")
    assert warnings == (hindrance == "refused")


def test_a_killed_host_is_named():
    with Ranks(3, APART, once=True) as ranks:
        outcomes = ranks.outcomes(_signal_in_backward, "cpu", 1, signal.SIGKILL, {}, timeout=40)
    for outcome in outcomes[::2]:
        assert "RankLostError" in outcome.error and "rank 1" in outcome.error
