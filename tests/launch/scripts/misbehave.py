"""Ranks that hang, flood or freeze, by the first argument. Imports no torch."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

RANK = int(os.environ["RANK"])


def hang():
    """Starts a child, as a data loader does, and waits."""
    subprocess.Popen(["sleep", "600"])
    try:
        print("ready")
        time.sleep(600)
    except KeyboardInterrupt:
        Path(f"interrupted-{RANK}").touch()


def flood():
    block = (b"x" * 199 + b"\n") * 1000
    for _ in range(1500):
        sys.stdout.buffer.write(block)
    print("the last line")
    Path("flooded").touch()


def freeze():
    """Rank 1 is suspended, and rank 0 then gives up on it, as the watchdog would."""
    if RANK == 1:
        os.symlink(f"/proc/{os.getpid()}/status", "status")
        signal.raise_signal(signal.SIGSTOP)
    while not (Path("status").exists() and "(stopped)" in Path("status").read_text()):
        time.sleep(0.05)
    sys.exit("StallError: a rank stayed away")


if __name__ == "__main__":
    {"hang": hang, "flood": flood, "freeze": freeze}[sys.argv[1]]()
