import random
from collections import Counter

import pytest

from gradhooks.data import BatchSampler
from gradhooks.errors import ConfigError


@pytest.mark.parametrize("seed", range(90))
def test_any_ranks_share_the_same_global_batches_from_any_step(as_rank, seed):
    draw = random.Random(seed).randint
    size, batch, epochs, world, micro = draw(1, 60), draw(1, 20), draw(1, 3), draw(1, 5), draw(1, 3)
    whole = list(BatchSampler(size, batch, epochs, seed))
    per_epoch = -(-size // batch)
    assert [len(each) for each in whole] == [min(batch, size - at) for at in range(0, size, batch)] * epochs
    for first in range(0, len(whole), per_epoch):
        assert sorted(n for each in whole[first : first + per_epoch] for n in each) == list(range(size))

    costs = {"lengths": [draw(0, 3) ** draw(0, 7) * draw(0, 2) for _ in range(size)], "padded": seed % 3 == 2}
    sampler = BatchSampler(size, batch, epochs, seed, accumulation=micro, **costs if seed % 3 else {})
    sampler.step = draw(0, len(whole))
    shares = [as_rank(sampler, rank, world) for rank in range(world)]

    assert {len(share) for share in shares} == {len(sampler)} == {micro * (len(whole) - sampler.step)}
    for number, expected in enumerate(whole[sampler.step :]):
        parts = [part for share in shares for part in share[number * micro : (number + 1) * micro]]
        counts, lengths = Counter(n for part in parts for n in part), sorted(map(len, parts))
        assert counts.keys() == set(expected) and len(set(counts.values())) == 1
        assert len(expected) < len(parts) or counts.total() == len(expected)
        assert lengths[0] >= (1 if seed % 3 else max(1, lengths[-1] - 1))


def test_the_order_follows_the_seed_and_the_epoch():
    first, second = BatchSampler(50, 50, epochs=2, seed=1)
    assert first != second and [first] == list(BatchSampler(50, 50, seed=1))
    assert next(iter(BatchSampler(50, 50, seed=2))) not in (first, second)
    assert list(BatchSampler(5, 2, shuffle=False)) == [[0, 1], [2, 3], [4]]
    assert list(BatchSampler(5, 2, 2, shuffle=False, drop_last=True)) == [[0, 1], [2, 3]] * 2


def test_its_state_resumes_with_more_epochs_and_other_accumulation():
    sampler, later = BatchSampler(10, 4, epochs=2), BatchSampler(10, 4, epochs=3, accumulation=2)
    for _ in range(4):
        sampler.advance()
    later.load_state_dict(sampler.state_dict())
    assert (later.step, later.epoch, len(later)) == (4, 1, 10)
    first, second, *_ = later
    assert sorted(first + second) == sorted(next(iter(sampler)))


@pytest.mark.parametrize(
    ("state", "said"),
    [
        (BatchSampler(11, 4).state_dict(), "size=10, and the state is of one with 11"),
        (BatchSampler(10, 5).state_dict(), "global_batch_size=4"),
        (BatchSampler(10, 4, seed=1).state_dict(), "seed=0"),
        ({"epoch": 1}, "lacks step"),
    ],
)
def test_the_state_of_other_batches_is_refused(state, said):
    with pytest.raises(ConfigError, match=said):
        BatchSampler(10, 4).load_state_dict(state)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"size": [1, 2]}, "size must be a whole number, 1 or more, and is a list"),
        ({"global_batch_size": 0}, "global_batch_size .* is 0"),
        ({"epochs": 1.5}, "epochs .* is 1.5"),
        ({"global_batch_size": 11, "drop_last": True}, "leaves no batch"),
        ({"padded": True}, "needs the samples' lengths"),
        ({"lengths": [1] * 9}, "9 lengths for 10 samples"),
        ({"lengths": [1] * 9 + [-1]}, r"lengths\[9\] is -1"),
        ({"lengths": [float("nan")] * 10}, r"lengths\[0\] is nan"),
        ({"lengths": ["text"] * 10}, "one number for each sample"),
        ({"lengths": [[1], [1, 2]] * 5}, "one number for each sample"),
        ({"lengths": map(len, ["text"] * 10)}, "is a map"),
    ],
)
def test_bad_arguments_are_named(arguments, said):
    with pytest.raises(ConfigError, match=said):
        BatchSampler(**{"size": 10, "global_batch_size": 4} | arguments)
