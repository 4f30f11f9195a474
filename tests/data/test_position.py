"""Without `elastic.run`, the sampler's position follows the loop, and a checkpoint resumes it."""

import copy
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader

from gradhooks.data import BatchSampler

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
SIZE, BATCH, STEPS = 14, 4, 4  # in an epoch


def make_optimizer():
    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.ones(1)
    return torch.optim.SGD([weight], 0.1)


def loader(sampler, workers=0, **options):
    options |= {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    return DataLoader(range(SIZE), batch_sampler=sampler, **options)


def one_ahead(batches):
    """As a prefetcher to the device reads."""
    held = []
    for batch in batches:
        yield from held
        held = [batch]
    yield from held


SOURCES = {
    "sampler": iter,
    "list": list,
    "loader": loader,
    "workers": lambda sampler: loader(sampler, 1, prefetch_factor=3),
    "one ahead": lambda sampler: one_ahead(loader(sampler)),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_position_is_the_batches_trained_on_and_not_those_read_ahead(source, accumulation):
    sampler, seen = BatchSampler(SIZE, BATCH, 2, accumulation=accumulation), []
    first, second = make_optimizer(), make_optimizer()
    for number, _ in enumerate(SOURCES[source](sampler), 1):
        if number % accumulation == 0:
            first.step()
            second.step()
            seen.append(sampler.step)
    second.step()
    assert [*seen, sampler.step] == [*range(1, 9), 8]


@pytest.mark.parametrize("source", ["sampler", "loader", "workers"])
def test_skipped_steps_a_new_optimizer_and_a_look_at_a_batch_keep_the_count(source):
    sampler, optimizer = BatchSampler(SIZE, BATCH, 2), make_optimizer()
    scaler, batches = torch.amp.GradScaler("cpu"), SOURCES[source](sampler)
    for number, _ in enumerate(batches):
        if number == 0:  # an overflow
            optimizer.param_groups[0]["params"][0].grad *= scaler.scale(torch.tensor(torch.inf))
            scaler.step(optimizer)
        elif number == 2:
            sampler.advance()
        elif number == 3:  # skipped with no word to the sampler
            continue
        else:
            optimizer = make_optimizer()
            optimizer.step()
            sampler.advance()  # which the step has made needless
            next(iter(loader(sampler))) if number < 7 else None
        assert sampler.step == number + 1


def test_a_last_batch_that_is_skipped_counts_when_the_loop_ends():
    sampler, optimizer = BatchSampler(SIZE, BATCH), make_optimizer()
    for batch in loader(sampler):
        if len(batch) == BATCH:
            optimizer.step()
    assert sampler.step == STEPS


def test_a_position_that_nothing_has_moved_is_not_saved_in_silence():
    list(sampler := BatchSampler(SIZE, BATCH))
    with pytest.warns(UserWarning, match="no optimizer has stepped"):
        sampler.state_dict()


def test_a_finished_sampler_starts_over_as_torchs_do_but_a_finished_checkpoint_does_not():
    sampler, resumed, optimizer = BatchSampler(SIZE, BATCH), BatchSampler(SIZE, BATCH), make_optimizer()
    passes = [[(batch, len(sampler), optimizer.step()) for batch in sampler] for _ in range(2)]
    assert passes[0] == passes[1] and [length for _, length, _ in passes[0]] == [STEPS] * STEPS
    resumed.load_state_dict(sampler.state_dict())
    assert list(resumed) == [] == list(resumed.each_epoch())


def test_a_sampler_that_serves_an_evaluation_is_not_used_up_by_training():
    held_out, optimizer, passes = loader(BatchSampler(SIZE, BATCH)), make_optimizer(), []
    for _ in range(3):
        passes.append([batch.tolist() for batch in held_out])
        optimizer.step()
        optimizer.step()
    assert passes == [list(BatchSampler(SIZE, BATCH))] * 3


def test_each_epoch_needs_no_optimizer_and_moves_on_after_a_break():
    sampler, whole = BatchSampler(SIZE, BATCH, 3), list(BatchSampler(SIZE, BATCH, 3))
    seen = [(epoch, sampler.epoch, len(sampler), list(sampler)) for epoch in sampler.each_epoch()]
    assert seen == [(n, n, STEPS, whole[n * STEPS :][:STEPS]) for n in range(3)] and sampler.step == 12
    sampler = BatchSampler(SIZE, BATCH, 3)
    assert [next(iter(sampler)) for _ in sampler.each_epoch()] == whole[::STEPS]


def _train(source, saved=None):
    """Returns what the loop did, and a checkpoint from each place, with the number of events before it."""
    sampler, optimizer, events, checkpoints = BatchSampler(SIZE, BATCH, 2), make_optimizer(), [], []
    each_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    each_epoch = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    parts = sampler, optimizer, each_step, each_epoch
    for part, state in zip(parts, saved or (), strict=False):
        part.load_state_dict(state)

    def save():
        checkpoints.append((len(events), copy.deepcopy([part.state_dict() for part in parts])))

    for epoch in sampler.each_epoch():
        for batch in SOURCES[source](sampler):
            optimizer.step()
            each_step.step()
            events.append((epoch, list(map(int, batch)), optimizer.param_groups[0]["lr"]))
            save()
        save()
        each_epoch.step()
        events.append((epoch, "ends", optimizer.param_groups[0]["lr"]))
        save()
    return events, checkpoints


@pytest.mark.parametrize("source", SOURCES)
def test_a_checkpoint_from_any_line_of_the_loop_resumes_there(source):
    events, checkpoints = _train(source)
    assert len(events) == 2 * (STEPS + 1)
    for done, saved in checkpoints:
        assert _train("loader", saved)[0] == events[done:]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_unfinished_epoch_survives_json_and_a_distributed_checkpoint(tmp_path):
    sampler, optimizer = BatchSampler(SIZE, BATCH, 2), make_optimizer()
    epochs = sampler.each_epoch()
    next(epochs)
    for _ in sampler:
        optimizer.step()
    dcp.save({"sampler": sampler}, checkpoint_id=tmp_path)
    from_json, from_folder = BatchSampler(SIZE, BATCH, 2), BatchSampler(SIZE, BATCH, 2)
    from_json.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    dcp.load({"sampler": from_folder}, checkpoint_id=tmp_path)
    for resumed in from_json, from_folder:
        assert [(epoch, len(list(resumed))) for epoch in resumed.each_epoch()] == [(0, 0), (1, STEPS)]
