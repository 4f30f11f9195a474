"""NCCL as it is: its options, its first calls, its ordering rule and its failures."""

import copy
import gc
import os
import pickle
import random
import socket
import sys
import threading
import time
import warnings
import weakref
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradhooks
from gradhooks._torch.autograd import queue_callback
from gradhooks._torch.nccl import abort_together
from gradhooks.comm.communicator import _first_call
from gradhooks.comm.transport import ConnectionLost
from tests.core.oracle import SMALL_BUCKETS, Net, assert_gradients, batch, capture_steps, mean_gradients, mlp
from tests.core.test_faults import assert_next_step_is_right, train
from tests.cudasim.support import ONLY_SIMULATED
from tests.ranks import Ranks, gpu_env

pytestmark = pytest.mark.gpu
only_simulated = ONLY_SIMULATED[1]


def simulator():
    return sys.modules["cudasim_kernels"]


def backend_of(model):
    return next(iter(model._replica().reducer.channels.values())).transports[0]._own.backend


def syncing(net, x):
    """Waits for the whole device in mid-backward, once some buckets have left."""
    x = net.blocks[0](x)
    x.register_hook(lambda _: torch.cuda.synchronize())
    return net.blocks[2](x)


def _join(rank, world):
    torch.manual_seed(0)
    model = gradhooks.DataParallel(Net().cuda(), config={"strategy": "per_parameter"})
    plain = copy.deepcopy(model.module)
    with model.join():
        for step in range(2 + 3 * rank):
            model.zero_grad()
            model(batch(rank, step, device="cuda"), syncing).sum().backward()
    last = [(1, 4)] if rank else [(0, 1), (1, 1)]  # the batches of this rank's own last step
    (sum(plain(batch(*each, device="cuda"), syncing).sum() for each in last) / 2).backward()
    assert_gradients(model.module, [parameter.grad for parameter in plain.parameters()])


def test_join_with_a_rank_that_waits_for_its_device_in_backward(run_nccl):
    run_nccl(2, _join, timeout=30)


def _other_wrapper(rank, world):
    nets = nn.ModuleList([Net(), Net()]).cuda()
    models = [gradhooks.DataParallel(net, config={"strategy": "per_parameter"}) for net in nets]
    for step in range(8):

        def loop(models, rank, step=step):
            """In the last step, rank 1 never reaches the wrapper whose buckets rank 0 has launched."""
            models[int((rank, step) == (1, 7))](batch(rank, step, device="cuda"), syncing).sum().backward()

        nets.zero_grad()
        expected = mean_gradients(nets, world, loop)
        loop(models, rank)
        assert_gradients(nets, expected)


def test_a_rank_that_skips_a_wrapper_while_its_peer_waits_for_its_device(run_nccl):
    run_nccl(2, _other_wrapper, timeout=30)


def _lone_offer(rank, world):
    net = Net().cuda()
    net.register_buffer("mask", torch.ones(1, device="cuda"))
    model = gradhooks.DataParallel(net, config={"strategy": "per_parameter"})
    for step in range(4):

        def loop(model, rank, step=step):
            model(batch(rank, step, device="cuda"), syncing).sum().backward()

        net.zero_grad()
        expected = mean_gradients(net, world, loop)
        if (rank, step) == (1, 2):
            net.mask.mul_(1)
        loop(model, rank)
        assert_gradients(net, expected)


def test_a_forward_that_asks_for_buffers_while_its_peer_waits_for_its_device(run_nccl):
    run_nccl(2, _lone_offer, timeout=30)


def _sync_batch_norm(rank, world):
    torch.manual_seed(0)
    whole = nn.Sequential(mlp(), nn.BatchNorm1d(8), mlp(), nn.BatchNorm1d(8), nn.Linear(8, 8)).cuda()
    with warnings.catch_warnings(action="ignore"):
        model = gradhooks.DataParallel(
            nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)), config=SMALL_BUCKETS
        )
    for step in range(4):
        model.zero_grad(), whole.zero_grad()
        model(batch(rank, step, device="cuda")).square().mean().backward()
        whole(torch.cat([batch(r, step, device="cuda") for r in range(world)])).square().mean().backward()
        assert_gradients(
            model.module, [parameter.grad for parameter in whole.parameters()], atol=1e-4, rtol=1e-3
        )
    torch.testing.assert_close(list(model.buffers()), list(whole.buffers()), atol=1e-4, rtol=1e-3)


def test_sync_batch_norm_gives_the_gradients_of_one_large_batch(run_nccl):
    run_nccl(2, _sync_batch_norm)


def _own_group(rank, world, name):
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 7
    group = dist.new_group(backend=name, pg_options=options)
    model = gradhooks.DataParallel(
        mlp().cuda(), process_group=group, config={"watchdog": {"abort_after": 100}}
    )
    assert_next_step_is_right(model, rank, world, "cuda")
    ours, theirs = backend_of(model), group._get_backend(torch.device("cuda"))
    assert ours is not theirs and type(ours) is type(theirs)
    assert ours.options.config.max_ctas == 7 and ours.options.is_high_priority_stream
    assert ours.options._timeout == timedelta(seconds=160)
    model.reconfigure({"watchdog": {"abort_after": 200}})
    assert ours.options._timeout == timedelta(seconds=260)
    dist.destroy_process_group(group)


@pytest.mark.parametrize("name", ["nccl", "nccl2"])
def test_our_communicator_has_the_groups_class_and_options_and_a_time_out(run_nccl, name):
    if name == "nccl2" and not hasattr(dist, "ProcessGroupNCCL2"):
        pytest.skip("this torch has only one NCCL backend")
    run_nccl(2, _own_group, name)


def _bare_group(rank, world):
    store = dist.PrefixStore("bare", dist.group.WORLD.get_group_store())
    dist.destroy_process_group()
    os.environ["LOCAL_RANK"] = os.environ["TEST_GPU"]
    dist.init_process_group(store=store, rank=rank, world_size=world)
    device = gradhooks.init()
    assert_next_step_is_right(gradhooks.DataParallel(mlp().to(device)), rank, world, device)
    return device == torch.device("cuda", int(os.environ["TEST_GPU"]))


def test_init_after_a_bare_init_process_group_gives_the_gpu():
    with Ranks(2, gpu_env(2)) as ranks:
        assert ranks.run(_bare_group) == [True, True]


def _over_gloo(rank, world):
    model = gradhooks.DataParallel(mlp().cuda(), process_group=dist.new_group(backend="gloo"))
    assert_next_step_is_right(model, rank, world, "cuda")


def test_cuda_tensors_over_a_gloo_group(run_nccl):
    run_nccl(2, _over_gloo)


def _calls(rank, world, dtype, codec):
    """The collectives that each step's backward launched, and which of them were the first of their kind."""
    group = dist.new_group()
    simulator().clear_collectives()
    config = {"codec": codec, "strategy": {"bucket_size": "2 KiB"}}
    model = gradhooks.DataParallel(mlp().to("cuda", dtype), process_group=group, config=config)
    first_in_backward, in_backward, seen = [], [], set()

    def since():
        calls = {call[:4] for call in simulator().collectives()}
        simulator().clear_collectives()
        return calls

    def backward_is_over():
        in_backward.append(calls := since())
        first_in_backward.extend(calls - seen)

    for step in range(24):
        loss = model(batch(rank, step, device="cuda").to(dtype)).sum()
        seen |= since()
        loss.grad_fn.register_prehook(lambda _: queue_callback(backward_is_over))
        loss.backward()
        torch.cuda.synchronize()
    dist.destroy_process_group(group)
    return {(call, op) for calls in in_backward for call, _, _, op in calls}, first_in_backward


@only_simulated
@pytest.mark.parametrize(
    ("dtype", "codec", "expected"),
    [
        (torch.float32, "none", {("AllReduce", "sum")}),
        (torch.bfloat16, "none", {("AllReduce", "sum")}),
        (torch.float32, "fp16", {("AllReduce", "sum")}),
        (torch.float32, "int8", {("AlltoAll", None), ("AllGather", None)}),
    ],
)
def test_no_hook_makes_a_first_call_and_every_all_reduce_is_a_plain_sum(run_nccl, dtype, codec, expected):
    assert run_nccl(2, _calls, dtype, codec) == [(expected, [])] * 2


MEAN_NORM = 3  # kernels for the whole model. One as small as this has its norm taken in every step.


def _counts(rank, world, on_nonfinite):
    """For each late step: its kernels beyond the bare model's, its collectives, events and host syncs."""
    net, x = mlp().cuda(), batch(rank, 0, device="cuda")

    def count(model):
        model.zero_grad()
        before = simulator().counters()
        model(x).sum().backward()
        after = simulator().counters()
        torch.cuda.synchronize()
        return [after[name] - before[name] for name in ("kernels", "collectives", "events", "host_syncs")]

    bare = count(net)
    config = {"strategy": {"name": "layer"}, "watchdog": {"on_nonfinite": on_nonfinite}}
    model = gradhooks.DataParallel(net, config=config)
    records, steps = capture_steps(model), [count(model) for _ in range(50)]
    model.stats()
    assert [record["step"] for record in records if record["buckets"]] == [*range(32), 47]
    assert model.stats()["buckets"] == 3 and steps[47][2] > steps[48][2]
    return {(kernels - bare[0], collectives, syncs) for kernels, collectives, _, syncs in steps[32:]}


@only_simulated
def test_a_bucket_costs_a_copy_a_division_and_a_collective_and_is_timed_only_on_sampled_steps(run_nccl):
    assert run_nccl(2, _counts, "ignore") == [{(6 + MEAN_NORM, 3, 0)}] * 2


@only_simulated
def test_the_nan_check_and_own_norm_add_four_kernels_to_a_bucket_and_never_sync_the_host(run_nccl):
    for counts in run_nccl(2, _counts, "warn"):
        assert min(counts) == (6 + MEAN_NORM + 12, 3, 0)
        assert {count[1:] for count in counts} == {(3, 0)}


def _writes(rank, world, dtype):
    """The bytes that the wrapper writes on the compute stream in a step, as a share of the gradients'."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 1100), nn.Linear(1100, 1100), nn.LayerNorm(1100), nn.Linear(1100, 8))
    net, x = net.to("cuda", dtype), batch(rank, 0, device="cuda").to(dtype)

    def written(model):
        model.zero_grad()
        before = simulator().counters()["default_writes"]
        model(x).sum().backward()
        return simulator().counters()["default_writes"] - before

    bare = written(net)
    expected = [parameter.grad / world for parameter in net.parameters()]
    for mean in expected:
        dist.all_reduce(mean)
    model = gradhooks.DataParallel(net, config={"strategy": "single", "watchdog.on_nonfinite": "ignore"})
    extra = min(written(model) - bare for _ in range(6))
    assert_gradients(net, expected, atol=0, rtol=0)
    return extra / sum(parameter.nbytes for parameter in net.parameters())


@only_simulated
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_compute_stream_writes_each_gradient_once(run_nccl, dtype):
    assert run_nccl(2, _writes, dtype) == [pytest.approx(1, abs=0.001)] * 2


def _recorded(rank, world):
    model = gradhooks.DataParallel(mlp().cuda(), config={"strategy": "single"})
    train(model, rank, "cuda", 3)
    torch.cuda.synchronize()
    c10d, [bucket] = torch._C._distributed_c10d, model._replica().reducer.queue
    is_hooked = getattr(dist.distributed_c10d._world, "pg_flight_recorder_hooks", None)
    trace = pickle.loads(c10d._dump_fr_trace(backend="nccl2") if is_hooked else c10d._dump_nccl_trace())
    ours = [entry for entry in trace["entries"] if entry["process_group"] == ("gradhooks-0", "gradhooks")]
    return sum(
        e["profiling_name"].endswith(":all_reduce") and e["input_sizes"] == [[bucket.stop]] for e in ours
    )


def test_flight_recorder_lists_our_collectives_under_a_name_of_their_own():
    with Ranks(2, gpu_env(2) | {"TORCH_FR_BUFFER_SIZE": "100"}) as ranks:
        assert ranks.run(_recorded) == [1 + 3] * 2  # the first call is made ahead of the steps


def _on_a_later_gpu(rank, world, folder, port):
    os.environ["LOCAL_RANK"] = str(3 - rank)
    os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = "127.0.0.1", str(port)
    dist.destroy_process_group()
    device = gradhooks.init()
    config = {"optimizer.shard": True, "telemetry.dir": str(folder)}
    model = gradhooks.DataParallel(mlp().to(device), config=config)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        assert_next_step_is_right(model, rank, world, device)
        optimizer.step()
        time.sleep(0.3 * rank)  # the watchdog's threads look at the device meanwhile
    if rank == 0:
        optimizer.state_dict()  # which a thread of the peer serves
    dist.barrier(device_ids=[device.index])
    dist.destroy_process_group()
    return [index for index in range(4) if torch._C._cuda_hasPrimaryContext(index)]


@only_simulated
def test_a_rank_whose_gpu_is_not_its_number_trains_and_touches_no_other(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with Ranks(2, once=True) as ranks:
        assert ranks.run(_on_a_later_gpu, tmp_path, port) == [[3], [2]]


def _bucket_of_several_batches(rank, world):
    with mock.patch("gradhooks.buckets.layout._DEVICE_BATCH_BYTES", 600):
        net = mlp().cuda()
        model = gradhooks.DataParallel(
            net, config={"strategy": {"name": "single"}, "watchdog": {"on_nonfinite": "error"}}
        )
        for _ in range(4):
            assert_next_step_is_right(model, rank, world, "cuda")
        [bucket] = model._replica().reducer.queue
        assert len(bucket.batches) > 1
        if rank == 1:
            net[2].bias.register_hook(lambda grad: grad / 0)
        with pytest.raises(gradhooks.NonFiniteError, match="step 4 on rank 1.*'2.bias'"):
            for _ in range(20):
                train(model, rank, "cuda", 1)
                torch.cuda.synchronize()


def test_a_very_large_bucket_is_filled_by_several_copies_and_checked_as_one(run_nccl):
    run_nccl(2, _bucket_of_several_batches)


def _late_peer(rank, world):
    model = gradhooks.DataParallel(nn.Sequential(mlp(), nn.BatchNorm1d(8)).cuda())
    records = capture_steps(model)
    for step in range(3):
        model.module[1].running_mean.zero_()
        time.sleep(0.1 * rank)
        train(model, rank, "cuda", 1, step)
        torch.cuda.synchronize()
    model.stats()
    return records[-1]


def test_a_wait_in_forward_is_on_the_clock_of_the_other_phases(run_nccl):
    record = run_nccl(2, _late_peer)[0]
    assert 0 < record["forward_wait"] <= record["forward_end"] - record["forward_start"] + 0.002


def _broken_device(rank, world):
    model = gradhooks.DataParallel(mlp().cuda())
    train(model, rank, "cuda", 2)
    if rank == 1:
        model(batch(rank, 0, device="cuda")).sum().backward()
        simulator().break_device()
        time.sleep(600)
    train(model, rank, "cuda", 3)


@only_simulated
def test_the_watchdog_survives_a_device_side_assert_and_names_it():
    env = gpu_env(2) | {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}
    with Ranks(2, env, once=True) as ranks:
        outcome = ranks.outcomes(_broken_device, ignore=[1], timeout=40)[0]
    assert "the device of rank 1 has failed" in outcome.output and "assert" in outcome.output


def _aborted_while_launching(rank, world):
    """The abort comes from another thread, as the watchdog's and an elastic job's do."""
    device, chance = torch.device("cuda", torch.cuda.current_device()), random.Random(0)
    ones, backends = torch.ones(4, device=device), []
    for _ in range(150):
        transport = _first_call(dist.HashStore(), dist.group.WORLD, 30, device)
        backends.append(weakref.ref(transport._backend))
        aborter = threading.Timer(0.005 * chance.random(), abort_together, ([transport.abort], device))
        aborter.start()
        with pytest.raises(ConnectionLost):
            while True:
                transport.all_reduce(ones)
        aborter.join()
    gc.collect()
    return sum(backend() is not None for backend in backends)


def test_an_abort_at_any_moment_of_a_launch_gives_an_error_and_frees_the_backend():
    with Ranks(1, gpu_env(1)) as ranks:
        assert ranks.run(_aborted_while_launching) == [0]
