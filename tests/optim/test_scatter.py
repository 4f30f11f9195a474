"""Under `optimizer.shard`, backward reduce-scatters, and `.grad` still reads as the whole mean."""

import json
import os
import weakref
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradhooks
from gradhooks.report.summary import summarize
from gradhooks.sharded.tensor import ShardedTensor
from gradhooks.telemetry import flush_all
from tests.core import compact
from tests.core.oracle import allowing_tcp, own_gradients, transports
from tests.optim.support import OVERLAP, SHARD, Pair, adamw, assert_same, batch, counting_fetches, make_net
from tests.ranks import SIMULATED, Ranks


def scattered(net):
    return [name for name, parameter in net.named_parameters() if type(parameter.grad) is ShardedTensor]


def usual_loop(rank, world, device):
    pair = Pair(rank, world, device, adamw, OVERLAP)
    with counting_fetches() as fetched:
        for step in range(6):
            with pair.model.no_sync():
                pair.backward()
            pair.backward(spare=step == 2)
            assert len(scattered(pair.net)) >= 9 and not pair.model._replica().reducer.buffer.memory()
            seen = []
            for net, _ in pair.sides:
                grads = [p.grad for p in net.parameters() if p.grad is not None]
                seen.append([nn.utils.clip_grad_norm_(net.parameters(), 0.01, foreach=step % 2 == 0)])
                if rank == step % world:  # as a script logs
                    seen[-1] += [
                        [grad.data.norm(2) for grad in grads],
                        nn.utils.clip_grad_norm_(net.parameters(), 1e9),
                    ]
                nn.utils.clip_grad_value_(net.parameters(), 0.0005)
            assert_same(*seen)
            pair.step()
            for _, optimizer in pair.sides:
                optimizer.zero_grad(set_to_none=step % 2 == 0)
            del grads
    assert not fetched
    pair.check()


def test_clipping_norms_and_zeroing_need_no_peer_and_no_gradient_buffer(run_on):
    run_on(3, usual_loop)


def scaled_and_weighted(rank, world, device):
    ends = []
    for config in ({}, OVERLAP):
        model = gradhooks.DataParallel(make_net(device, torch.float32), config=config)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device, 64.0)
        with counting_fetches() as fetched:
            for step in range(4):
                optimizer.zero_grad()
                loss = model(batch(step, rank, device)) * (torch.inf if (step, rank) == (1, 1) else 1)
                scaler.scale(model.weighted(loss, 1 + 3 * rank)).backward()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.05)
                scaler.step(optimizer)
                scaler.update()
        assert scaler.get_scale() == 32 and not fetched
        ends.append([(p, p.grad) for p in model.parameters()])
    assert_same(*ends, tolerance=1e-5)


def test_nor_do_a_grad_scaler_and_a_weighted_mean(run_on):
    run_on(2, scaled_and_weighted)


def another_order(rank, world):
    pair = Pair(rank, world, "cpu", adamw)
    for step in range(3):
        pair.train(1)
        with counting_fetches() as fetched:
            if rank == 0:
                assert_same(pair.net.up.weight.grad.norm(1), pair.plain.up.weight.grad.norm(1))
        assert bool(fetched) == (step == rank == 0)


def test_another_kind_of_norm_is_at_hand_from_the_next_step_on(run):
    run(2, another_order)


def reads_often(rank, world, folder, everything):
    pair = Pair(rank, world, "cpu", adamw, SHARD | {"telemetry": {"dir": str(folder)}})
    policy, counts = pair.model._replica().reducer.scatter, []
    policy._retry_after = 6
    for step in range(12):
        pair.train(1)
        counts.append(len(scattered(pair.net)))
        if rank == 1 and step < 6:
            pair.check_gradients() if everything else pair.net.up.bias.grad.tolist()
    pair.check()
    flush_all()
    return counts


@pytest.mark.parametrize("everything", [False, True])
def test_a_loop_that_reads_often_gets_whole_gradients_for_a_while_and_is_told(run, tmp_path, everything):
    assert run(2, reads_often, tmp_path, everything) == [[9] * 4 + [0 if everything else 8] * 6 + [9] * 2] * 2
    [fault] = summarize(tmp_path).faults
    assert ("support.py" if everything else "test_scatter.py") in fault
    assert ("all-reduced from now on" if everything else "gradient of up.bias. ") in fault
    records = map(json.loads, (tmp_path / "rank-0.jsonl").read_text().splitlines())
    changes = [(record["step"], record["on"]) for record in records if record["kind"] == "scatter"]
    assert changes == ([(0, True), (4, False), (10, True)] if everything else [(0, True)])


def keeps_gradients(rank, world, device):
    pair, kept = Pair(rank, world, device, adamw), []
    server, number = pair.model._replica().comm.state_server, pair.model._replica().number
    for step in range(5):
        pair.train(1)
        if rank == 0 and step < 2:
            kept.append([net.down.weight.grad.detach() for net, _ in pair.sides])
        assert sum(key.endswith(f" of {number}") for key in server.published) == (2 if step in (1, 2) else 1)
    for ours, theirs in kept:
        assert_same(ours, theirs)
    share = weakref.ref(pair.net.up.weight.grad.value.share.untyped_storage())
    pair.train(1)
    assert share() is None


def test_a_gradient_that_one_rank_keeps_stays_right_and_holds_no_share_for_long(run_on):
    run_on(2, keeps_gradients)


def users_collective_and_compiled(rank, world, device):
    pair = Pair(rank, world, device, adamw)
    pair.backward()
    dist.all_reduce(pair.net.up.weight.grad)
    dist.broadcast(pair.net.up.bias.grad, 1)
    pair.plain.up.weight.grad.mul_(world)
    for net, _ in pair.sides:
        torch.compile(lambda grad: grad.sub_(grad.mean()), backend="aot_eager")(net.down.weight.grad)
    pair.check_gradients()
    with pytest.raises(RuntimeError, match="data pointer|optimizer.shard"):
        torch.Tensor.data_ptr(pair.net.conv.weight.grad)  # as a C++ extension would
    pair.step()
    pair.check()


def test_collectives_and_compiled_code_get_the_whole_and_a_raw_address_is_refused(run_on):
    run_on(2, users_collective_and_compiled)


def turned_off(rank, world):
    pair = Pair(rank, world, "cpu", adamw, {"optimizer": {"shard": True, "reduce_scatter": False}}).train(3)
    assert not scattered(pair.net)
    pair.check()


def test_the_reduce_scatter_can_be_turned_off(run):
    run(2, turned_off)


def with_codec(rank, world, device, codec, transport):
    with allowing_tcp(SHARD | {"codec": codec, "transport": transport}) as config:
        pair = Pair(rank, world, device, adamw, config, dtype=torch.float32)
        pair.backward()
    assert bool(scattered(pair.net)) == (codec != "int8")
    for ours, theirs in zip(pair.net.parameters(), pair.plain.parameters(), strict=True):
        if theirs.grad is not None:
            share = {"none": 1e-5, "fp16": 0.002, "bf16": 0.02, "int8": 0.2}[codec]
            assert (ours.grad - theirs.grad).abs().max() <= share * theirs.grad.abs().max() + 1e-6


@pytest.mark.parametrize("codec", ["none", "bf16", "fp16", "int8"])
def test_each_transport_scatters_and_so_do_the_codecs_that_cast(run_on, device, codec):
    for transport in transports(device):
        run_on(3, with_codec, codec, transport)


def on_two_hosts(rank, world):
    os.environ["GRADHOOKS_HOST_ID"] = str(rank // 2)
    pair = Pair(rank, world, "cpu", adamw, OVERLAP).train(3)
    pair.check_gradients()
    pair.check()
    return pair.model._replica().reducer.channels[torch.device("cpu")].transports[0].name


def test_on_hosts_that_each_have_shared_memory():
    with Ranks(4) as ranks:
        assert ranks.run(on_two_hosts) == ["shared_memory+tcp"] * 4


def compact_hop(rank, world, device):
    torch.manual_seed(0)
    net = compact.Mixed().to(device)
    with compact.always_compact(), mock.patch("gradhooks.reducer.scatter.policy._OFTEN", 100):
        model = gradhooks.DataParallel(
            net, config=SHARD | {"strategy": {"name": "size", "bucket_size": "32KiB"}}
        )
        for step in range(4):

            def loop(each, rank, step=step):
                """In step 2 one rank's gradients are true float32, and in step 3 one rank has no expert."""
                dtype = None if (step, rank) == (2, 1) else torch.bfloat16
                compact.loss_of(each, (rank, step), device, dtype, expert=(step, rank) != (3, 0)).backward()

            net.zero_grad()
            own = own_gradients(net, world, loop)
            loop(model, rank)
            assert len(scattered(net)) == len(own)
            compact.assert_exact_means(net, own, world)
    return [bucket.compact for bucket in model.plan.buckets]


@pytest.mark.parametrize("world", [2, 3])
def test_the_compact_hop_loses_nothing_here_either(run_on, world):
    assert all(map(all, run_on(world, compact_hop)))


def large_tensors(rank, world, device):
    """Each way in which a tensor is packed and gathered: alone or with others, in place, and with padding."""
    torch.manual_seed(0)
    shapes = [(768, 384), (601, 500), (2, 9, 17000), (6, 4), (6, 4), (5,), (2,), (0, 3)]
    net = nn.ParameterList(torch.randn(shape, device=device) for shape in shapes)
    expected = [p.detach() * (1 - 0.1 * (world + 1)) ** 2 for p in net]
    with mock.patch.dict("gradhooks.sharded.gather._IN_PLACE_BYTES", cuda=1 << 20):
        model, optimizer = gradhooks.DataParallel(net, config=SHARD), torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            sum((rank + 1) * p.square().sum() for p in model.module).backward()
            optimizer.step()
    assert_same(list(net), expected, tolerance=1e-5)


def test_tensors_of_awkward_shapes(run_on):
    run_on(3, large_tensors)


def operators_in_a_step(rank, world):
    net = nn.Sequential(*(nn.Linear(48, 48) for _ in range(6))).cuda()
    model = gradhooks.DataParallel(net, config=OVERLAP | {"strategy": "single"})
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    for step in range(12):
        with (
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
            if step == 11
            else nullcontext() as profile
        ):
            model(torch.ones(48, device="cuda")).sum().backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
    return sum(
        not (event.cpu_parent and event.cpu_parent.name.startswith(("aten::", "nccl", "c10d")))
        for event in profile.events()
        if event.name.startswith("aten::")
    )


@pytest.mark.gpu
@pytest.mark.skipif(not SIMULATED, reason="it needs four devices")
def test_a_step_calls_no_more_operators_on_four_ranks_than_on_two(run_nccl):
    assert run_nccl(4, operators_in_a_step)[0] <= run_nccl(2, operators_in_a_step)[0]
