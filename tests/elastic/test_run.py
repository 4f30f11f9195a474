"""`elastic.run` where no rank comes or goes: how it counts steps, and what it refuses."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

import gradhooks
from gradhooks import elastic
from gradhooks.elastic import protocol
from gradhooks.errors import UnsupportedError
from tests.elastic.jobs import TRAIN, undisturbed
from tests.elastic.scripts import train as script
from tests.launch.jobs import clean_environment
from tests.ranks import Ranks


def test_it_works_with_one_process_and_no_launcher(logs):
    subprocess.run([sys.executable, TRAIN, logs.folder], check=True, env=clean_environment())
    logs.assert_undisturbed()


def _stop_and_resume(rank, world):
    data, saved = script.make_data(), None
    for stop_at in (13, None):
        torch.manual_seed(0)
        net, optimizer, schedule = script.make_model("cpu")
        model, sampler = gradhooks.DataParallel(net), elastic.BatchSampler(script.SIZE, script.BATCH, 3, 3)
        state = {"model": model, "optimizer": optimizer, "schedule": schedule, "sampler": sampler}
        for name in saved or ():
            state[name].load_state_dict(saved[name])

        def train(state=state, stop_at=stop_at):
            model, optimizer, schedule, sampler = state.values()
            get_state_dict(model, optimizer)  # which makes the optimizer's state by a step that is none
            for _, x, y in DataLoader(data, batch_sampler=sampler):
                optimizer.zero_grad()
                model.weighted(nn.functional.mse_loss(model(x), y), len(y)).backward()
                if sampler.step == 0:
                    optimizer.state.clear()
                optimizer.step()
                schedule.step()
                if sampler.step == stop_at:
                    break
            return copy.deepcopy({name: each.state_dict() for name, each in state.items()})

        saved = elastic.run(train, **state)
        assert saved["sampler"]["step"] == (stop_at or 27)
    return net.state_dict()


def test_a_job_of_fixed_size_resumes_from_its_state_dicts(run):
    for weights in run(2, _stop_and_resume):
        torch.testing.assert_close(weights, undisturbed(3), rtol=0, atol=1e-10)


def _count_with_two_optimizers(rank, world):
    nets = nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1)])
    first, second = (torch.optim.SGD(net.parameters(), 0.1) for net in nets)
    sampler, seen = elastic.BatchSampler(4, 1), []

    def train():
        for _ in sampler:
            second.step()
            first.step()
            seen.append(sampler.step)

    elastic.run(train, nets=nets, first=first, second=second, sampler=sampler)
    second.step()
    return [*seen, sampler.step]


def test_two_optimizers_make_one_step_and_none_counts_afterwards(run):
    assert run(1, _count_with_two_optimizers) == [[1, 2, 3, 4, 4]]


def _hooked(net):
    model = gradhooks.DataParallel(net)
    model.register_comm_hook(None, allreduce_hook)
    return {"model": model}


REFUSALS = {
    "epoch is of type int": lambda net: {"epoch": 3},
    "needs the optimizer": lambda net: {"optimizer": net},
    "not given every model": lambda net: {"model": nn.Linear(1, 1)},
    "needs gradhooks.DataParallel": lambda net: {"model": nn.parallel.DistributedDataParallel(net)},
    "communication hook": _hooked,
    "SyncBatchNorm": lambda net: {"norm": nn.SyncBatchNorm(2, process_group=torch.distributed.group.WORLD)},
    "LBFGS": lambda net: {"optimizer": torch.optim.LBFGS(net.parameters())},
    "optimizer.shard": lambda net: {
        "model": gradhooks.DataParallel(net, config={"optimizer": {"shard": True}})
    },
    "sharded optimizer": lambda net: {
        "optimizer": ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam)
    },
}


def _refuse(rank, world, said):
    net = nn.Linear(2, 2)
    state = {"model": net, "optimizer": torch.optim.SGD(net.parameters(), 0.1)} | REFUSALS[said](net)
    os.environ[protocol.STORE_VARIABLE] = "127.0.0.1:0"  # as under --nnodes MIN:MAX
    try:
        elastic.run(pytest.fail, **state)
    except UnsupportedError as error:
        return str(error)
    finally:
        del os.environ[protocol.STORE_VARIABLE]


@pytest.mark.parametrize("said", REFUSALS)
def test_state_that_could_not_survive_a_change_is_refused_at_the_start(said):
    with Ranks(1) as ranks:
        assert said in ranks.run(_refuse, said)[0]


def _make_the_sampler_inside(rank, world):
    net = nn.Linear(1, 1)
    with pytest.raises(UnsupportedError, match="Make it outside `train`"):
        elastic.run(lambda: list(elastic.BatchSampler(4, 2)), optimizer=torch.optim.SGD(net.parameters()))
    with pytest.raises(TypeError, match="was given a NoneType"):
        elastic.run(None)
    return True


def test_common_slips_are_named(run):
    assert run(1, _make_the_sampler_inside) == [True]


def test_the_loop_of_the_manual_is_the_examples():
    root = Path(__file__).parents[2]
    loop = re.search(r"```python\n(.*?)```", (root / "docs/elastic.md").read_text(), re.DOTALL)[1]
    example = (root / "examples/elastic.py").read_text()
    assert [line for line in loop.splitlines() if line.strip() not in example] == []
