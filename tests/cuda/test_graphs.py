"""CUDA graphs: whole steps, graphed modules, and captures that are none of our business."""

import copy
import gc
import threading
import time
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradhooks
from tests.core.oracle import SMALL_BUCKETS, assert_gradients, batch, mean_gradients, mlp
from tests.core.test_embedding_split import Language, split_from_the_start, tokens
from tests.ranks import Ranks, gpu_env

pytestmark = pytest.mark.gpu


def normed():
    torch.manual_seed(0)
    net = nn.Sequential(mlp(), nn.BatchNorm1d(8), nn.Linear(8, 8))
    net.unused = nn.Parameter(torch.ones(3))
    return net.cuda()


class Trainer:
    def __init__(self, model, example):
        self.model, self.input = model, example.cuda()
        self.optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)

    def step(self):
        self.model(self.input).square().mean().backward()
        self.optimizer.step()

    def eager(self, batches):
        for each in batches:
            self.input.copy_(each)
            self.optimizer.zero_grad()
            self.step()

    def capture(self):
        graph = torch.cuda.CUDAGraph()
        self.optimizer.zero_grad()
        with torch.cuda.graph(graph):
            self.step()
        return graph

    def replay(self, graph, batches):
        for each in batches:
            self.input.copy_(each)
            graph.replay()


def _whole_step(rank, world, net, config, batches, warm_up, **tolerance):
    """Eager steps, replays, and eager steps and replays again, beside DDP's eager steps."""
    theirs = Trainer(DistributedDataParallel(copy.deepcopy(net), find_unused_parameters=True), batches[0])
    theirs.eager(batches)
    ours = Trainer(gradhooks.DataParallel(net, config=config), batches[0])
    ours.eager(batches[:warm_up])
    graph = ours.capture()
    ours.replay(graph, batches[warm_up:-14])
    ours.eager(batches[-14:-2])
    ours.replay(graph, batches[-2:])
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), **tolerance)
    ours.model.check_weights()


def _with_buffers(rank, world, config, warm_up):
    batches = [batch(rank, step) for step in range(warm_up + 17)]
    _whole_step(
        rank, world, normed(), config, batches, warm_up, atol=0.02 if "codec" in config else 1e-4, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("config", "warm_up"),
    [({}, 2), ({}, 4), ({}, 11), (SMALL_BUCKETS, 3), ({"overlap": False}, 2), ({"codec": "fp16"}, 2)],
)
def test_a_captured_step_replays_to_ddps_weights_and_buffers(run_nccl, config, warm_up):
    run_nccl(2, _with_buffers, config, warm_up)


def _with_a_split_table(rank, world):
    torch.manual_seed(0)
    with split_from_the_start(net := Language().cuda(), "tied") as config:
        _whole_step(
            rank, world, net, config, [tokens(rank, step) for step in range(19)], 2, atol=1e-5, rtol=1e-3
        )


def test_a_split_embedding_is_captured(run_nccl):
    run_nccl(2, _with_a_split_table)


def _evaluate_after_replays(rank, world):
    trainer = Trainer(gradhooks.DataParallel(normed()), batch(rank, 0))
    trainer.eager([batch(rank, 0)] * 2)
    trainer.replay(trainer.capture(), [batch(rank, step) for step in range(3)])
    own = trainer.model.module[1].running_mean.tolist()
    with torch.no_grad():
        trainer.model.eval()(trainer.input)
    return own, trainer.model.module[1].running_mean.tolist()


def test_an_evaluation_after_replays_gets_rank_0s_buffers(run_nccl):
    (roots, root_saw), (others, other_saw) = run_nccl(2, _evaluate_after_replays)
    assert roots == root_saw == other_saw != others


def _ends_with_a_live_graph(rank, world):
    trainer = Trainer(gradhooks.DataParallel(normed()), batch(rank, 0))
    trainer.eager([batch(rank, 0)] * 2)
    graph = trainer.capture()
    trainer.replay(graph, [batch(rank, 1)])
    with pytest.raises(gradhooks.UnsupportedError, match="cannot be elastic"):
        trainer.model._gradhooks.check_can_move()
    torch.distributed.destroy_process_group()
    return trainer.model.module[2].weight.tolist()


def test_the_job_ends_while_a_graph_that_captured_its_reduction_is_alive():
    with Ranks(2, gpu_env(2), once=True) as ranks:
        first, second = ranks.run(_ends_with_a_live_graph, timeout=40)
        for process in ranks.processes:
            process.join(20)
        assert first == second and [process.exitcode for process in ranks.processes] == [0, 0]


def _refused(rank, world):
    def refusal(config=None, steps=2, change=lambda net: None):
        trainer = Trainer(gradhooks.DataParallel(normed(), config=config), batch(rank, 0))
        trainer.eager([batch(rank, 0)] * steps)
        change(trainer.model.module)
        with pytest.raises(gradhooks.UnsupportedError, match="cannot be captured") as error:
            trainer.capture()
        trainer.eager([batch(rank, 0)])
        trainer.model.check_weights()
        return str(error.value)

    assert "Run two steps" in refusal(steps=0)
    assert "int8 keeps state" in refusal({"codec": "int8"})
    assert "model has changed" in refusal(change=lambda net: net.append(nn.Linear(8, 8).cuda()))


def test_what_needs_the_host_is_refused_by_name(run_nccl):
    run_nccl(2, _refused)


def _captures_alone(rank, world):
    trainer = Trainer(gradhooks.DataParallel(mlp().cuda()), batch(rank, 0))
    trainer.eager([batch(rank, 0)] * 2)
    trainer.capture() if rank == 0 else trainer.eager([batch(rank, 0)])


def test_a_step_that_one_rank_captures_and_another_runs():
    with Ranks(2, gpu_env(2), once=True) as ranks:
        assert "some ranks are capturing this step" in ranks.outcomes(_captures_alone, ignore=[1])[0].output


def _slow_capture(rank, world):
    """The watchdog polls, and `stats()` reads, events from just before the capture."""
    model, x, graph = (
        gradhooks.DataParallel(mlp().cuda()),
        batch(rank, 0, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    for _ in range(40):
        model(x).sum().backward()
    with torch.no_grad():
        expected = model(x)
    with torch.no_grad(), torch.cuda.graph(graph):
        time.sleep(0.5)
        steps = model.stats()["steps"]
        output = model(x)
    graph.replay()
    torch.testing.assert_close(output, expected)
    return steps


def test_our_event_queries_break_no_capture(run_nccl):
    assert run_nccl(2, _slow_capture) == [40, 40]


def _collects_a_wrapper_in_mid_capture(rank, world, on_another_thread):
    batches, net = [batch(rank, step) for step in range(6)], mlp().cuda()
    theirs = Trainer(DistributedDataParallel(copy.deepcopy(net)), batches[0])
    theirs.eager(batches)
    doomed = [Trainer(gradhooks.DataParallel(mlp().cuda()), batches[0])]
    ours = Trainer(gradhooks.DataParallel(net), batches[0])
    doomed[0].eager(batches)
    ours.eager(batches[:3])

    def collect():
        doomed.clear()
        gc.collect()

    def before_step(*_):
        if on_another_thread:
            (thread := threading.Thread(target=collect)).start()
            thread.join()
        else:
            collect()

    with ours.optimizer.register_step_pre_hook(before_step):
        graph = ours.capture()
    ours.replay(graph, batches[3:])
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())


@pytest.mark.parametrize("on_another_thread", [False, True])
def test_the_end_of_another_wrapper_breaks_no_capture(run_nccl, on_another_thread):
    run_nccl(2, _collects_a_wrapper_in_mid_capture, on_another_thread)


def _graphed_module(rank, world, how):
    torch.compiler.reset()
    net = mlp().cuda()
    plain = copy.deepcopy(net)
    if how == "make_graphed_callables":
        model = gradhooks.DataParallel(torch.cuda.make_graphed_callables(net, (batch(0, 0, device="cuda"),)))
    else:
        options = {"mode": how} if how == "reduce-overhead" else {"backend": how}
        model = torch.compile(gradhooks.DataParallel(net), **options)
    plain.load_state_dict(net.state_dict())
    for step in range(14):

        def loop(model, rank, step=step):
            model(batch(rank, step, device="cuda")).square().mean().backward()

        net.zero_grad()
        loop(model, rank)
        assert_gradients(net, mean_gradients(plain, world, loop), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    "how",
    [
        "make_graphed_callables",
        "cudagraphs",
        pytest.param("reduce-overhead", marks=pytest.mark.not_simulated("it has no Triton")),
    ],
)
def test_a_module_that_runs_as_graphs_gives_the_mean(run_nccl, how):
    run_nccl(2, _graphed_module, how, timeout=150)


class WeightedTrainer(Trainer):
    """A batch's count is how many of its values are positive."""

    def step(self):
        loss, count = self.model(self.input).square().mean(), (self.input > 0).sum()
        if isinstance(self.model, gradhooks.DataParallel):
            self.model.weighted(loss, count).backward()
        else:
            torch.distributed.all_reduce(total := count.clone())
            (loss * count * torch.distributed.get_world_size() / total).backward()
        self.optimizer.step()


def _sharded_and_weighted(rank, world):
    batches, net = [batch(rank, step) for step in range(12)], mlp().cuda()
    theirs = WeightedTrainer(DistributedDataParallel(copy.deepcopy(net)), batches[0])
    theirs.eager(batches)
    model = gradhooks.DataParallel(net, config={"optimizer": {"shard": True, "overlap": True}})
    ours = WeightedTrainer(model, batches[0])
    ours.eager(batches[:3])
    graph = ours.capture()
    ours.replay(graph, batches[3:6])
    ours.eager(batches[6:9])
    ours.replay(graph, batches[9:])
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())
    torch.cuda.synchronize()
    torch.distributed.barrier()
    states = [trainer.optimizer.state_dict()["state"] for trainer in (ours, theirs)]
    torch.testing.assert_close(*states, check_device=False)


def test_a_sharded_optimizer_and_a_weighted_loss_are_captured_too(run_nccl):
    run_nccl(2, _sharded_and_weighted)


def _sharded_state_between_replays(rank, world):
    batches, net, seen = [batch(rank, step) for step in range(8)], mlp().cuda(), []
    sharded = gradhooks.DataParallel(copy.deepcopy(net), config={"optimizer": {"shard": True}})
    for model in (DistributedDataParallel(net), sharded):
        trainer = Trainer(model, batches[0])
        trainer.eager(batches[:3])
        graph = trainer.capture() if model is sharded else None
        train = partial(trainer.replay, graph) if graph else trainer.eager
        first, second = [entry["momentum_buffer"] for entry in trainer.optimizer.state.values()][:2]
        train(batches[3:5])
        first.zero_()
        view = second[1:].mul_(0.5)
        train(batches[5:])
        seen.append([model.state_dict(), first.clone(), view.clone()])
    torch.testing.assert_close(*seen)
    first.zero_()
    trainer.optimizer.state.popitem()
    with pytest.raises(gradhooks.UnsupportedError, match="just after the optimizer's state was replaced"):
        trainer.capture()


def test_edits_of_a_sharded_state_reach_the_next_replay():
    with Ranks(2, gpu_env(2)) as ranks:
        ranks.run(_sharded_state_between_replays)
