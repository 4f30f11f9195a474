import pytest

from gradhooks.selftest.checks import CHECKS
from tests.launch.hosts import Cluster, can_isolate
from tests.launch.jobs import GRADHOOKS, Command


@pytest.mark.ray
@pytest.mark.timeout(400)
@pytest.mark.skipif(not can_isolate(), reason="needs the right to make namespaces")
def test_two_nodes_that_share_no_files():
    cluster = Cluster()
    try:
        cluster.start_head("--include-dashboard=False")
        cluster.wait_until_up(cluster.add_worker(), cluster.add_worker())
        words = [*cluster.head.enter(cluster.private), *GRADHOOKS, "selftest", "--nnodes=2"]
        env = cluster.token | {"TMPDIR": cluster.private}
        output = Command([*words, "--address", cluster.address], cluster.private, env).finish().stdout
    finally:
        cluster.close()
    assert " on worker2: gradhooks" in output and " on worker3: gradhooks" in output
    assert f"{len(CHECKS)} passed, 0 failed, 1 skipped" in output
