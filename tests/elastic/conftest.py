import pytest

from tests.elastic.jobs import ForkedJob, Logs
from tests.launch.conftest import start, work  # noqa: F401
from tests.launch.hosts import Cluster, can_isolate


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir()
    return Logs(tmp_path / "logs")


@pytest.fixture
def fork(logs):
    """`fork(ranks, *flags)` starts `scripts/train.py` as a `ForkedJob`."""
    jobs = []

    def fork(*words, **options):
        jobs.append(ForkedJob(logs.folder, *words, **options))
        return jobs[-1]

    yield fork
    for job in jobs:
        job.close()


@pytest.fixture
def cluster():
    """A head with no workers yet."""
    if not can_isolate():
        pytest.skip("needs the right to make namespaces")
    cluster = Cluster()
    try:
        cluster.start_head("--include-dashboard=False")
        yield cluster
    finally:
        cluster.close()
