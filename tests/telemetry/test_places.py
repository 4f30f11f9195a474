import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gradhooks
from gradhooks.observe import loop
from gradhooks.observe.watchdog.heartbeat import locate
from gradhooks.telemetry.places import stack_of, users_line
from tests.ranks import Ranks


def test_the_users_line_is_not_in_a_frozen_module():
    """`python -m` and every import put such frames on the stack."""
    seen = []
    library = compile("import sys; seen.append(users_line(sys._getframe()))", "<frozen runpy>", "exec")
    script = compile("\nexec(library)", "train.py", "exec")
    exec(script, {"library": library, "seen": seen, "users_line": users_line})
    assert seen == ["train.py:2 in <module>"]


def _looked_at_from_two_threads(rank, world):
    """As by the watchdog's two, and with a collection and a change of thread wherever one can come."""
    model, trainer = gradhooks.DataParallel(torch.nn.Linear(2, 2)), threading.get_ident()
    model(torch.ones(2)).sum().backward()
    gc.set_threshold(1, 10, 1 << 30)
    sys.setswitchinterval(1e-5)
    end = time.monotonic() + 1

    def repeat(look):
        return {look() for _ in iter(lambda: time.monotonic() < end, False)}

    with ThreadPoolExecutor(2) as pool:
        lines, samples = (
            pool.submit(repeat, lambda: locate(trainer, None)[1]),
            pool.submit(repeat, loop.sample),
        )
        while time.monotonic() < end:
            model(torch.ones(2)).sum().backward()
    samples.result()
    return lines.result(), gc.isenabled()


def test_looks_at_a_busy_threads_stack_do_not_deadlock_with_the_collector():
    with Ranks(1) as ranks:
        [(lines, collects)] = ranks.run(_looked_at_from_two_threads, timeout=30)
    assert collects and any(line.endswith("in _looked_at_from_two_threads") for line in lines)


@pytest.mark.parametrize("collects", [True, False])
def test_a_look_leaves_the_collector_as_the_user_set_it(collects):
    (gc.enable if collects else gc.disable)()
    try:
        with stack_of(0) as innermost:
            assert innermost is None
        assert gc.isenabled() == collects
    finally:
        gc.enable()
