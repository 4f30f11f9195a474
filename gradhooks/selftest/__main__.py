"""One rank of the self-test, under any launcher: `python -m gradhooks.selftest [auto|cpu|cuda]`."""

import os
import sys

import torch
import torch.distributed as dist

from gradhooks.comm.startup import init
from gradhooks.selftest.devices import gpu_settings
from gradhooks.selftest.runner import run_all


def main(kind: str = "auto") -> None:
    if kind not in ("auto", "cpu", "cuda"):
        sys.exit("usage: python -m gradhooks.selftest [auto|cpu|cuda]")
    if kind == "cuda" and not torch.cuda.is_available():
        sys.exit(f"gradhooks: torch {torch.__version__} finds no CUDA device on this node")
    os.environ.pop("GRADHOOKS_CONFIG", None)  # each check states its own
    os.environ.pop("GRADHOOKS_RUN_DIR", None)  # a report on these steps would mean nothing
    on_gpu = kind != "cpu" and torch.cuda.is_available()
    if on_gpu:
        os.environ.update(gpu_settings(os.environ, torch.cuda.device_count()))
    failed = run_all(init("nccl" if on_gpu else "gloo"))
    if failed and dist.get_rank() == 0:  # alone, so that the launcher cannot end it before it has printed
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
