import fcntl
import os
import tempfile

import pytest

from tests.ranks import Ranks

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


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
        if world in pools and not pools[world].healthy:
            pools.pop(world).close()
        if world not in pools:
            pools[world] = Ranks(world)
        return pools[world].run(function, *args, **kwargs)

    return run


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def run_on(device, run):
    """Like `run`, on each kind of device. It calls `function(rank, world, device, *args)`."""

    def run_on(world, function, *args, **kwargs):
        if device == "cpu":
            return run(world, function, device, *args, **kwargs)
        with Ranks(world, gpu_env(world)) as ranks:
            return ranks.run(function, device, *args, **kwargs)

    return run_on


def gpu_env(world):
    """Settings under which "cuda" is each rank's own GPU, or one GPU that NCCL takes for many hosts."""
    import torch

    if torch.cuda.device_count() >= world:
        return {"TEST_BACKEND": "nccl", "TEST_GPU": "{rank}"}
    from gradhooks.startup import nccl_as_own_host

    return {
        "TEST_BACKEND": "nccl",
        "TEST_GPU": "0",
        "NCCL_SOCKET_IFNAME": "lo",
        **nccl_as_own_host("gradhooks-{rank}"),
    }


@pytest.fixture(autouse=True)
def _one_gpu_test_at_a_time(request):
    if request.node.get_closest_marker("gpu") is None:
        yield
        return
    with open(os.path.join(tempfile.gettempdir(), f"gradhooks-gpu-{os.getuid()}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def pytest_collection_modifyitems(items):
    from importlib.util import find_spec

    import torch

    missing = {"gpu": not torch.cuda.is_available(), "ray": find_spec("ray") is None}
    reasons = {"gpu": "needs a CUDA device", "ray": "needs Ray"}
    for item in items:
        for marker, reason in reasons.items():
            if missing[marker] and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))
