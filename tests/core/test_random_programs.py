"""A few of the random programs. `random_programs.py` says how to run many."""

import pytest

from tests.core.random_programs import jobs


def test_random_programs_give_the_mean_and_reach_every_fast_path(run_on, device):
    for counts in run_on(2, jobs, range(16 if device == "cpu" else 6), timeout=300):
        assert counts["took_dense_part"] and counts["rows_to_send"] and counts["use_fast_hooks"]
        assert counts["_multiply"] or device == "cuda"


@pytest.mark.slow
def test_random_programs_give_the_mean_by_reduce_scatter_too(run_on, device):
    for counts in run_on(3, jobs, [2, 3, 4, 5] if device == "cpu" else [3], scatters=True, timeout=300):
        assert counts["rows_to_send"] or device == "cuda"


def test_programs_that_once_went_wrong(run):
    run(2, jobs, "cpu", [23, 24, 25, 101, 217, 219])


@pytest.mark.parametrize("world", [3, 4])
@pytest.mark.slow
def test_random_programs_on_more_ranks(run, world):
    run(world, jobs, "cpu", range(100 * world, 100 * world + 4))
