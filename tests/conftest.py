import os
from importlib.util import find_spec

import pytest

from gradhooks.bench import link
from gradhooks.errors import UnsupportedError
from tests.ranks import SIMULATED, Ranks, gpu_env, pooled

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

# A plain checkout has no `gradhooks.launch`, and a GPU machine may have neither Ray nor plotly.
_NEEDS = {
    "gradhooks.launch": ["launch", "integrations", "elastic/test_launcher.py", "elastic/test_chaos.py"],
    "ray": ["launch", "integrations"],
    "plotly": ["report"],
}
_MISSING = [module for module in _NEEDS if not find_spec(module)]
collect_ignore = [folder for module in _MISSING for folder in _NEEDS[module]]


def pytest_addoption(parser):
    parser.addoption(
        "--complete",
        action="store_true",
        help="fail if a missing package would leave tests out",
    )


def pytest_configure(config):
    if _MISSING and config.getoption("complete"):
        raise pytest.UsageError(_left_out())


def pytest_terminal_summary(terminalreporter):
    if _MISSING:
        terminalreporter.write_line(_left_out(), yellow=True)


def _left_out():
    folders = ", ".join(f"tests/{folder}" for folder in dict.fromkeys(collect_ignore))
    return f"These tests are left out, because {', '.join(_MISSING)} cannot be imported: {folders}."


@pytest.fixture(scope="session")
def pools():
    pools = {}
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.fixture
def run(pools):
    """`run(world, function, *args)` calls `function(rank, world, *args)` on pooled Gloo ranks."""

    def run(world, function, *args, **kwargs):
        return pooled(pools, world, lambda: Ranks(world)).run(function, *args, **kwargs)

    return run


@pytest.fixture
def run_nccl(pools):
    """Like `run`, on pooled NCCL ranks, each with "cuda" as its device. The test must be marked `gpu`."""

    def run(world, function, *args, **kwargs):
        return pooled(pools, ("nccl", world), lambda: Ranks(world, gpu_env(world))).run(
            function, *args, **kwargs
        )

    return run


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def run_on(device, run, run_nccl):
    """Like `run`, on each kind of device. It calls `function(rank, world, device, *args)`."""

    def run_on(world, function, *args, **kwargs):
        return (run if device == "cpu" else run_nccl)(world, function, device, *args, **kwargs)

    return run_on


@pytest.fixture
def namespaces():
    try:
        with link.places(2, 10**9):
            pass
    except UnsupportedError as error:
        pytest.skip(str(error))


def pytest_collection_modifyitems(items):
    import torch

    missing = {"gpu": not torch.cuda.is_available(), "ray": find_spec("ray") is None}
    reasons = {"gpu": "needs a CUDA device", "ray": "needs Ray"}
    for item in items:
        if SIMULATED and (limit := item.get_closest_marker("not_simulated")):
            item.add_marker(pytest.mark.skip(reason=f"a limit of the simulator: {limit.args[0]}"))
        for marker, reason in reasons.items():
            if missing[marker] and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))
