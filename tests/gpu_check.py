"""Check gradhooks on a real GPU in under eight minutes: `python -m tests.gpu_check`, from a plain checkout.

It needs torch, numpy, pytest with xdist, hypothesis, psutil, PyYAML, typer and rich, and one device. Each
stage's output goes to a file as it comes, so a run that is cut short still leaves its results.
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
_PYTEST = ["-m", "pytest", "-m", "gpu", "-v", "-rfEs", "--tb=short", "-p", "no:cacheprovider"]
_BENCH = ["-m", "gradhooks", "bench", "--device", "cuda", "--ranks", "1"]
_GRADIENTS = (
    "loops gradient_forms gradient_buffer embedding_split models reduce_hooks uneven_inputs wrapper buffers"
)
_MACHINE = (
    "import torch; from gradhooks.selftest.devices import describe; print(describe(torch.device('cuda', 0)))"
)
# Name, seconds and arguments to Python. What a stage does not use goes to the next.
STAGES = [
    ("machine", 20, ["-c", _MACHINE]),
    ("gradients", 120, [*_PYTEST, *(f"tests/core/test_{name}.py" for name in _GRADIENTS.split())]),
    ("cuda", 120, [*_PYTEST, "tests/cuda"]),
    ("large-models", 60, [*_PYTEST, "tests/optim", "tests/core/test_weighted.py"]),
    ("step-time", 90, [*_BENCH, "-w", "gpt2,resnet18,tensors", "-c", "ddp-25,gradhooks", "--steps", "45"]),
    ("host-time", 60, [*_BENCH, "--host-time", "--steps", "60"]),
]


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
    deadline, lines, failed = time.monotonic(), [], False
    for name, seconds, arguments in STAGES:
        began, deadline = time.monotonic(), deadline + seconds
        if options.stages and name not in options.stages:
            continue
        outcome = run_stage(arguments, options.out / f"{name}.txt", deadline)
        lines.append(f"{name}: {outcome}, in {time.monotonic() - began:.0f} s\n")
        (options.out / "summary.txt").write_text("".join(lines))
        failed |= outcome != "passed"
        if failed and name == "machine":  # with no GPU every test would skip, and so pass
            break
    print("", "".join(lines), f"The results are in {options.out}.", sep="\n")
    sys.exit(failed)


if __name__ == "__main__":
    main()
