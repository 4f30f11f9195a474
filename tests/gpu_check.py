"""Check gradhooks on a real GPU in about fifteen minutes: `python -m tests.gpu_check`, from a plain checkout.

It needs torch, numpy, pytest with xdist and timeout, hypothesis, psutil, PyYAML, typer and rich, and one
device. Each stage's output goes to a file as it comes, and each failure is printed when it happens, so a run
that is cut short still leaves its results.
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Most of a test's time goes to starting ranks and connecting NCCL, so several tests can share a GPU.
_WORKERS = max(1, min(4, len(os.sched_getaffinity(0)) // 4))
_BENCH = ["-m", "gradhooks", "bench", "--device", "cuda", "--ranks", "1"]
# The first import of torch from a cold disk can take minutes. This stage pays for it, so that no other does.
_MACHINE = """
import pytest, torch, torch._dynamo, torch.distributed.optim
from gradhooks.selftest.devices import describe
print(describe(torch.device("cuda", 0)))
square = torch.ones(8, 8, device="cuda")
assert (square @ square).sum().item() == 512
"""


def _tests(*paths, keyword="not reduce-overhead"):
    options = ["-m", "gpu and not slow", "-k", keyword, "-n", str(_WORKERS), "--timeout=120", "--durations=5"]
    plugins = ["-p", "tests.gpu_check", "-p", "no:cacheprovider"]
    return ["-m", "pytest", *options, "-v", "-rfE", "--tb=short", *plugins, *paths]


def _core(names):
    return [f"tests/core/test_{name}.py" for name in names.split()]


_GRADIENTS = _core(
    "loops compact_hop gradient_forms gradient_buffer embedding_split models reduce_hooks uneven_inputs "
    "wrapper buffers"
)
# Each stage has a name, a limit in seconds, and arguments to Python. Time that it leaves goes to the next.
STAGES = [
    ("machine", 240, ["-c", _MACHINE]),
    ("floor", 180, ["-m", "tests.gpu_floor"]),
    ("gradients", 120, _tests(*_GRADIENTS)),
    ("cuda", 90, _tests("tests/cuda")),
    ("closing", 60, _tests(*_core("closing"))),
    ("nan", 45, _tests(*_core("nonfinite weight_check"))),
    ("codecs", 60, _tests("tests/codecs")),
    ("large-models", 60, _tests("tests/optim", *_core("weighted"))),
    ("faults", 90, _tests(*_core("faults"))),
    ("elastic", 120, _tests("tests/elastic/test_recovery.py")),
    ("step-time", 90, [*_BENCH, "-w", "gpt2,resnet18,tensors", "-c", "ddp-25,gradhooks", "--steps", "45"]),
    ("host-time", 60, [*_BENCH, "--host-time", "--steps", "60"]),
    # Inductor compiles for a long time, so this is the stage to lose if time runs out.
    ("reduce-overhead", 120, _tests("tests/cuda/test_graphs.py", keyword="reduce-overhead")),
]


def pytest_runtest_logreport(report):
    """The stages load this file as a plugin. pytest itself prints failures only when its run ends."""
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\n{report.nodeid} failed:\n{report.longreprtext}\n", flush=True)


def run_stage(arguments, log, deadline):
    """How it ended, in a word."""
    command = [sys.executable, "-u", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with (
        subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes) as process,
        open(log, "wb") as file,
    ):
        alarm = threading.Timer(deadline - time.monotonic(), _end, [process])
        alarm.start()
        try:
            while chunk := os.read(process.stdout.fileno(), 1 << 16):
                for target in (file, sys.stdout.buffer):
                    target.write(chunk)
                    target.flush()
        finally:
            alarm.cancel()
            if sys.exception():
                _end(process)
    return {0: "passed", -signal.SIGKILL: "ran out of time"}.get(process.returncode, "FAILED")


def _end(process):
    """The benchmark's ranks have sessions of their own, and end when their command does."""
    os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=ROOT / "runs" / "gpu-check", help="the folder for the results"
    )
    parser.add_argument(
        "stages", nargs="*", help=f"any of {', '.join(name for name, _, _ in STAGES)}; default: all"
    )
    options = parser.parse_args()
    if unknown := set(options.stages).difference(name for name, _, _ in STAGES):
        parser.error(f"there is no stage {unknown.pop()}")
    options.out.mkdir(parents=True, exist_ok=True)
    spare, lines, failed = 0.0, [], False
    for name, seconds, arguments in STAGES:
        if options.stages and name not in ("machine", *options.stages):
            continue
        began = time.monotonic()
        deadline = began + seconds + spare
        outcome = run_stage(arguments, options.out / f"{name}.txt", deadline)
        spare = 0.0 if name == "machine" else max(0.0, deadline - time.monotonic())
        lines.append(f"{name}: {outcome}, in {time.monotonic() - began:.0f} s\n")
        (options.out / "summary.txt").write_text("".join(lines))
        failed |= outcome != "passed"
        if failed and name == "machine":  # with no GPU every test would skip, and so pass
            break
    print("", "".join(lines), f"The results are in {options.out}.", sep="\n")
    sys.exit(failed)


if __name__ == "__main__":
    main()
