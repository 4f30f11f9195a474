"""What a rank goes back to when `train` is interrupted. `test_recovery.py` does this with real losses."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from gradhooks.data import BatchSampler
from gradhooks.elastic.progress import Progress
from gradhooks.elastic.rollback import Rollback
from gradhooks.elastic.state import State
from gradhooks.errors import UnsupportedError
from tests.data.test_position import one_ahead


class Interrupted(Exception):
    pass


class Job:
    """One rank, which recovers as `elastic.run` does."""

    def __init__(self):
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2))
        self.net.register_buffer("seen", torch.tensor(0))
        self.average = torch.optim.swa_utils.AveragedModel(self.net)
        self.optimizer = torch.optim.Adam(self.net.parameters(), 0.1)
        self.each_step = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(self.optimizer, patience=0)
        self.sampler = BatchSampler(6, 2, epochs=3)

    def run(self, train):
        progress = Progress(State(vars(self)))
        progress.rollback, progress.await_peers = Rollback(State(vars(self))), lambda point: None
        with progress.following():
            for is_reentry in False, True:
                progress.resume(progress.position())
                progress.rollback.train_entered(is_reentry)
                try:
                    train(self)
                    break
                except Interrupted:
                    self.net.zero_grad()
                progress.recover()
        states = [self.net.state_dict(), self.average.state_dict(), self.optimizer.state_dict()["state"]]
        return copy.deepcopy([*states, self.optimizer.param_groups[0]["lr"], self.plateau.last_epoch])


def loop(reader, fail_at):
    passed = []

    def may_fail():
        passed.append(None)
        if len(passed) == fail_at:
            raise Interrupted

    def train(job):
        for _ in job.sampler.each_epoch():
            for x in reader(DataLoader(torch.arange(6.0).view(6, 1), batch_sampler=job.sampler)):
                job.net.seen = job.net.seen + 1
                (job.net(x) - x).square().mean().backward()
                if reader is iter:  # a loop that reads ahead does not show where its last step begins
                    may_fail()
                job.optimizer.step()
                job.optimizer.zero_grad()
                job.each_step.step()
            job.average.update_parameters(job.net)
            job.plateau.step(1.0)
            job.optimizer.state.clear()
            may_fail()

    return train


@pytest.mark.parametrize(("reader", "places"), [(iter, 12), (one_ahead, 3)])
def test_buffers_weights_and_learning_rates_are_as_if_nothing_had_failed(reader, places):
    expected = Job().run(loop(reader, None))
    for fail_at in range(1, places + 1):
        torch.testing.assert_close(Job().run(loop(reader, fail_at)), expected, rtol=0, atol=0)


def leaves_the_batches_early(job):
    for _ in job.sampler.each_epoch():
        for _ in job.sampler:
            job.optimizer.step()
            break


def steps_after_the_batches(job):
    for _ in job.sampler.each_epoch():
        for _ in job.sampler:
            job.optimizer.step()
        job.optimizer.step()


@pytest.mark.parametrize(
    ("train", "said"),
    [(leaves_the_batches_early, "run to its end"), (steps_after_the_batches, "after the epoch's last batch")],
)
def test_an_end_of_an_epoch_that_could_not_be_repeated_is_refused(train, said):
    with pytest.raises(UnsupportedError, match=said):
        Job().run(train)
