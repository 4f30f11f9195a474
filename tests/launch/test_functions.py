"""`launch.run(function)`, as from a notebook: the functions here cannot be imported by name."""

import os
import threading

import pytest
import torch

from gradhooks import launch
from tests.launch.jobs import LAUNCHERS
from tests.launch.scripts.same_weights import make_net, train


@pytest.fixture(autouse=True)
def notebook(work, monkeypatch):
    monkeypatch.chdir(work)
    monkeypatch.setenv("RES_OPTIONS", "attempts:0")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.mark.parametrize("launcher", [LAUNCHERS[0], pytest.param("torchrun", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_each_ranks_result_comes_back_with_the_weights_of_one_process(launcher):
    def cell(label):
        import gradhooks

        gradhooks.init()
        rank = torch.distributed.get_rank()
        return f"{label} {rank}", torch.tensor(rank), train(gradhooks.DataParallel(make_net()), rank, 2)

    returned = launch.run(cell, ["rank"], launcher=launcher, nproc_per_node=2, device="cpu", report=False)
    assert [(name, tensor.item()) for name, tensor, _ in returned] == [("rank 0", 0), ("rank 1", 1)]
    for *_, weights in returned:
        torch.testing.assert_close(weights, train(make_net(), 0, 1), rtol=1e-5, atol=1e-6)
    assert (returned.result.folder / "rank-1.jsonl").exists()


def test_a_function_that_fails_on_one_rank_raises_with_its_traceback():
    with pytest.raises(launch.JobFailedError, match=r"(?s)rank 1 on .*ZeroDivisionError") as caught:
        launch.run(lambda: 1 / (int(os.environ["RANK"]) - 1), launcher="torchrun", nproc_per_node=2)
    assert (caught.value.result.exit_code, caught.value.result.failure.rank) == (1, 1)


def test_a_function_that_cannot_be_sent_is_refused_before_anything_starts(work):
    with pytest.raises(launch.LaunchError, match="cannot send the function.*lock"):
        launch.run(print, [threading.Lock()])
    assert os.listdir(work) == []
