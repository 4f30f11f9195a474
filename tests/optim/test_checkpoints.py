"""A sharded optimizer's checkpoints are those of an unsharded one."""

import copy
import io
import os
import pickle
import signal
import socket
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

import gradhooks
from tests.optim.support import (
    OVERLAP,
    SHARD,
    Pair,
    adamw,
    assert_same,
    assert_same_state,
    batch,
    counting_fetches,
    make_net,
)
from tests.ranks import Ranks


def rank_0_alone(rank, world, device, meanwhile):
    pair = Pair(rank, world, device, adamw, OVERLAP)
    for _ in range(3):
        pair.train(1)
        if rank == 0:
            time.sleep(0.2)
            saved, expected = pair.optimizer.state_dict(), copy.deepcopy(pair.plain_optimizer.state_dict())
            assert all(value.is_cpu for state in saved["state"].values() for value in state.values())
        if meanwhile == "barrier":
            dist.barrier()
        elif meanwhile == "load":  # the peers roll back before rank 0 has saved
            for optimizer in (pair.optimizer, pair.plain_optimizer):
                optimizer.load_state_dict(adamw(pair.plain).state_dict())
    pair.train(1).check()
    if rank == 0:
        assert_same_state(saved, expected)


@pytest.mark.parametrize("meanwhile", ["barrier", "backward", "load"])
def test_rank_0_alone_gets_the_whole_state(run_on, meanwhile):
    run_on(3, rank_0_alone, meanwhile)


def at_exit(rank, world, destroys):
    pair = Pair(rank, world, "cpu", adamw, OVERLAP).train(3)
    if destroys:
        dist.destroy_process_group()
    if rank == 0:
        time.sleep(1.5)
        pair.check_state()
        pair.check()


@pytest.mark.parametrize("destroys", [False, True])
def test_peers_that_have_ended_wait_for_rank_0_to_save(destroys):
    with Ranks(3, once=True) as ranks:
        ranks.run(at_exit, destroys)
        for process in ranks.processes:
            process.join(10)
        assert [process.exitcode for process in ranks.processes] == [0] * 3


def a_peer_fails(rank, world, how):
    pair = Pair(rank, world, "cpu", adamw, SHARD | {"watchdog": {"abort_after": 3}}).train(2)
    if rank == 1 and how == "never loads":
        dist.barrier()
    elif rank == 1:
        os.kill(os.getpid(), signal.SIGKILL if how == "killed" else signal.SIGSTOP)
    time.sleep(0.5)
    if how == "never loads":
        pair.optimizer.load_state_dict(pair.plain_optimizer.state_dict())
    pair.optimizer.state_dict()


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("killed", "RankLostError: rank 1 is gone"),
        ("frozen", "StallError: rank 1 has not given its share"),
        ("never loads", "MismatchError: rank 1 does not hold its share"),
    ],
)
def test_a_share_that_cannot_be_had_is_an_error_and_never_a_part(how, message):
    with Ranks(2, once=True) as ranks:
        assert ranks.outcomes(a_peer_fails, how, ignore=[1])[0].error.startswith(message)


def makes_state_alone(rank, world):
    pair = Pair(rank, world, "cpu", adamw)
    if rank == 0:
        with pytest.raises(gradhooks.MismatchError, match="rank 1 does not hold its share"):
            torch.save(get_state_dict(pair.model, pair.optimizer), io.BytesIO())
    dist.barrier()
    with pytest.raises(gradhooks.MismatchError, match="state is newly loaded on rank 0, but not"):
        pair.train(1)


def test_state_that_one_rank_makes_before_the_first_step_is_no_checkpoint(run):
    run(2, makes_state_alone)


def loads_after_one_rank_did(rank, world):
    earlier = Pair(rank, world, "cpu", adamw).train(1)
    state = earlier.plain_optimizer.state_dict()
    if rank == 0:
        earlier.optimizer.load_state_dict(state)
    pair = Pair(rank, world, "cpu", adamw)
    pair.optimizer.load_state_dict(state)
    assert_same_state(pair.optimizer.state_dict(), state)
    dist.barrier()


def test_a_load_on_one_rank_does_not_disturb_the_next_model(run):
    run(2, loads_after_one_rank_did, timeout=20)


def leaves_early(rank, world):
    Pair(rank, world, "cpu", adamw).train(2)
    if rank == 0:
        dist.barrier()


def test_a_rank_that_is_waited_for_in_vain_does_not_linger():
    with Ranks(2, once=True) as ranks:
        assert ranks.outcomes(leaves_early, timeout=20)[0].error.startswith("RuntimeError")


def a_stranger_asks(rank, world):
    pair = Pair(rank, world, "cpu", adamw).train(1)
    server = pair.model._replica().comm.state_server
    [version], (host, port, token) = list(server.published)[-1:], server._peers[rank]
    with socket.create_connection((host, port)) as connection:
        connection.sendall(f'{"0" * len(token)}["{version}", {{}}, [0, 0, 0]]\n'.encode())
        assert connection.recv(1) == b""
    pair.check_state()


def test_a_request_without_the_token_gets_nothing(run):
    run(2, a_stranger_asks)


class Explosive:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def a_reply_is_a_pickle(rank, world, path):
    pair = Pair(rank, world, "cpu", adamw).train(1)
    server = pair.model._replica().comm.state_server
    if rank == 1:
        server._answer = lambda request: [pickle.dumps(("item", Explosive(path)))]
    dist.barrier()
    if rank == 0:
        with pytest.raises(gradhooks.RankLostError):
            pair.optimizer.state_dict()
    dist.barrier()


def test_no_reply_is_unpickled(tmp_path):
    with Ranks(2) as ranks:
        ranks.run(a_reply_is_a_pickle, str(tmp_path / "made"))
    assert not (tmp_path / "made").exists()


def rank_0_lingers(rank, world):
    Pair(rank, world, "cpu", adamw, SHARD | {"watchdog": {"abort_after": 2, "warn_after": 1}}).train(2)
    if rank == 0:
        dist.destroy_process_group()
        time.sleep(60)


def test_the_wait_at_exit_has_a_deadline():
    with Ranks(2, once=True) as ranks:
        ranks.outcomes(rank_0_lingers, ignore=[0])
        ranks.processes[1].join(30)
        assert ranks.processes[1].exitcode == 0 and ranks.processes[0].is_alive()
        assert "rank 1 has waited 2 s for rank 0 to end" in ranks._output(1)


def save(rank, world, device, folder, kind):
    pair = Pair(rank, world, device, kind).train(2, spare=True)
    with counting_fetches() as asked:
        weights, state = get_state_dict(pair.model, pair.optimizer)
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder / "dcp")
        dcp.save({"optimizer": pair.optimizer}, checkpoint_id=folder / "stateful")
    assert not asked
    future = dcp.async_save({"optimizer": state}, checkpoint_id=folder / "async") if device == "cpu" else None
    if future:
        future.result()
    if rank == 0:
        torch.save([pair.net.state_dict(), pair.optimizer.state_dict()], folder / "plain.pt")
    dist.barrier()


def resume(rank, world, device, folder, kind, config):
    def fresh():
        """With the plain side where the ranks that saved were."""
        pair = Pair(rank, 3, device, kind, config)
        for step in range(2):
            pair.plain.zero_grad()
            for each in range(3):
                (pair.plain(batch(step, each, device), spare=True) / 3).backward()
            pair.plain_optimizer.step()
        pair.world, pair.steps = world, 2
        return pair

    pair = fresh()
    weights, state = torch.load(folder / "plain.pt", weights_only=True)
    pair.net.load_state_dict(weights)
    pair.optimizer.load_state_dict(state)
    pair.check_state()
    pair.train(2).check()

    for name in ("dcp", "async") if device == "cpu" else ("dcp",):
        pair = fresh()
        with counting_fetches() as asked:
            state = {"optimizer": get_optimizer_state_dict(pair.model, pair.optimizer)}
            dcp.load(state, checkpoint_id=folder / name)
            set_state_dict(
                pair.model,
                pair.optimizer,
                model_state_dict=dict(weights),
                optim_state_dict=state["optimizer"],
            )
        assert not asked
        pair.train(2).check()
        pair.check_state()

    pair = fresh()
    pair.net.load_state_dict(weights)
    get_optimizer_state_dict(pair.model, pair.optimizer)  # which makes the state to load into
    dcp.load({"optimizer": pair.optimizer}, checkpoint_id=folder / "stateful")
    pair.train(2).check()


def adafactor(net):
    return torch.optim.Adafactor(net.parameters())


@pytest.mark.parametrize("kind", [adamw, adafactor])
def test_either_kind_of_checkpoint_loads_on_other_ranks_and_unsharded(run_on, tmp_path, kind):
    run_on(3, save, tmp_path, kind)
    run_on(2, resume, tmp_path, kind, SHARD)
    run_on(2, resume, tmp_path, kind, {})
    net = make_net("cpu")
    optimizer = kind(net)
    state = {"optimizer": get_optimizer_state_dict(net, optimizer)}
    dcp.load(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
    set_optimizer_state_dict(net, optimizer, state["optimizer"])
    assert_same(optimizer.state_dict()["state"], torch.load(tmp_path / "plain.pt")[1]["state"])


def used_as_if_whole(rank, world):
    # torch's own broadcast of a state scrambles a channels-last tensor.
    pair = Pair(rank, world, "cpu", lambda net: adamw(net.to(memory_format=torch.contiguous_format)))
    pair.train(2, spare=True)
    expected = get_optimizer_state_dict(pair.plain, pair.plain_optimizer)["state"]
    if rank == 0:
        torch.save(get_optimizer_state_dict(pair.model, pair.optimizer), file := io.BytesIO())
        assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=True)["state"], expected)
        assert_same(copy.deepcopy(get_optimizer_state_dict(pair.model, pair.optimizer))["state"], expected)
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    full = get_optimizer_state_dict(pair.model, pair.optimizer, options=options)
    if rank == 0:
        assert_same(full["state"], expected)
    pair.optimizer = adamw(pair.net)
    pair.optimizer.zero_grad()
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_optimizer_state_dict(pair.model, pair.optimizer, full, options=options)
    kept = get_optimizer_state_dict(pair.model, pair.optimizer)
    pair.train(2).check()
    with pytest.raises(gradhooks.GradhooksError, match="has gone on since"):
        torch.save(kept, io.BytesIO())


def test_torchs_state_dict_helpers_never_give_a_part(run):
    run(3, used_as_if_whole)


def hooks_and_early_state(rank, world):
    def adagrad(net):
        return torch.optim.Adagrad(net.parameters(), initial_accumulator_value=0.5)

    pair = Pair(rank, world, "cpu", adagrad)
    if rank == 0:
        pair.check_state()
    seen = []
    pair.optimizer.register_state_dict_post_hook(lambda _, saved: seen.append(copy.deepcopy(saved)))
    pair.optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(copy.deepcopy(saved)))
    pair.train(2).optimizer.load_state_dict(pair.optimizer.state_dict())
    assert len(seen) == 2
    for saved in seen:
        assert_same_state(saved, pair.plain_optimizer.state_dict())
    pair.train(1).check()


def test_hooks_see_the_whole_state_and_state_from_before_the_first_step_is_kept(run):
    run(2, hooks_and_early_state)


def after_sends(rank, world):
    """Sends count among a group's collectives on the ranks that make them, and only there."""
    for _ in range(3):
        if rank:
            (dist.send if rank == 1 else dist.recv)(torch.ones(1), 3 - rank)
    pair = Pair(rank, world, "cpu", adamw).train(1)
    time.sleep(0.3 * bool(rank))
    pair.optimizer.load_state_dict(copy.deepcopy(pair.plain_optimizer.state_dict()))
    pair.check_state()
    dist.barrier()


def test_a_slow_peer_that_has_made_more_calls_in_the_past_is_waited_for():
    with Ranks(3) as ranks:
        ranks.run(after_sends)
