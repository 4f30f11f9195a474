"""Runs every check on every rank, and prints the outcome on rank 0."""

import faulthandler
import gc
import platform
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from gradhooks.errors import name_ranks
from gradhooks.selftest import bandwidth, devices
from gradhooks.selftest.checks import CHECKS, CUDA_CHECKS, Check

PATIENCE = 180  # seconds for one check; then the rank prints its stacks and exits, which ends the job


def run_all(device: torch.device, checks: dict[str, Check] | None = None) -> list[str]:
    """The names of the checks that failed on any rank."""
    with _bounded("start"):
        group = dist.new_group(backend="gloo")

        def gather(value: Any) -> dict[Any, list[int]]:
            """The ranks that gave each value."""
            values: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(values, value, group=group)
            ranks = defaultdict(list)
            for rank, item in enumerate(values):
                ranks[item].append(rank)
            return ranks

        for text, ranks in gather(f"{platform.node()}: {devices.describe(device)}").items():
            _say(f"{name_ranks(ranks)} on {text}")
    checks = {**CHECKS, **CUDA_CHECKS} if checks is None else checks
    skipped = [name for name in checks if name in CUDA_CHECKS and device.type != "cuda"]
    failed = [
        name
        for name, check in checks.items()
        if name not in skipped and not _passes(name, check, device, gather)
    ]
    for name in skipped:
        _say(f"skip  {name}: needs CUDA")
    with _bounded("bandwidth"):
        for line in bandwidth.measure(device):
            _say(line)
    _say(f"{len(checks) - len(failed) - len(skipped)} passed, {len(failed)} failed, {len(skipped)} skipped")
    return failed


def _passes(
    name: str, check: Check, device: torch.device, gather: Callable[[Any], dict[Any, list[int]]]
) -> bool:
    with _bounded(name):
        problems = gather(check(device))
        gc.collect()  # frees the check's wrappers on all ranks alike
    problems.pop(None, None)
    _say(f"{'FAIL' if problems else 'ok':4}  {name}")
    for problem, ranks in problems.items():
        _say(f"      {name_ranks(ranks)}: {problem}")
    return not problems


@contextmanager
def _bounded(name: str) -> Iterator[None]:
    """An exception leaves the ranks out of step, so it ends the test."""
    faulthandler.dump_traceback_later(PATIENCE, exit=True, file=2)
    try:
        yield
    except Exception as error:
        print(f"FAIL  {name}: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
        raise
    finally:
        faulthandler.cancel_dump_traceback_later()


def _say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)
