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


def save_slowly():
    """On SIGTERM, rank 0 takes `sys.argv[2]` seconds over a checkpoint, and the others never end."""

    def save(*_):
        time.sleep(float(sys.argv[2]) if RANK == 0 else 600)
        print("saved")
        sys.exit(0)

    signal.signal(signal.SIGTERM, save)
    print(f"ready in attempt {os.environ['TORCHELASTIC_RESTART_COUNT']} on {os.uname().nodename}")
    time.sleep(600 if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" else 0)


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
    time.sleep(1)
    sys.exit("StallError: a rank stayed away")


if __name__ == "__main__":
    {"hang": hang, "save": save_slowly, "flood": flood, "freeze": freeze}[sys.argv[1]]()
