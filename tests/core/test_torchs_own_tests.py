"""The tests of DDP that ship in torch's wheel, run from there with the class swapped."""

import ast
import os
import unittest
from pathlib import Path

import pytest
import torch

import gradhooks
from tests.ranks import SIMULATED, Ranks, gpu_env, pooled

pytestmark = pytest.mark.xdist_group("torchs_own")  # so that the count can reuse the results
LEAST_RUN = {"cpu": 10, "cuda": 68}  # a little under the counts, which vary with torch's release
_skip_reasons = {}

# Each reason, with the names that it covers, less "test_". A name that ends in "_" is a prefix.
LEFT_OUT = {
    "a limit of DDP: it expects an error for a graph that gradhooks reduces": [
        "ddp_unused_params_rebuild_buckets_exception",
        "ddp_multiple_nested_unused_params_",
        "invalid_static_graph",
    ],
    "a limit of DDP: it is dropping an argument that gradhooks keeps": [
        "ddp_broadcast_buffers_deprecation_warning"
    ],
    "a limit of DDP: it fails there too, in torch.load": ["ddp_hook_pickling_powerSGD"],
    "DDP's internals: its reducer's map of used parameters, or its static graph": [
        "ddp_control_flow_same_across_ranks",
        "ddp_control_flow_different_across_ranks",
        "detect_ddp_is_actually_static",
    ],
    "DDP's internals: its own buckets and calls": [
        "different_graph_across_ranks",
        "skip_all_reduce_unused_parameters",
        "ddp_profiling_torch_profiler",
    ],
    "DDP's internals: the private _MixedPrecision and its copies of parameters": [
        "ddp_native_mixed_precision_"
    ],
}
NOT_ON_NCCL = {
    "a limit of DDP: its model is on CPU": ["ddp_logging_data_cpu", "grads_same_across_ranks_with_no_sync"]
}
NOT_SIMULATED = {
    "a limit of the simulator: its convolutions take minutes, under DDP too": ["ddp_uneven_inputs"],
    "a limit of the simulator: no Inductor": ["ddp_compile_static_graph"],
    "a limit of the simulator: no softmax from half to float": [
        "DistributedDataParallel_with_amp_and_grad_is_view"
    ],
    "a limit of the simulator: it stops at the race that the test means to have, under DDP too": [
        "ddp_buffer_hook_allreduce_return_future"
    ],
}


def names_of_ddp_tests():
    """Those that reach DDP, themselves or through a helper. Importing their module needs a running rank."""
    path = Path(torch.__file__).parent / "testing/_internal/distributed/distributed_test.py"
    nodes = ast.walk(ast.parse(path.read_bytes()))
    base = next(node for node in nodes if getattr(node, "name", None) == "_DistTestBase")
    mentions = {
        method.name: {getattr(node, "attr", None) or getattr(node, "id", None) for node in ast.walk(method)}
        for method in base.body
        if isinstance(method, ast.FunctionDef)
    }
    reaching = {"DistributedDataParallel"}
    while more := {name for name in mentions if mentions[name] & reaching} - reaching:
        reaching |= more
    return [name for name in mentions if name in reaching and name.startswith("test_")]


class Swapped(gradhooks.DataParallel):
    made = 0

    def __init__(self, module, *args, **kwargs):
        Swapped.made += 1
        # `ddp_static_graph_nested_types` wraps its first wrapper in place of the copy that it has made.
        # Wrapping twice is an error here, so its second wrapper gets the module.
        super().__init__(module.module if isinstance(module, Swapped) else module, *args, **kwargs)


def run_theirs(rank, world, name):
    """Why torch skips it here, if it does."""
    from torch.testing._internal.distributed import distributed_test

    torch.nn.parallel.DistributedDataParallel = distributed_test.DistributedDataParallel = Swapped

    class Case(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def _barrier(self, *args, **kwargs):
            torch.distributed.barrier()

    case, Swapped.made = Case.__new__(Case), 0
    distributed_test.MultiProcessTestCase.__mro__[1].__init__(case)
    case.rank = rank
    torch.manual_seed(0)
    if torch.cuda.is_available():
        torch.cuda.set_device(rank)
    try:
        getattr(case, name)()
    except unittest.SkipTest as skip:
        return f"torch skips it: {skip}"
    except SystemExit:
        return "torch skips it: it needs more GPUs"
    return None if Swapped.made else "torch skips it on this backend"


def ranks_for(device, folder):
    os.makedirs(f"{folder}/test_dir", exist_ok=True)
    env = {"BACKEND": "nccl", **gpu_env(2)} if device == "cuda" else {"BACKEND": "gloo"}
    return Ranks(2, env | {"TEMP_DIR": str(folder)})


def run_unless_left_out(ranks, device, name):
    left_out = LEFT_OUT | (NOT_ON_NCCL if device == "cuda" else {}) | (NOT_SIMULATED if SIMULATED else {})
    for reason, names in left_out.items():
        if any(
            name == f"test_{each}" or (each[-1] == "_" and name.startswith(f"test_{each}")) for each in names
        ):
            return reason
    return ranks.run(run_theirs, name)[0]


@pytest.fixture
def skip_reason(pools, tmp_path_factory, device):
    """Runs one of torch's tests, unless it has run already. Gives None if it passed."""
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("torch's tests give each rank a GPU of its own")

    def skip_reason(name):
        if (device, name) not in _skip_reasons:
            ranks = pooled(
                pools, ("swapped", device), lambda: ranks_for(device, tmp_path_factory.mktemp("theirs"))
            )
            _skip_reasons[device, name] = run_unless_left_out(ranks, device, name)
        return _skip_reasons[device, name]

    return skip_reason


@pytest.mark.parametrize("name", names_of_ddp_tests())
def test_torchs_ddp_test(skip_reason, name):
    if reason := skip_reason(name):
        pytest.skip(reason)


def test_no_fewer_of_them_run_than_expected(skip_reason, device):
    """A change in torch's file, or in how it skips, could otherwise leave these tests empty but green."""
    assert sum(skip_reason(name) is None for name in names_of_ddp_tests()) >= LEAST_RUN[device]
