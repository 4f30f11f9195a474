"""The CPU tests of DDP that ship in torch's wheel, run from there with the class swapped."""

import tempfile

import pytest
import torch

import gradhooks
from tests.ranks import Ranks

NAMES = [
    "test_DistributedDataParallelCPU",
    "test_DistributedDataParallelCPU_grad_is_view",
    "test_DistributedDataParallel_requires_grad",
    "test_ddp_create_graph",
    "test_ddp_logging_data_cpu",
    "test_static_graph_api_cpu",
    "test_grads_same_across_ranks_with_no_sync",
    # These are marked as needing a GPU, but on Gloo their bodies use CPU models alone.
    "_test_accumulate_gradients_no_sync",
]


def _run_theirs(rank, world, name):
    from torch.testing._internal.distributed import distributed_test

    made = []

    class Counted(gradhooks.DataParallel):
        def __init__(self, *args, **kwargs):
            made.append(True)
            super().__init__(*args, **kwargs)

        def __reduce_ex__(self, protocol):
            return object.__new__, (gradhooks.DataParallel,), self.__getstate__()

    torch.nn.parallel.DistributedDataParallel = distributed_test.DistributedDataParallel = Counted

    class Case(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def _barrier(self, *args, **kwargs):
            torch.distributed.barrier()

    case = Case.__new__(Case)
    distributed_test.MultiProcessTestCase.__mro__[1].__init__(case)
    case.rank = rank
    torch.manual_seed(0)
    getattr(case, name)()
    assert made, "the test was skipped, or never made a wrapper"


@pytest.fixture(scope="module")
def ranks():
    with tempfile.TemporaryDirectory() as folder:
        env = {"BACKEND": "gloo", "TEMP_DIR": folder}
        with Ranks(2, env) as ranks:
            yield ranks


@pytest.mark.parametrize("name", NAMES)
def test_torchs_ddp_test(ranks, name):
    ranks.run(_run_theirs, name)
