"""Measures the time from command to first step: `python -m tests.launch.startup [ROUNDS]`, as root.

Not a test. Every command runs on the head of the test cluster, in turn within each round.
"""

import statistics
import subprocess
import sys
import time

from tests.launch.hosts import Cluster
from tests.launch.jobs import GRADHOOKS, clean_environment

DEMO = ["-m", "gradhooks.demo.train", "--steps=1"]
RUN = [*GRADHOOKS, "run", "--device=cpu"]
COMMANDS = {
    "torchrun": [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"],
    "running cluster, one node": [*RUN, f"--address={Cluster.address}", "--nproc-per-node=2"],
    "running cluster, two nodes": [*RUN, f"--address={Cluster.address}", "--nnodes=2"],
}


def seconds_to_first_step(cluster, command):
    words = [*cluster.head.enter(cluster.private), *command, *DEMO]
    env = clean_environment() | cluster.token
    began = time.monotonic()
    with subprocess.Popen(
        words, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as job:
        return next(iter([time.monotonic() - began for line in job.stdout if "step 1/1" in line]))


def main(rounds):
    cluster, times = Cluster(), {name: [] for name in COMMANDS}
    try:
        cluster.start_head("--include-dashboard=False")
        cluster.wait_until_up(cluster.add_worker(), cluster.add_worker())
        for _ in range(rounds):
            for name, command in COMMANDS.items():
                times[name].append(seconds_to_first_step(cluster, command))
                print(f"{name}: {times[name][-1]:.2f} s", file=sys.stderr)
    finally:
        cluster.close()
    for name, own in times.items():
        median = statistics.median(own)
        ratio = median / statistics.median(times["torchrun"])
        print(f"{name:28}{median:5.1f} s  ({min(own):.1f} to {max(own):.1f})  {ratio:.2f} times torchrun")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 3)
