"""Ranks that hang or flood, by the first argument. Imports no torch."""

import os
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


if __name__ == "__main__":
    {"hang": hang, "flood": flood}[sys.argv[1]]()
