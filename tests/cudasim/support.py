"""What the simulator's own tests share."""

import pytest

from tests.ranks import SIMULATED, Ranks

ONLY_SIMULATED = [
    pytest.mark.gpu,
    pytest.mark.skipif(not SIMULATED, reason="tests the simulator: use tests/cudasim/run"),
]


def fresh_ranks(world, backend="nccl", **env):
    return Ranks(world, {"TEST_BACKEND": backend, "TEST_GPU": "{rank}", **env})


def alone(function, *args):
    """Call `function(*args)` in a process of its own, since a fault leaves torch unfit for other tests."""
    with fresh_ranks(1) as ranks:
        return ranks.run(_call, function, *args)[0]


def _call(rank, world, function, *args):
    return function(*args)


def error_of(function, *args):
    """The first line of what the call raises, or None. Unlike `pytest.raises`, it suits a rank's result."""
    try:
        function(*args)
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None
